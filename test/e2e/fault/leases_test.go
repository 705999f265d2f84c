//go:build e2e

package fault

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	mathrand "math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// The contenders move on to the next of several peers every few seconds, since each
// call with an unknown outcome can double the cost of checking one peer's history.
const (
	contestedPeers = 40
	contestPeriod  = 3 * time.Second
)

// leaseHistory records what contenders for leases asked and were told.
type leaseHistory struct {
	*cluster
	start time.Time

	mu         sync.Mutex
	operations map[string][]porcupine.Operation
	takeOvers  []takeOver
}

// takeOver is a take-over that the server acknowledged.
type takeOver struct {
	peer, holder string
	at           time.Time
}

func contested(i int) string { return fmt.Sprint("contested-", i%contestedPeers) }

func newLeaseHistory(t *testing.T, c *cluster) *leaseHistory {
	h := &leaseHistory{cluster: c, start: time.Now(), operations: map[string][]porcupine.Operation{}}
	for i := range contestedPeers {
		peer := c.backends[0].Peer("contested")
		// Short enough to lapse during a fault.
		peer.Name, peer.Spec.Lease = contested(i), &v1alpha1.LeasePolicy{DurationSeconds: 2}
		_, err := c.replicas[0].Direct.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
		framework.Must(t, err)
	}
	return h
}

func (h *leaseHistory) contend(ctx context.Context, random *mathrand.Rand) {
	var holder, name string
	var sequence int64
	h.repeat(ctx, random, 50*time.Millisecond, func(ctx context.Context, client *framework.Client, _ int) {
		sequence++
		call, dice := leaseCall{leaseState: leaseState{holder: holder, sequence: sequence}}, random.IntN(10)
		switch next := contested(int(time.Since(h.start) / contestPeriod)); {
		case next != name || dice == 0:
			name, holder, sequence = next, rand.Text(), 2
			call = leaseCall{leaseState{holder: holder, sequence: sequence}, true}
		case dice == 1:
			call.released = true
		case dice == 2:
			call = leaseCall{}
		case dice == 3:
			// Simulate the holder's first heartbeat arriving after its second.
			call.sequence, call.takeOver = 1, true
		}
		if !h.send(ctx, client, name, call) {
			time.Sleep(200 * time.Millisecond)
		}
	})
}

// revisit sends a renewal to every replica for each holder that took a lease during a fault or just before it,
// and then reads those leases. The contenders have moved on to other peers, so nothing else would notice a
// replica's stale cache or a take-over that etcd has lost.
func (h *leaseHistory) revisit(t *testing.T, since time.Time) (wait func()) {
	h.mu.Lock()
	before, _ := slices.BinarySearchFunc(h.takeOvers, since, func(o takeOver, at time.Time) int { return o.at.Compare(at) })
	takeOvers := slices.Clone(h.takeOvers[max(0, before-3):])
	h.mu.Unlock()

	var replicas sync.WaitGroup
	t.Cleanup(replicas.Wait)
	for _, replica := range h.replicas {
		replicas.Go(func() {
			for i, o := range takeOvers {
				h.sendUntilAnswered(t, replica, o.peer, leaseCall{leaseState: leaseState{holder: o.holder}})
				if i+1 == len(takeOvers) || takeOvers[i+1].peer != o.peer {
					h.sendUntilAnswered(t, replica, o.peer, leaseCall{})
				}
			}
		})
	}
	return replicas.Wait
}

// sendUntilAnswered sends a call until it is answered, or the test has failed.
func (h *leaseHistory) sendUntilAnswered(t *testing.T, replica *framework.Server, name string, call leaseCall) {
	for deadline := time.Now().Add(framework.Timeout); !t.Failed(); time.Sleep(100 * time.Millisecond) {
		ctx, cancel := context.WithTimeout(t.Context(), 2*requestTimeout)
		answered := h.send(ctx, replica.Direct, name, call)
		cancel()
		if answered {
			return
		}
		if time.Now().After(deadline) {
			t.Errorf("%s does not answer %+v for %s", replica.Name, call, name)
		}
	}
}

// send makes one call, with no retry, and tells whether it was answered.
func (h *leaseHistory) send(ctx context.Context, client *framework.Client, name string, call leaseCall) bool {
	request := client.Peering.RESTClient().Get()
	if call.holder != "" {
		beat := &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: call.holder, TakeOver: call.takeOver, Sequence: call.sequence}}
		if call.released {
			beat.Spec.State = v1alpha1.LeaseStateReleased
		}
		request = client.Peering.RESTClient().Post().Body(beat)
	}
	var lease v1alpha1.PeerLease
	operation := porcupine.Operation{Input: call, Call: int64(time.Since(h.start))}
	err := request.Namespace(namespace).Resource("peerendpoints").Name(name).SubResource("lease").MaxRetries(0).Do(ctx).Into(&lease)
	operation.Return = int64(time.Since(h.start))

	result := leaseResult{seen: leaseState{lease.Spec.Holder, lease.Spec.State == v1alpha1.LeaseStateReleased, lease.Spec.Sequence}}
	switch {
	case err == nil:
	case apierrors.HasStatusCause(err, v1alpha1.CauseLeaseHeld):
		result.refusal = v1alpha1.CauseLeaseHeld
	case apierrors.HasStatusCause(err, v1alpha1.CauseStaleSequence):
		result.refusal = v1alpha1.CauseStaleSequence
	case call.sequence == 0 || errors.Is(err, syscall.ECONNREFUSED):
		// Only reads and revisits have no sequence, and neither can change the state.
		return false
	default:
		// The outcome is unknown: the call may take effect at any later time. With no return time, the checker
		// may also order it after all other calls, which is the same as never.
		result.unknown, operation.Return = true, math.MaxInt64
	}
	operation.Output = result
	h.mu.Lock()
	defer h.mu.Unlock()
	h.operations[name] = append(h.operations[name], operation)
	if err == nil && call.takeOver {
		h.takeOvers = append(h.takeOvers, takeOver{name, call.holder, time.Now()})
	}
	return !result.unknown
}

func (h *leaseHistory) check(t *testing.T) {
	for i := range contestedPeers {
		h.sendUntilAnswered(t, h.replicas[i%len(h.replicas)], contested(i), leaseCall{})
	}
	var total, unknown int
	refusals := map[metav1.CauseType]int{}
	for name, operations := range h.operations {
		if result := porcupine.CheckOperationsTimeout(leaseModel, operations, framework.Timeout); result != porcupine.Ok {
			t.Errorf("the history of the lease %s is %s:", name, result)
			for _, o := range operations {
				t.Logf("%v to %v: %+v: %+v", time.Duration(o.Call), time.Duration(o.Return), o.Input, o.Output)
			}
		}
		for _, o := range operations {
			total++
			if result := o.Output.(leaseResult); result.unknown {
				unknown++
			} else if result.refusal != "" {
				refusals[result.refusal]++
			}
		}
	}
	if refusals[v1alpha1.CauseLeaseHeld] == 0 || len(h.takeOvers) == 0 {
		t.Error("the leases were not contested")
	}
	t.Logf("%d lease calls, of which %d had an unknown outcome; refusals: %v", total, unknown, refusals)
}
