package binding

import (
	"errors"
	"net/netip"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	minRetryDelay = 500 * time.Millisecond
	maxRetryDelay = 300 * time.Second
)

// environment is what step knows of the server. It is the same for all bindings of one provider.
// It is immutable: when a provider changes, the next sync gets a new one.
type environment struct {
	// allow is nil if the provider is not configured. providers names those that are.
	allow     *providerconfig.Allow
	providers string
	// noHosts means that the provider is an LBProvider which no balancer host has joined.
	noHosts bool
	// hasPool means that the provider is an LBProvider, and poolEntries is its spec.addresses, which may be empty.
	hasPool     bool
	poolEntries []string
	// restoreUntil is when specs other than the applied ones may be sent again, after a first host has joined.
	restoreUntil time.Time
	standalone   bool
	resyncPeriod time.Duration
}

// needsLabels tells whether the allow list looks at the labels of namespaces.
func (env *environment) needsLabels() bool {
	return env.allow != nil && env.allow.NamespaceSelector != nil &&
		len(env.allow.NamespaceSelector.MatchLabels)+len(env.allow.NamespaceSelector.MatchExpressions) > 0
}

// state is a binding's progress with its provider. Only step changes it, apart from env.
type state struct {
	env *environment
	ref provider.Ref

	// spec is the binding's spec at generation. A new generation resets the refusal and the failure.
	generation int64
	spec       *v1alpha1.LBBindingSpec
	// refusal is why spec is not accepted, and refusalRetry says when to try it again.
	refusal      *provider.RefusedError
	refusalRetry backoff
	// failure is the error of the last call, and retry says when the provider may be called again.
	failure error
	retry   backoff

	// appliedSpec is the last spec that the provider accepted, in this term or an earlier one.
	appliedSpec *v1alpha1.LBBindingSpec
	// floating has the pool's addresses for spec, and appliedFloating those for appliedSpec.
	floating, appliedFloating []netip.Addr
	// awaitsAddresses means that the last attempt to get floating did not succeed.
	awaitsAddresses bool
	// usingApplied means that the calls under way are for appliedSpec, and not for spec.
	usingApplied bool
	// applied is nil until an Ensure has succeeded in this term. It is stale after one that may have half worked.
	applied  *plan.Applied
	stale    bool
	resyncAt time.Time
	adoption adoption
	// deleted means that the balancer is deleted or retained, so the provider must not be called again.
	deleted bool
}

// adoption says whether a balancer existed before its binding, with backends
// that must stay until a peer is Ready.
type adoption int

const (
	// adoptionUnknown also means that no Ensure is known to have been called for the binding.
	adoptionUnknown adoption = iota
	// adoptionPending is for an adopted balancer that still has its old backends.
	adoptionPending
	adoptionOver
)

// newState picks up from the status that earlier leaders wrote.
func newState(env *environment, ref provider.Ref, binding *v1alpha1.LBBinding) state {
	s := state{env: env, ref: ref, appliedSpec: binding.Status.AppliedSpec, appliedFloating: appliedFloating(&binding.Status)}
	if !degradedSince(binding, v1alpha1.ReasonAdopted).IsZero() {
		s.adoption = adoptionPending
	} else if ensureAttempted(binding) {
		s.adoption = adoptionOver
	}
	return s
}

// ensureAttempted tells whether some leader has called Ensure for the binding, or was about to.
func ensureAttempted(binding *v1alpha1.LBBinding) bool {
	return binding.Status.AppliedSpec != nil || binding.Status.Backends != nil
}

func deleting(binding *v1alpha1.LBBinding) bool { return binding.DeletionTimestamp != nil }

// backoff spaces out the attempts at something that fails.
type backoff struct {
	failures int
	until    time.Time
}

// fail starts the next wait. jitter, from 0 to 1, only shortens it, so that maxRetryDelay is a true bound.
func (b *backoff) fail(err error, now time.Time, jitter float64) {
	if retry, ok := errors.AsType[*provider.RetryError](err); ok && retry.After > 0 {
		b.until = now.Add(retry.After)
		return
	}
	b.until = now.Add(scale(min(minRetryDelay<<min(b.failures, 16), maxRetryDelay), 1-jitter/5))
	b.failures++
}

func scale(d time.Duration, factor float64) time.Duration { return time.Duration(float64(d) * factor) }

// isA tells whether err is or wraps an E.
func isA[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// A pending error means that the provider is still at work, which is not a fault.
var isPending = isA[*provider.RetryError]

// isRefusal tells whether the provider does not accept a spec. Having no hosts says nothing about the spec.
func isRefusal(err error) bool { return isA[*provider.RefusedError](err) && !isNoHosts(err) }

func isNoHosts(err error) bool {
	refusal, ok := errors.AsType[*provider.RefusedError](err)
	return ok && refusal.Reason == v1alpha1.ReasonNoHosts
}

func asRefusal(err error) *provider.RefusedError {
	if refusal, ok := errors.AsType[*provider.RefusedError](err); ok {
		return refusal
	}
	return &provider.RefusedError{Reason: v1alpha1.ReasonProviderError, Message: err.Error()}
}
