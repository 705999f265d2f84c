package binding

import (
	"maps"
	"reflect"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/drain"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func checkConverged(w *world) {
	// An adopted balancer has backends that the controller cannot drain, so only then may a drain be unfinished.
	anyAdopted := false
	for name, binding := range w.bindings {
		status, refused := &binding.Status, binding.Spec.Algorithm != ""
		adopted := !degradedSince(binding, v1alpha1.ReasonAdopted).IsZero()
		anyAdopted = anyAdopted || adopted
		if deleting(binding) || status.ObservedGeneration != binding.Generation || meta.IsStatusConditionTrue(status.Conditions, v1alpha1.ConditionProgrammed) == refused ||
			!refused && !reflect.DeepEqual(status.AppliedSpec, &binding.Spec) {
			w.t.Errorf("not converged: the binding is %+v", binding)
		}
		if status.AppliedSpec == nil {
			continue
		}
		balancer, exists := w.balancers[name]
		want := w.readyPeers(status.AppliedSpec, !adopted && status.AppliedSpec.OnLivenessLoss == v1alpha1.LivenessLossTrustHealthCheck)
		checkVerdicts(w, binding, want)
		if !exists || int32(balancer.Spec.Listeners[0].Port) != status.AppliedSpec.Ports[0].Port ||
			adopted && want != "" || !adopted && readyNames(balancer.Backends) != want {
			w.t.Errorf("not converged: %s should send to %q, but its balancer is %+v and its status %+v", name, want, balancer, status)
		}
	}
	for name, peer := range w.peers {
		if meta.IsStatusConditionFalse(peer.Status.Conditions, v1alpha1.ConditionDrained) && !anyAdopted {
			w.t.Errorf("not converged: %s is still draining: %+v", name, peer.Status.Conditions)
		}
	}
}

func checkNoBalancerLeaked(w *world) {
	for name := range w.balancers {
		if w.bindings[name] == nil && !w.retained[name] {
			w.t.Errorf("leaked the balancer %s", name)
		}
	}
}

func checkNoStateLeaked(t *testing.T, c *Controller) {
	if series := backendsMetric(t, c); series != "" {
		t.Errorf("leaked the series %s", series)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.entries)+len(c.inNamespace)+len(c.draining)+len(c.conflicted) > 0 || !reflect.DeepEqual(c.catalog, membership.NewCatalog[*entry]()) {
		t.Errorf("leaked state: entries %v, by namespace %v, drains %v, conflicts %v, catalog %+v", c.entries, c.inNamespace, c.draining, c.conflicted, c.catalog)
	}
	if !reflect.DeepEqual(c.trackers, drain.NewIndex()) {
		t.Errorf("leaked the trackers %+v", c.trackers)
	}
}

// checkVerdicts compares a binding's status with the verdicts on its Ready backends, which have one letter each.
func checkVerdicts(w *world, binding *v1alpha1.LBBinding, backends string) {
	status := &binding.Status
	failing, disputed := 0, false
	for _, name := range backends {
		if status.AppliedSpec.HealthCheck != nil {
			one, two := w.fails(string(name), "1"), w.fails(string(name), "2")
			if disputed = disputed || one != two; one && two {
				failing++
			}
		}
	}
	degraded := conditionOf(status, v1alpha1.ConditionDegraded).Reason
	if int(status.Backends.Failing) != failing || int(status.Backends.Ready) != len(backends)-failing ||
		(degraded == v1alpha1.ReasonHostsDisagree) != disputed || degraded == v1alpha1.ReasonChecksUnknown {
		w.t.Errorf("not converged: %s has the backends %q, which fail on %v, but the status %+v %+v", binding.Name, backends, w.failsOn, status.Backends, status)
	}
}

// checkNeverGreen judges each write while no backend ever passes.
func (w *world) checkNeverGreen(binding *v1alpha1.LBBinding) {
	if counts := binding.Status.Backends; w.allFail && counts != nil && counts.Ready > 0 {
		w.t.Errorf("no backend has ever passed, but %s counts %+v", binding.Name, counts)
	}
}

func checkViewsAgreeWithStatus(w *world, c *Controller) {
	var bindings map[string]*v1alpha1.LBBinding
	w.locked(func() { bindings = maps.Clone(w.bindings) })
	for name, binding := range bindings {
		view, err := c.Backends(w.t.Context(), "ns", name)
		if err != nil {
			w.t.Fatalf("%s: %v", name, err)
		}
		ready := slices.DeleteFunc(view.Backends, func(b v1alpha1.BackendStatus) bool { return !b.Ready })
		if counts := binding.Status.Backends; counts != nil && len(ready) != int(counts.Ready) {
			w.t.Errorf("%s counts %+v, but its view has the ready backends %+v", name, counts, ready)
		}
	}
}
