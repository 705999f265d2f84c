//go:build e2e

package fault

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// keptStream holds a lease of its own through a fault.
type keptStream struct {
	leaseStream
	replica *framework.Server
	// takerStreams says that the lease will be taken on a stream, and not with a plain heartbeat.
	takerStreams bool
	// renewed is closed once the holder has sent a renewal as a displaced one.
	renewed chan struct{}
}

// keepStreams opens that many streams at each replica, each for a new peer.
func (h *leaseHistory) keepStreams(t *testing.T, perReplica int) (streams []*keptStream) {
	for _, replica := range slices.Repeat(h.replicas, perReplica) {
		name := "kept-" + strings.ToLower(rand.Text())
		// The holder is silent until it is displaced. If its lease lapsed first, its renewal would go to etcd
		// and test nothing that the contenders do not.
		h.createPeer(t, name, 15)
		s := &keptStream{replica: replica, takerStreams: h.keptStreams%2 == 0, renewed: make(chan struct{})}
		h.keptStreams++
		t.Cleanup(s.close)
		framework.Eventually(t, "a stream at "+replica.Name, func() error {
			ctx, cancel := context.WithTimeout(t.Context(), 5*requestTimeout)
			defer cancel()
			if err := s.open(ctx, replica.Direct, name); err != nil {
				return err
			}
			if h.sendOn(ctx, &s.leaseStream, leaseCall{leaseState{holder: "first", sequence: 1}, true}); !s.isOpenFor(name) {
				return errors.New("its heartbeat was not accepted")
			}
			return nil
		})
		streams = append(streams, s)
	}
	return streams
}

// displace takes each stream's lease at another replica, as soon as the faults allow, and then renews on the
// stream. A replica that is frozen or has no etcd cannot know of the take-over yet, and must not acknowledge.
// Call wait after the faults have ended.
func (h *leaseHistory) displace(t *testing.T, streams []*keptStream) (wait func()) {
	var holders sync.WaitGroup
	t.Cleanup(holders.Wait)
	var names []string
	for _, s := range streams {
		names = append(names, s.peer)
		holders.Go(func() {
			if !h.takeElsewhere(t.Context(), s) {
				return
			}
			sent := h.now()
			// If the write fails, so does the read.
			_ = s.conn.SendRenewal()
			close(s.renewed)
			h.count(&h.onStreams.Displaced)
			ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
			defer cancel()
			h.recordOn(&s.leaseStream, sent, s.renewal, resultOf(s.conn.Read(ctx)))
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				t.Errorf("%s neither answered a displaced holder nor closed its stream", s.replica.Name)
			}
		})
	}
	return func() {
		holders.Wait()
		for i, name := range names {
			h.sendUntilAnswered(t, streams[i].replica, name, leaseCall{})
			deletePeer(t, h.replicas[0], name)
		}
	}
}

// takeElsewhere tries the other replicas in turn, and returns false if ctx ends first.
func (h *leaseHistory) takeElsewhere(ctx context.Context, s *keptStream) bool {
	others := slices.DeleteFunc(slices.Clone(h.replicas), func(r *framework.Server) bool { return r == s.replica })
	call := leaseCall{leaseState{holder: "second", sequence: 1}, true}
	take := func(client *framework.Client) bool {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		// Read first, so that a long outage does not fill the history with take-overs of unknown outcome.
		if !h.send(ctx, client, s.peer, leaseCall{}) {
			return false
		}
		if !s.takerStreams {
			return h.send(ctx, client, s.peer, call)
		}
		var taker leaseStream
		defer taker.close()
		return taker.open(ctx, client, s.peer) == nil && h.sendOn(ctx, &taker, call)
	}
	for i := 0; ctx.Err() == nil; i++ {
		if take(others[i%len(others)].Direct) {
			return true
		}
		time.Sleep(100 * time.Millisecond)
	}
	return false
}

// The schedule does the same in every round, but may take a lease only after the replica has given its streams
// up. Here nothing else fails, so the renewals arrive while it still has them.
func TestFaultADisplacedHolderIsNeverAcknowledged(t *testing.T) {
	t.Parallel()
	c := &cluster{machines: map[part][]*machine{}, etcd: framework.StartEtcd(t, framework.EtcdOptions{Host: framework.NewHost(t)})}
	c.machines[etcdMember] = []*machine{{Process: c.etcd.Members[0].Process}}
	sound := framework.StartServer(t, framework.ServerOptions{Etcd: c.etcd})
	harmed := framework.StartServer(t, framework.ServerOptions{Join: sound, Host: framework.NewHost(t)})
	c.replicas = []*framework.Server{sound, harmed}

	leases := newLeaseHistory(c)
	for _, harm := range []harm{freeze, sever} {
		kept := leases.keepStreams(t, 4)
		heal := c.inject(t, harm, &machine{Process: harmed.Process})
		wait := leases.displace(t, kept)
		for _, s := range kept {
			if s.replica == harmed {
				select {
				case <-s.renewed:
				case <-time.After(framework.Timeout):
					t.Fatalf("no lease could be taken during a %s of the other replica", harm)
				}
			}
		}
		heal()
		wait()
	}
	leases.expectLinearizable(t)
	t.Logf("on streams: %+v", leases.onStreams)
}
