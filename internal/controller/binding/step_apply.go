package binding

import (
	"cmp"
	"errors"
	"reflect"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// catchUpRetry is the wait for an informer: to list the Nodes, or to deliver a newer version of the binding.
	catchUpRetry = 100 * time.Millisecond
	// writeRetry follows a failed write to the binding.
	writeRetry = time.Second
)

func (s *state) askForPlan(in *input, spec *v1alpha1.LBBindingSpec) decision {
	call := providerconfig.Call{Verb: makePlan, Source: spec, AllowedBefore: s.usingApplied}
	call.Spec.Floating = s.floatingInUse()
	if in.now.Before(s.retry.until) {
		call.Verb = updateHistory
	}
	return decision{call: call}
}

// afterPlan settles whether the balancer is adopted. It asks the provider only if the
// answer matters, which is when the plan has no Ready backend.
func (s *state) afterPlan(in *input) decision {
	if in.plan == nil {
		return s.postpone(in, cmp.Or(in.planAt, s.retry.until))
	}
	switch ready := in.plan.EndsAdoption(); {
	case s.env.noHosts:
		return s.awaitHosts(in)
	case s.adoption == adoptionUnknown && !ready:
		return s.callWithSpec(providerconfig.Get, in.plan.Source)
	case s.adoption == adoptionUnknown && !in.plan.Backends[0].Node:
		// Nodes need no record of ownership: they always count as Ready, so the next leader will not call
		// Get either. That saves a write for each LoadBalancer Service.
		return ask(recordOwnership)
	case ready:
		s.adoption = adoptionOver
	}
	return s.apply(in)
}

// awaitHosts ends a sync for a provider that has no hosts. The first to join causes a resync.
func (s *state) awaitHosts(in *input) decision {
	if s.stale = true; !s.usingApplied {
		s.refusal, s.refusalRetry = nil, backoff{}
	}
	return s.finish(in, &provider.RefusedError{
		Reason:  v1alpha1.ReasonNoHosts,
		Message: "no balancer host has joined the provider " + s.spec.Provider + "; add one with: kubectl peering invite balancer --provider " + s.spec.Provider,
	}, time.Time{})
}

func (s *state) afterGet(in *input) decision {
	switch {
	case errors.Is(in.err, provider.ErrNotFound):
		return ask(recordOwnership)
	case in.err != nil:
		return s.endAttempt(in, in.err)
	}
	s.adoption = adoptionPending
	return s.apply(in)
}

// afterRecordOwnership reports no failure in status, because the provider is not at fault.
func (s *state) afterRecordOwnership(in *input) decision {
	if in.err != nil {
		return s.postpone(in, retryWriteAt(in))
	}
	s.adoption = adoptionOver
	return s.apply(in)
}

func retryWriteAt(in *input) time.Time {
	if isStaleWrite(in.err) {
		return in.now.Add(catchUpRetry)
	}
	return in.now.Add(writeRetry)
}

// isStaleWrite tells whether a write failed only because the informer's cache is behind.
func isStaleWrite(err error) bool { return apierrors.IsConflict(err) || apierrors.IsNotFound(err) }

// apply sends the plan, unless the provider has it already.
func (s *state) apply(in *input) decision {
	was := s.applied
	if was != nil && !s.stale && in.now.Before(s.resyncAt) && was.Adopted == (s.adoption == adoptionPending) &&
		membership.SameBackends(was.Backends, in.plan.Backends) && reflect.DeepEqual(&was.Spec, &in.plan.Spec) {
		return s.accept(in, was.Status)
	}
	// Deleting a namespace may remove the peers before the binding. That must not empty a retained balancer.
	retained := s.spec.DeletionPolicy == v1alpha1.DeletionPolicyRetain && s.appliedSpec != nil
	if retained && !s.env.standalone && (was == nil || in.plan.Drops(was.Plan)) {
		return ask(checkNamespace)
	}
	return s.ensure(in)
}

func (s *state) afterCheckNamespace(in *input) decision {
	if in.err != nil {
		return s.postpone(in, in.now.Add(s.env.resyncPeriod))
	}
	return s.ensure(in)
}

func (s *state) ensure(in *input) decision {
	request := provider.Request{
		Balancer:         provider.Balancer{Ref: s.ref, Spec: in.plan.Spec, Backends: in.plan.Backends},
		Resync:           !in.now.Before(s.resyncAt),
		PreserveBackends: s.adoption == adoptionPending,
	}
	if s.appliedSpec != nil && (s.appliedSpec != in.plan.Source || !slices.Equal(s.appliedFloating, in.plan.Spec.Floating)) {
		if previous := withFloating(convert.Spec(s.appliedSpec), s.appliedFloating); !reflect.DeepEqual(&previous, &in.plan.Spec) {
			request.Previous = &previous
		}
	}
	return decision{call: providerconfig.Call{Verb: providerconfig.Ensure, Request: request, Source: in.plan.Source, AllowedBefore: s.usingApplied}}
}

func (s *state) afterEnsure(in *input) decision {
	if in.err != nil {
		// Only a refusal promises that the balancer is as it was.
		s.stale = s.stale || !isRefusal(in.err)
		return s.endAttempt(in, in.err)
	}
	if in.last.Resync {
		s.resyncAt = in.now.Add(scale(s.env.resyncPeriod, 0.9+0.18*in.jitter))
	}
	return s.accept(in, in.status)
}

// accept makes the plan the applied one.
func (s *state) accept(in *input, status provider.Status) decision {
	s.applied = &plan.Applied{Plan: in.plan, Status: status, Adopted: s.adoption == adoptionPending}
	s.appliedSpec, s.appliedFloating, s.stale = in.plan.Source, in.plan.Spec.Floating, false
	return s.endAttempt(in, nil)
}

// endAttempt ends an attempt to apply a plan, which failed unless err is nil. If the provider
// refused the binding's spec, the sync goes on with the applied spec.
func (s *state) endAttempt(in *input, err error) decision {
	switch {
	case in.restore:
		// The first ordinary sync tries again if need be, and reports.
		return decision{}
	case s.usingApplied:
		// The binding's spec stays refused. If the provider refuses the applied spec too, that counts as a failure.
	case isRefusal(err):
		s.failure, s.retry = nil, backoff{}
		return s.refuse(in, err)
	default:
		s.refusal, s.refusalRetry = nil, backoff{}
	}
	return s.finish(in, err, in.plan.History.KeepUntil)
}
