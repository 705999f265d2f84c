package binding

import (
	"maps"
	"reflect"
	"slices"
	"time"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// startDeletion deletes the balancer, unless it is retained, and then removes the finalizer.
// Delete is called with the applied spec and then with the binding's, if that differs:
// either may have made the balancer, and some clouds find one by its parameters.
func (s *state) startDeletion(in *input) decision {
	switch {
	case !slices.Contains(in.binding.Finalizers, v1alpha1.FinalizerLoadBalancer):
		s.deleted = true
		return decision{}
	case in.now.Before(s.retry.until):
		return decision{wake: s.retry.until}
	case s.deleted || s.spec.DeletionPolicy == v1alpha1.DeletionPolicyRetain || s.env.allow == nil && s.appliedSpec == nil || s.env.noHosts:
		// The provider is not told of a retained balancer, so what it remembers of one stays in memory.
		return s.finishDeletion()
	case s.env.allow == nil:
		s.refusal = unknownProvider("the balancer cannot be removed, because this server has no provider named " + s.spec.Provider +
			"; invite its balancer hosts, add it to --provider-config, or set spec.deletionPolicy to Retain to leave the balancer behind")
		return decision{outcome: s.outcome(in)}
	case s.appliedSpec != nil:
		s.usingApplied = true
		return s.callDelete(s.appliedSpec)
	}
	// If the allow list never admitted the binding, it refuses this call too: a balancer of that name is not the binding's own.
	d := s.callDelete(s.spec)
	if s.adoption != adoptionUnknown {
		// It was admitted once, and a failed Ensure may have left part of a balancer.
		// Leave out forbidden parameters, which could name someone else's balancer.
		d.call.AllowedBefore, d.call.Spec.Parameters = true, maps.Clone(s.spec.Parameters)
		maps.DeleteFunc(d.call.Spec.Parameters, func(key, _ string) bool { return !s.env.allow.AllowsParameter(key) })
	}
	return d
}

// callDelete asks for a Delete. If that is slow, status says that deletion is under way,
// unless it shows the last attempt's error, which is more useful.
func (s *state) callDelete(spec *v1alpha1.LBBindingSpec) decision {
	d := s.callWithSpec(providerconfig.Delete, spec)
	if s.failure == nil {
		d.outcome = &outcome{generation: s.generation, deleting: true}
	}
	return d
}

func (s *state) afterDelete(in *input) decision {
	// Ignore the refusal of a spec that was never applied: no balancer was created from it.
	if in.err != nil && (s.usingApplied || !isRefusal(in.err)) {
		return s.finish(in, in.err, time.Time{})
	}
	if s.usingApplied && !reflect.DeepEqual(convert.Spec(s.spec), convert.Spec(s.appliedSpec)) {
		s.usingApplied = false
		return s.callDelete(s.spec)
	}
	return s.finishDeletion()
}

// finishDeletion removes the finalizer, once the balancer is deleted or retained.
func (s *state) finishDeletion() decision {
	s.deleted = true
	return ask(removeFinalizer)
}

func (s *state) afterRemoveFinalizer(in *input) decision {
	if in.err == nil {
		return decision{}
	}
	s.retry.until = retryWriteAt(in)
	return decision{wake: s.retry.until}
}
