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
	"strings"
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
// take-over with an unknown outcome can double the cost of checking one peer's history.
const (
	contestedPeers  = 40
	contestPeriod   = 3 * time.Second
	contestedPrefix = "contested-"
)

// leaseHistory records what contenders for leases asked and were told.
type leaseHistory struct {
	*cluster
	start time.Time

	mu         sync.Mutex
	operations map[string][]porcupine.Operation
	takeOvers  []takeOver
	onStreams  streamCounts
	// keptStreams counts the streams that keepStreams has opened. Only the test's goroutine uses it.
	keptStreams int
}

// takeOver is a take-over that the server acknowledged.
type takeOver struct {
	peer, holder string
	at           time.Time
}

func contested(i int) string { return fmt.Sprint(contestedPrefix, i%contestedPeers) }

func newLeaseHistory(c *cluster) *leaseHistory {
	return &leaseHistory{cluster: c, start: time.Now(), operations: map[string][]porcupine.Operation{}}
}

func (h *leaseHistory) createContested(t *testing.T) {
	for i := range contestedPeers {
		// Short enough to lapse during a fault.
		h.createPeer(t, contested(i), 2)
	}
}

func (h *leaseHistory) createPeer(t *testing.T, name string, leaseSeconds int32) {
	peer := (&framework.Backend{Name: name, Address: framework.Loopback, Port: 1}).Peer("contested")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: leaseSeconds}
	framework.Eventually(t, "the creation of "+name, func() error {
		_, err := h.replicas[0].Direct.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		return err
	})
}

func (h *leaseHistory) contend(ctx context.Context, random *mathrand.Rand) {
	var holder, name string
	var sequence int64
	var stream leaseStream
	defer stream.close()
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

		// A stream stays at the replica where it was opened, while plain calls go to any. A new holder is
		// often given the last one's stream. Each new stream costs a handshake, so few are opened for a
		// renewal, which will probably be refused.
		var answered bool
		switch route, open := random.IntN(8), stream.isOpenFor(name); {
		case call.holder == "" || route == 0:
			answered = h.send(ctx, client, name, call)
		case open && dice > 3 && route > 2:
			answered = h.renew(ctx, &stream)
		case open && route > 1:
			answered = h.sendOn(ctx, &stream, call)
		case route == 1 || call.takeOver && route < 6:
			answered = stream.open(ctx, client, name) == nil && h.sendOn(ctx, &stream, call)
		default:
			answered = h.send(ctx, client, name, call)
		}
		if !answered {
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

// send makes one call as a plain request, with no retry, and tells whether it was answered.
func (h *leaseHistory) send(ctx context.Context, client *framework.Client, name string, call leaseCall) bool {
	request := client.Peering.RESTClient().Get()
	if call.holder != "" {
		request = client.Peering.RESTClient().Post().Body(&v1alpha1.PeerLease{Spec: call.heartbeat()})
	}
	var lease v1alpha1.PeerLease
	sent := h.now()
	err := request.Namespace(namespace).Resource("peerendpoints").Name(name).SubResource("lease").MaxRetries(0).Do(ctx).Into(&lease)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return false
	}
	result := resultOf(&lease, err)
	h.record(name, sent, call, result)
	return !result.unknown
}

func (h *leaseHistory) now() int64 { return int64(time.Since(h.start)) }

func resultOf(lease *v1alpha1.PeerLease, err error) leaseResult {
	switch {
	case err == nil:
		return leaseResult{seen: leaseState{lease.Spec.Holder, lease.Spec.State == v1alpha1.LeaseStateReleased, lease.Spec.Sequence}}
	case apierrors.HasStatusCause(err, v1alpha1.CauseLeaseHeld):
		return leaseResult{refusal: v1alpha1.CauseLeaseHeld}
	case apierrors.HasStatusCause(err, v1alpha1.CauseStaleSequence):
		return leaseResult{refusal: v1alpha1.CauseStaleSequence}
	default:
		return leaseResult{unknown: true, throttled: apierrors.IsTooManyRequests(err)}
	}
}

// record adds a call that has just ended to a peer's history.
func (h *leaseHistory) record(name string, sent int64, call leaseCall, result leaseResult) {
	operation := porcupine.Operation{Input: call, Output: result, Call: sent, Return: h.now()}
	if result.unknown {
		// These cannot have changed the state. Only reads and revisits have no sequence. If a call that got 429
		// did take effect, the check fails on a later answer.
		if call.sequence == 0 || result.throttled {
			return
		}
		// The call may take effect at any later time. With no return time, the checker may also order it after
		// the end of the history, which is the same as never.
		operation.Return = math.MaxInt64
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.operations[name] = append(h.operations[name], operation)
	if call.takeOver && result.accepted() && strings.HasPrefix(name, contestedPrefix) {
		h.takeOvers = append(h.takeOvers, takeOver{name, call.holder, time.Now()})
	}
}

// check reads each contested lease once more, and checks that the contest covered what it should.
func (h *leaseHistory) check(t *testing.T) {
	for i := range contestedPeers {
		h.sendUntilAnswered(t, h.replicas[i%len(h.replicas)], contested(i), leaseCall{})
	}
	h.expectLinearizable(t)
	var total, unknown int
	refusals := map[metav1.CauseType]int{}
	for _, operations := range h.operations {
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
	if h.onStreams.TakeOvers == 0 || h.onStreams.Renewals == 0 || h.onStreams.Refusals == 0 || h.onStreams.Displaced == 0 {
		t.Error("the leases were not contested on streams")
	}
	t.Logf("%d lease calls, of which %d had an unknown outcome; refusals: %v; on streams: %+v", total, unknown, refusals, h.onStreams)
}

func (h *leaseHistory) expectLinearizable(t *testing.T) {
	for name, operations := range h.operations {
		if result := checkLeaseHistory(operations); result != porcupine.Ok {
			t.Errorf("the history of the lease %s is %s:", name, result)
			for _, o := range operations {
				t.Logf("%v to %v: %+v: %+v", time.Duration(o.Call), time.Duration(o.Return), o.Input, o.Output)
			}
		}
	}
}
