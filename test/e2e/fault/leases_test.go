//go:build e2e

package fault

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	mathrand "math/rand/v2"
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

// leaseState is the whole of a lease, as clients can know it.
type leaseState struct {
	holder   string
	released bool
}

// leaseCall is a heartbeat, or a read if it has no holder.
type leaseCall struct {
	leaseState
	takeOver bool
}

type leaseResult struct {
	refused, unknown bool
	seen             leaseState
}

var leaseModel = porcupine.Model{
	Init: func() any { return leaseState{} },
	Step: func(current, input, output any) (bool, any) {
		state, call, result := current.(leaseState), input.(leaseCall), output.(leaseResult)
		if call.holder == "" {
			return result.seen == state, state
		}
		if state.holder == "" || call.takeOver || state.holder == call.holder && (!state.released || call.released) {
			return !result.refused, call.leaseState
		}
		return result.refused || result.unknown, state
	},
}

func TestFaultCheckerSeesTwoHolders(t *testing.T) {
	beat := func(at int64, holder string, takeOver, refused bool) porcupine.Operation {
		return porcupine.Operation{Call: at, Return: at + 1, Input: leaseCall{leaseState{holder: holder}, takeOver}, Output: leaseResult{refused: refused}}
	}
	for _, refused := range []bool{true, false} {
		history := []porcupine.Operation{beat(0, "a", true, false), beat(2, "b", true, false), beat(4, "a", false, refused)}
		if got := porcupine.CheckOperations(leaseModel, history); got != refused {
			t.Errorf("with the old holder refused=%v, linearizable is %v", refused, got)
		}
	}
}

// leaseHistory records what contenders for leases asked and were told.
type leaseHistory struct {
	*cluster
	start time.Time

	mu         sync.Mutex
	operations map[string][]porcupine.Operation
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
	h.repeat(ctx, random, 50*time.Millisecond, func(ctx context.Context, client *framework.Client, _ int) {
		call, dice := leaseCall{leaseState: leaseState{holder: holder}}, random.IntN(10)
		switch next := contested(int(time.Since(h.start) / contestPeriod)); {
		case next != name || dice == 0:
			name, holder = next, rand.Text()
			call = leaseCall{leaseState{holder: holder}, true}
		case dice == 1:
			call.released = true
		case dice == 2:
			call = leaseCall{}
		}
		if !h.send(ctx, client, name, call) {
			time.Sleep(200 * time.Millisecond)
		}
	})
}

// send makes one call, with no retry, and tells whether it was answered.
func (h *leaseHistory) send(ctx context.Context, client *framework.Client, name string, call leaseCall) bool {
	request := client.Peering.RESTClient().Get()
	if call.holder != "" {
		beat := &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: call.holder, TakeOver: call.takeOver}}
		if call.released {
			beat.Spec.State = v1alpha1.LeaseStateReleased
		}
		request = client.Peering.RESTClient().Post().Body(beat)
	}
	var lease v1alpha1.PeerLease
	operation := porcupine.Operation{Input: call, Call: int64(time.Since(h.start))}
	err := request.Namespace(namespace).Resource("peerendpoints").Name(name).SubResource("lease").MaxRetries(0).Do(ctx).Into(&lease)
	operation.Return = int64(time.Since(h.start))

	result := leaseResult{seen: leaseState{lease.Spec.Holder, lease.Spec.State == v1alpha1.LeaseStateReleased}}
	switch {
	case err == nil:
	case apierrors.HasStatusCause(err, v1alpha1.CauseLeaseHeld):
		result.refused = true
	case call.holder == "" || errors.Is(err, syscall.ECONNREFUSED):
		return false
	default:
		// It may take effect at any later time, or after all the others, which is never.
		result.unknown, operation.Return = true, math.MaxInt64
	}
	operation.Output = result
	h.mu.Lock()
	defer h.mu.Unlock()
	h.operations[name] = append(h.operations[name], operation)
	return !result.unknown
}

func (h *leaseHistory) check(t *testing.T) {
	var total, refused, unknown int
	for name, operations := range h.operations {
		if result := porcupine.CheckOperationsTimeout(leaseModel, operations, framework.Timeout); result != porcupine.Ok {
			t.Errorf("the history of the lease %s is %s:", name, result)
			for _, o := range operations {
				t.Logf("%v to %v: %+v: %+v", time.Duration(o.Call), time.Duration(o.Return), o.Input, o.Output)
			}
		}
		for _, o := range operations {
			switch total++; {
			case o.Output.(leaseResult).refused:
				refused++
			case o.Output.(leaseResult).unknown:
				unknown++
			}
		}
	}
	if refused == 0 || refused+unknown == total {
		t.Error("the leases were not contested")
	}
	t.Logf("%d lease calls, of which %d were refused and %d had an unknown outcome", total, refused, unknown)
}
