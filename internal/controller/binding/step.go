package binding

import (
	"errors"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// The calls that step can ask of the executor, besides a provider's Check, Get, Ensure and Delete.
const (
	// allocate gets the addresses for the call's Source from the provider's pool, and records them in status.
	allocate providerconfig.Verb = "allocate"
	// confirmAddresses asks the pool whether the applied spec's addresses are still the binding's. After a restore they may not be.
	confirmAddresses providerconfig.Verb = "confirm"
	// makePlan plans for the call's Source, which is the applied spec if AllowedBefore is
	// set. It also tells the drain tracker that the plan is about to be sent.
	makePlan providerconfig.Verb = "plan"
	// updateHistory is makePlan during a backoff. It yields no plan, but lets plan.History see losses as they happen.
	updateHistory providerconfig.Verb = "history"
	// recordOwnership writes empty backend counts to status before the first Ensure. If this leader is lost before
	// it reports the result, they tell the next one that the balancer is the binding's own, and not adopted.
	recordOwnership providerconfig.Verb = "ownership"
	// checkNamespace fails with errTerminating if the binding's namespace is being deleted.
	checkNamespace  providerconfig.Verb = "namespace"
	removeFinalizer providerconfig.Verb = "finalizer"
)

var errTerminating = errors.New("the namespace is being deleted")

// input is all that a step decides from, besides the state.
type input struct {
	// binding stays the same for all steps of a sync.
	binding *v1alpha1.LBBinding
	// resync asks for an Ensure at once, whatever the backoff.
	resync bool
	// recheck says that the allow list, the labels that it looks at, or the pool may have changed.
	recheck bool
	// namespaceLabels is nil unless the allow list looks at them and they are known.
	namespaceLabels labels.Set
	// restore asks only for the applied spec to be sent. See Controller.restoreAfterRestart.
	restore bool

	// last is the call that the previous step asked for, and status and err are its result.
	last   providerconfig.Call
	status provider.Status
	err    error
	// floating is the result of the latest allocate.
	floating []netip.Addr
	// plan is the result of the latest makePlan. If it is nil, planAt is when to try again.
	plan   *plan.Plan
	planAt time.Time

	now time.Time
	// jitter is a random number from 0 to 1.
	jitter float64
}

// decision is what a step asks of the executor.
type decision struct {
	// call is made next. If it has no Verb, the sync is over.
	call providerconfig.Call
	// outcome, if set, goes into status. With a call, it does so only if the call is slow.
	outcome *outcome
	// wake, unless it is zero, is when to sync again.
	wake time.Time
	// cannotApply says that no plan may be applied for a long time, and noBalancer that the binding has no
	// balancer. Both let drains stop waiting for it: see drain.Tracker's methods of those names.
	cannotApply, noBalancer bool
}

// step decides what to do next for a binding. It is pure: it takes no lock, does no I/O
// and reads no clock. A sync is a series of steps, each given the result of the call
// that the one before asked for. A new binding goes through
//
//	Check, allocate (if there is a pool), makePlan, Get (if no backend is Ready), recordOwnership, Ensure
//
// and a change of peers through makePlan and Ensure alone.
func step(s state, in *input) (state, decision) {
	if errors.Is(in.err, providerconfig.ErrNotLeader) {
		s.retry.until = in.now.Add(minRetryDelay)
		return s, decision{wake: s.retry.until}
	}
	d := after[in.last.Verb](&s, in)
	d.call.Allow = s.allow(in)
	d.cannotApply = s.env.allow == nil || deleting(in.binding) || in.last.Verb == providerconfig.Ensure && in.err != nil
	d.noBalancer = s.deleted || d.call.Verb == "" && (s.refusal != nil && s.appliedSpec == nil || s.env.noHosts || isNoHosts(s.failure))
	return s, d
}

// after has, for each call, the function that takes its result and decides what follows.
// The first step of a sync follows no call.
var after = map[providerconfig.Verb]func(*state, *input) decision{
	"":                    (*state).start,
	providerconfig.Check:  (*state).afterCheck,
	allocate:              (*state).afterAllocate,
	confirmAddresses:      (*state).afterConfirmAddresses,
	makePlan:              (*state).afterPlan,
	updateHistory:         (*state).afterPlan,
	providerconfig.Get:    (*state).afterGet,
	recordOwnership:       (*state).afterRecordOwnership,
	checkNamespace:        (*state).afterCheckNamespace,
	providerconfig.Ensure: (*state).afterEnsure,
	providerconfig.Delete: (*state).afterDelete,
	removeFinalizer:       (*state).afterRemoveFinalizer,
}

func (s *state) start(in *input) decision {
	if s.spec == nil || s.generation != in.binding.Generation {
		// An edit may fix whatever failed, so it ends every backoff. Deletion raises the generation too.
		s.generation, s.spec = in.binding.Generation, &in.binding.Spec
		s.refusal, s.refusalRetry, s.failure, s.retry = nil, backoff{}, nil, backoff{}
		s.floating = nil
	}
	if in.resync {
		s.refusalRetry.until, s.retry.until, s.resyncAt = time.Time{}, time.Time{}, time.Time{}
	}
	if in.recheck {
		s.refusalRetry.until = time.Time{}
	}
	if in.now.Before(s.env.restoreUntil) {
		// Treat the spec like a refused one, so that only the applied spec is sent until then.
		s.refusalRetry.until = s.env.restoreUntil
	}
	s.usingApplied = false
	switch {
	case in.restore && (s.appliedSpec == nil || deleting(in.binding)):
		return decision{}
	case deleting(in.binding):
		return s.startDeletion(in)
	case in.restore || in.now.Before(s.refusalRetry.until):
		return s.useAppliedSpec(in)
	case s.env.allow == nil:
		return s.refuse(in, unknownProvider("spec.provider: this server has no provider named "+s.spec.Provider+
			"; invite a balancer host for it, add it to --provider-config, or recreate the binding with one of: "+s.env.providers))
	case s.awaitsLabels(in):
		// The host cluster may be down, which must neither refuse nor admit a binding. Its answer causes a recheck.
		s.refusalRetry = backoff{}
		return s.useAppliedSpec(in)
	case s.spec.NodeSelector != nil && s.env.standalone:
		return s.refuse(in, provider.Unsupported("spec.nodeSelector: a standalone server has no Nodes; use spec.peerSelector"))
	case s.spec == s.appliedSpec && s.refusal == nil && in.now.Before(s.resyncAt) && !in.recheck && s.hasAppliedAddresses():
		// Only the backends can have changed, and Check does not look at them.
		return s.askForPlan(in, s.spec)
	}
	return s.callWithSpec(providerconfig.Check, s.spec)
}

func unknownProvider(message string) *provider.RefusedError {
	return &provider.RefusedError{Reason: v1alpha1.ReasonUnknownProvider, Message: message}
}

// callWithSpec asks for a call that needs no backends.
func (s *state) callWithSpec(verb providerconfig.Verb, spec *v1alpha1.LBBindingSpec) decision {
	call := providerconfig.Call{Verb: verb, Source: spec, AllowedBefore: s.usingApplied}
	call.Ref, call.Spec = s.ref, withFloating(convert.Spec(spec), s.floatingInUse())
	return decision{call: call}
}

func ask(verb providerconfig.Verb) decision { return decision{call: providerconfig.Call{Verb: verb}} }

func (s *state) afterCheck(in *input) decision {
	if in.err != nil {
		return s.refuse(in, in.err)
	}
	if s.needsAddresses(in) {
		return decision{call: providerconfig.Call{Verb: allocate, Source: s.spec}}
	}
	s.floating, s.awaitsAddresses = nil, false
	return s.askForPlan(in, s.spec)
}

func (s *state) refuse(in *input, err error) decision {
	s.refusal = asRefusal(err)
	s.refusalRetry.fail(s.refusal, in.now, in.jitter)
	return s.useAppliedSpec(in)
}

// useAppliedSpec keeps the backends up to date under the last spec that the provider accepted.
func (s *state) useAppliedSpec(in *input) decision {
	if s.appliedSpec == nil || s.env.allow == nil {
		s.resyncAt = time.Time{}
		return s.finish(in, nil, time.Time{})
	}
	s.usingApplied = true
	if s.applied == nil && len(s.floatingInUse()) > 0 && !s.env.noHosts {
		return ask(confirmAddresses)
	}
	return s.askForPlan(in, s.appliedSpec)
}

// finish ends a sync with its result. The next sync is at the earliest of wake, the next try of a refused spec and the next resync.
func (s *state) finish(in *input, err error, wake time.Time) decision {
	if s.failure = err; err != nil {
		// Nothing can run before the retry backoff ends, so ignore earlier wake-up times.
		s.retry.fail(err, in.now, in.jitter)
		return decision{outcome: s.outcome(in), wake: s.retry.until}
	}
	s.retry = backoff{}
	return decision{outcome: s.outcome(in), wake: earliest(time.Time{}, wake, s.refusalRetry.until, s.resyncAt)}
}

// postpone ends a sync that cannot go on before until.
func (s *state) postpone(in *input, until time.Time) decision {
	if s.refusal != nil && !s.usingApplied {
		// The refused spec cannot be tried again yet, so its refusal stands.
		s.refusalRetry.until = until
		return s.useAppliedSpec(in)
	}
	// A resync or a retry of a refused spec that is overdue has to wait too, so only future ones set the wake-up time.
	d := decision{wake: earliest(time.Time{}, until, earliest(in.now, s.refusalRetry.until, s.resyncAt))}
	if in.now.Before(s.retry.until) {
		d.wake = s.retry.until
	}
	if s.refusal != nil {
		d.outcome = s.outcome(in)
	}
	return d
}

// earliest returns the first of the times that are later than floor, or zero.
func earliest(floor time.Time, times ...time.Time) (first time.Time) {
	for _, t := range times {
		if t.After(floor) && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

func (s *state) outcome(in *input) *outcome {
	return &outcome{
		awaitsLabels: s.awaitsLabels(in), awaitsAddresses: s.awaitsAddresses, disallowed: s.disallowed(in),
		generation: s.generation, deleting: deleting(in.binding), refusal: s.refusal, failure: s.failure, applied: s.applied, id: s.ref.ID,
		current: s.appliedSpec == s.spec || equality.Semantic.DeepEqual(s.appliedSpec, s.spec),
	}
}

// awaitsLabels tells whether the allow list cannot judge the binding yet.
func (s *state) awaitsLabels(in *input) bool {
	return s.env.needsLabels() && in.namespaceLabels == nil
}

// allow returns the allow list, tied to the labels in the input so that all steps of a sync judge alike.
func (s *state) allow(in *input) *providerconfig.Allow {
	if !s.env.needsLabels() {
		return s.env.allow
	}
	allow, known := *s.env.allow, in.namespaceLabels
	allow.NamespaceLabels = func(string) (labels.Set, error) {
		if known == nil {
			// Only a Delete can get here. As a refusal, this skips a spec that was never applied.
			return nil, provider.NotAllowed("its labels are unknown")
		}
		return known, nil
	}
	return &allow
}

// disallowed returns why the allow list no longer admits the applied spec, or "".
func (s *state) disallowed(in *input) string {
	switch {
	case s.appliedSpec == nil || s.env.allow == nil:
	case s.awaitsLabels(in):
		if was := conditionOf(&in.binding.Status, v1alpha1.ConditionDegraded); was.Reason == v1alpha1.ReasonNoLongerAllowed {
			return was.Message
		}
	case s.refusal != nil:
		if err := s.allow(in).Check(s.ref.Namespace, s.appliedSpec); err != nil {
			return "The balancer goes on serving, but its provider's allow list no longer admits it: " + err.Error()
		}
	}
	return ""
}
