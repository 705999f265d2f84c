package streams

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/peerendpoint"
)

// takenLease is the storage of a lease that a rival has taken.
type takenLease struct {
	Heartbeats
	refused, acceptedAfterRefusal atomic.Bool
}

func (*takenLease) Get(context.Context, string, *metav1.GetOptions) (runtime.Object, error) {
	peer := &peering.PeerEndpoint{}
	peer.Spec.Lease, peer.Status.Lease = &peering.LeasePolicy{}, &peering.LeaseRecord{Holder: "rival"}
	return peer, nil
}

func (l *takenLease) Create(context.Context, string, runtime.Object, rest.ValidateObjectFunc, *metav1.CreateOptions) (runtime.Object, error) {
	l.refused.Store(true)
	return nil, apierrors.NewConflict(peering.Resource("peerendpoints"), testPeer.Name, errors.New("the lease belongs to the rival"))
}

func (l *takenLease) CreateOnStream(_ context.Context, _ string, beat peering.PeerLeaseSpec, _ peerendpoint.Leases) (*peering.PeerLease, *peering.LeaseRecord, error) {
	l.acceptedAfterRefusal.Store(l.refused.Load())
	// A release needs no etcd, and ends the stream.
	return &peering.PeerLease{Spec: peering.PeerLeaseSpec{Holder: beat.Holder, State: peering.LeaseStateReleased}}, nil, nil
}

// If a heartbeat could come between the decision and its error, a client that had just taken the
// lease back would be told to stop.
func TestAnUnaskedRefusalIsSentBeforeTheNextMessageIsHandled(t *testing.T) {
	var refusals int
	for range 10 {
		h, storage := newStuckHub(), &takenLease{}
		h.Peers, h.Heartbeats = storage, storage
		conn := connect(t, h)
		var s *stream
		for s == nil {
			h.each(func(found *stream) { s = found })
		}
		closed := make(chan struct{})
		go func() {
			defer close(closed)
			for err := error(nil); err == nil; {
				_, _, err = conn.ReadMessage()
			}
		}()

		// The check and then the heartbeat queue up for the stream's lock.
		s.mu.Lock()
		s.beat, s.accepted = &peering.PeerLeaseSpec{Holder: "first"}, &acceptance{}
		h.peerChanged(testPeer.String(), 1)
		time.Sleep(5 * time.Millisecond)
		if err := conn.WriteJSON(v1alpha1.PeerLeaseSpec{Holder: "second", TakeOver: true}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(5 * time.Millisecond)
		// This puts the mutex in its starvation mode, as a busy machine would. Each Unlock then hands it to the next waiter.
		s.mu.Unlock()
		s.mu.Lock()
		time.Sleep(5 * time.Millisecond)
		s.mu.Unlock()

		<-closed
		if storage.acceptedAfterRefusal.Load() {
			t.Fatal("a heartbeat was accepted between the decision to refuse and its error")
		}
		if storage.refused.Load() {
			refusals++
		}
	}
	if refusals == 0 {
		t.Error("the check never came before the heartbeat")
	}
}
