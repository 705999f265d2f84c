//go:build e2e

package fault

import (
	"math"
	"slices"
	"testing"

	"github.com/anishathalye/porcupine"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// leaseState is everything that clients can observe about a lease.
type leaseState struct {
	holder   string
	released bool
	sequence int64
}

// leaseCall is a heartbeat, or a read if it has no holder.
type leaseCall struct {
	leaseState
	takeOver bool
}

func (c leaseCall) heartbeat() v1alpha1.PeerLeaseSpec {
	beat := v1alpha1.PeerLeaseSpec{Holder: c.holder, TakeOver: c.takeOver, Sequence: c.sequence}
	if c.released {
		beat.State = v1alpha1.LeaseStateReleased
	}
	return beat
}

type leaseResult struct {
	refusal metav1.CauseType
	// orOf is set if the refusal came on a stream that was in use. It may have come unasked, and then it is a
	// refusal of this call, which is the stream's renewal.
	orOf    leaseCall
	unknown bool
	// throttled is a 429. It tells nothing about the lease, so unknown is set too.
	throttled bool
	seen      leaseState
}

func (r leaseResult) accepted() bool { return !r.unknown && r.refusal == "" }

// refusal returns the cause with which the server must refuse a call, or "" if it must accept it.
func (s leaseState) refusal(call leaseCall) metav1.CauseType {
	switch same := s.holder == call.holder; {
	case same && call.sequence != 0 && call.sequence < s.sequence:
		return v1alpha1.CauseStaleSequence
	case call.holder == "" || s.holder == "" || call.takeOver || same && (!s.released || call.released):
		return ""
	default:
		return v1alpha1.CauseLeaseHeld
	}
}

// after returns the states that a call can leave if it is accepted.
func (s leaseState) after(call leaseCall) []any {
	if call.holder == "" {
		return []any{s}
	}
	if s.holder != call.holder {
		return []any{call.leaseState}
	}
	next := call.leaseState
	next.sequence = max(s.sequence, call.sequence)
	if s.released == call.released {
		// A renewal stores its sequence only if the lease had lapsed. Clients cannot tell whether it had, so
		// both states are possible.
		return []any{s, next}
	}
	return []any{next}
}

// historyEnd is the call that follows all answers, and the state after it.
type historyEnd struct{}

// leaseModel lets a call with an unknown outcome either change the state, or come after the end of the history.
// If it could also do nothing in the middle, each such call would double the orders that the checker tries.
var leaseModel = (&porcupine.NondeterministicModel{
	Init: func() []any { return []any{leaseState{}} },
	Step: func(current, input, output any) []any {
		if current == (historyEnd{}) || input == (historyEnd{}) {
			return []any{historyEnd{}}
		}
		state, call, result := current.(leaseState), input.(leaseCall), output.(leaseResult)
		switch refusal := state.refusal(call); {
		case result.refusal != "" && result.refusal == state.refusal(result.orOf):
			return []any{state}
		case refusal != "" && result.refusal == refusal:
			return []any{state}
		case refusal != "" || result.refusal != "":
			return nil
		case result.unknown:
			return slices.DeleteFunc(state.after(call), func(next any) bool { return next == current })
		case slices.Contains(state.after(call), any(result.seen)):
			return []any{result.seen}
		default:
			return nil
		}
	},
}).ToModel()

// checkLeaseHistory says whether one lease could have given all these answers. The result is Unknown after a timeout.
func checkLeaseHistory(history []porcupine.Operation) porcupine.CheckResult {
	var lastAnswer int64
	for _, o := range history {
		if !o.Output.(leaseResult).unknown {
			lastAnswer = max(lastAnswer, o.Return)
		}
	}
	end := porcupine.Operation{Input: historyEnd{}, Call: lastAnswer + 1, Return: lastAnswer + 1}
	return porcupine.CheckOperationsTimeout(leaseModel, append(slices.Clone(history), end), framework.Timeout)
}

func TestFaultCheckerSeesWrongAnswers(t *testing.T) {
	a, b := leaseState{holder: "a", sequence: 5}, leaseState{holder: "b", sequence: 5}
	late := leaseCall{leaseState{holder: "b", sequence: 4}, true}
	heldOn := func(stream leaseState) leaseResult {
		return leaseResult{refusal: v1alpha1.CauseLeaseHeld, orOf: leaseCall{leaseState: stream}}
	}
	for name, last := range map[string]struct {
		call         leaseCall
		right, wrong leaseResult
	}{
		"two holders":      {leaseCall{leaseState: a}, leaseResult{refusal: v1alpha1.CauseLeaseHeld}, leaseResult{seen: a}},
		"a lost take-over": {leaseCall{}, leaseResult{seen: b}, leaseResult{seen: a}},
		"a late heartbeat": {late, leaseResult{refusal: v1alpha1.CauseStaleSequence}, leaseResult{seen: b}},
		"an unasked error": {leaseCall{a, true}, heldOn(a), heldOn(b)},
		"a stale answer":   {leaseCall{leaseState: b}, leaseResult{seen: b}, leaseResult{seen: a}},
	} {
		for result, want := range map[leaseResult]bool{last.right: true, last.wrong: false} {
			history := []porcupine.Operation{
				{Call: 0, Return: 1, Input: leaseCall{a, true}, Output: leaseResult{seen: a}},
				{Call: 2, Return: 3, Input: leaseCall{b, true}, Output: leaseResult{seen: b}},
				{Call: 4, Return: 5, Input: last.call, Output: result},
			}
			if got := checkLeaseHistory(history) == porcupine.Ok; got != want {
				t.Errorf("%s: with the answer %+v, linearizable is %v", name, result, got)
			}
		}
	}
}

// An outage leaves many calls with an unknown outcome, and one of them may take effect much later.
func TestFaultCheckerCopesWithManyUnknownOutcomes(t *testing.T) {
	a, late := leaseState{holder: "a", sequence: 2}, leaseState{holder: "late", sequence: 2}
	for lastRead, want := range map[leaseState]porcupine.CheckResult{
		a: porcupine.Ok, late: porcupine.Ok, {holder: "displaced", sequence: 2}: porcupine.Illegal,
	} {
		var history []porcupine.Operation
		add := func(call leaseCall, result leaseResult) {
			now := int64(2 * len(history))
			operation := porcupine.Operation{Input: call, Output: result, Call: now, Return: now + 1}
			if result.unknown {
				operation.Return = math.MaxInt64
			}
			history = append(history, operation)
		}
		add(leaseCall{a, true}, leaseResult{seen: a})
		add(leaseCall{late, true}, leaseResult{unknown: true})
		for i := range int64(50) {
			add(leaseCall{leaseState: leaseState{holder: "displaced", sequence: 2 + i}}, leaseResult{unknown: true})
			add(leaseCall{}, leaseResult{seen: a})
		}
		add(leaseCall{}, leaseResult{seen: lastRead})
		if got := checkLeaseHistory(history); got != want {
			t.Errorf("with a last read of %+v, the history is %s, want %s", lastRead, got, want)
		}
	}
}
