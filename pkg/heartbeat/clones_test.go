package heartbeat_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// pausingClient calls functions around each Get and before each heartbeat, to put two machines' steps in an order.
type pausingClient struct {
	heartbeat.Client
	beforeGet, afterGet, beforeHeartbeat func()
	gets                                 atomic.Int32
}

func (c *pausingClient) Get(ctx context.Context, name string, options metav1.GetOptions) (*v1alpha1.PeerEndpoint, error) {
	defer c.gets.Add(1)
	if c.beforeGet != nil {
		c.beforeGet()
	}
	if c.afterGet != nil {
		defer c.afterGet()
	}
	return c.Client.Get(ctx, name, options)
}

func (c *pausingClient) CreateLease(ctx context.Context, name string, lease *v1alpha1.PeerLease, options metav1.CreateOptions) (*v1alpha1.PeerLease, error) {
	if c.beforeHeartbeat != nil {
		c.beforeHeartbeat()
	}
	return c.Client.CreateLease(ctx, name, lease, options)
}

// runClone starts a machine that reports its address as its message, so that the record shows who holds the lease.
func (f *fixture) runClone(address string, client *pausingClient) (_ *heartbeat.Heartbeat, stop func()) {
	client.Client = f.client
	config := f.config
	config.Client, config.YieldToClone, config.Peer = client, true, config.Peer.DeepCopy()
	config.Peer.Spec.Addresses, config.Peer.Spec.Lease.DurationSeconds = []string{address}, 9
	beat, err := heartbeat.New(config)
	f.must(nil, err)
	beat.SetNotReady(address)
	ctx, cancel := context.WithCancel(f.Context())
	done := make(chan error, 1)
	go func() { done <- beat.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		f.must(nil, <-done)
	})
	f.Cleanup(stop)
	return beat, stop
}

func heldFromItsAddress(peer *v1alpha1.PeerEndpoint) bool {
	record := peer.Status.Lease
	return record != nil && record.EndTime == nil && record.Message == peer.Spec.Addresses[0]
}

// awaitWaiting returns the peer once one of the machines has read it three more times, which only one that waits does.
func (f *fixture) awaitWaiting(clients ...*pausingClient) *v1alpha1.PeerEndpoint {
	gets := func() (sum int32) {
		for _, client := range clients {
			sum += client.gets.Load()
		}
		return sum
	}
	before := gets()
	return f.await(func(*v1alpha1.PeerEndpoint) bool { return gets() >= before+3 })
}

func TestOfTwoClonesThatStartTogetherOneRegisters(t *testing.T) {
	for name, registration := range map[string]heartbeat.Registration{"Apply": heartbeat.Apply, "Replace": heartbeat.Replace} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.config.Registration = registration
			var bothHaveRead sync.WaitGroup
			bothHaveRead.Add(2)
			clients := []*pausingClient{{}, {}}
			for i, address := range []string{"127.0.0.1", "127.0.0.2"} {
				clients[i].afterGet = sync.OnceFunc(func() { bothHaveRead.Done(); bothHaveRead.Wait() })
				f.runClone(address, clients[i])
			}
			first := f.await(heldFromItsAddress)
			if last := f.awaitWaiting(clients...); last.Generation != 1 || last.Status.Lease.Holder != first.Status.Lease.Holder {
				t.Errorf("the peer went from %+v to %+v", first, last)
			}
		})
	}
}

func TestACloneStaysOutWhileTheFirstRestartsAndLeavesNoTrace(t *testing.T) {
	f, copied := newFixture(t), &pausingClient{}
	_, stopFirst := f.runClone("127.0.0.1", &pausingClient{})
	f.await(heldFromItsAddress)
	clone, stopClone := f.runClone("127.0.0.2", copied)
	f.awaitWaiting(copied)
	stopFirst()
	f.awaitWaiting(copied)
	f.runClone("127.0.0.1", &pausingClient{})
	f.await(heldFromItsAddress)
	f.must(nil, clone.Drain(t.Context()))
	stopClone()
	if peer := f.await(func(*v1alpha1.PeerEndpoint) bool { return true }); peer.Generation != 1 || !heldFromItsAddress(peer) {
		t.Errorf("the peer is %+v", peer)
	}
}

func TestALateFirstHeartbeatDoesNotVouchForTheClonesAddress(t *testing.T) {
	f, copied := newFixture(t), &pausingClient{}
	stalled, resume := context.WithCancel(t.Context())
	defer resume()
	f.runClone("127.0.0.1", &pausingClient{beforeHeartbeat: func() { <-stalled.Done() }})
	f.awaitReason(v1alpha1.ReasonPending)
	clone, _ := f.runClone("127.0.0.2", copied)
	f.await(heldFromItsAddress)
	resume()
	f.await(func(peer *v1alpha1.PeerEndpoint) bool {
		return heldFromItsAddress(peer) && peer.Spec.Addresses[0] == "127.0.0.1"
	})
	if peer := f.awaitWaiting(copied); peer.Generation != 3 || !heldFromItsAddress(peer) {
		t.Errorf("the peer is %+v", peer)
	}
	f.must(nil, clone.Drain(t.Context()))
}
