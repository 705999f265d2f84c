package conformance

// This file has the rules of Config.StrictChecks.

import (
	"slices"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func firstCheck(f *fixture) {
	silent, failing := f.checkedBackend("silent", hangs), f.checkedBackend("unwell", fails)
	request := f.request(silent.Backend, failing.Backend)
	// With this period, only a check that is made at once can let a backend in.
	request.Spec.HealthCheck = httpCheck(3600)
	f.ensure(request)
	defer keepKnocking(f.Context(), f.address(request))()
	f.expectNoClients(request, "in a new balancer with no backend that passes", silent, failing)

	good, later := f.checkedBackend("good", passes), f.checkedBackend("later", hangs)
	request.Backends = []provider.Backend{good.Backend, later.Backend, silent.Backend, failing.Backend}
	f.ensure(request)
	f.expectTargets(request, "good")
	f.expectNoClients(request, "beside a backend that passes", later, silent, failing)

	f.changeSpec(&request, longerIdleTimeout)
	f.expectNoClients(request, "after a change of spec", later, silent, failing)

	later.set(passes)
	f.expectTargets(request, "good", "later")
	f.expectNoClients(request, "after another backend passed", silent, failing)
}

func failingStaysOut(f *fixture) {
	good, bad := f.checkedBackend("a", passes), f.checkedBackend("b", passes)
	request := f.request(good.Backend, bad.Backend)
	request.Spec.HealthCheck = httpCheck(1)
	f.ensure(request)
	f.expectTargets(request, "a", "b")
	bad.set(fails)
	f.expectTargets(request, "a")
	bad.set(hangs)
	bad.clients.Store(0)
	defer keepKnocking(f.Context(), f.address(request))()

	// leaveAndReturn lists the failing backend in these ways, and then as it was.
	leaveAndReturn := func(as ...provider.Backend) {
		f.setBackends(request, append([]provider.Backend{good.Backend}, as...)...)
		f.ensure(request)
	}
	withWeight := func(weight int32) provider.Backend {
		b := bad.Backend
		b.Weight = weight
		return b
	}
	for _, step := range []struct {
		name string
		do   func()
	}{
		{"being NotReady", func() { leaveAndReturn(inState(provider.BackendNotReady, bad.Backend)) }},
		{"being Draining", func() { leaveAndReturn(inState(provider.BackendDraining, bad.Backend)) }},
		{"having weight 0", func() { leaveAndReturn(withWeight(0)) }},
		{"having more weight", func() { leaveAndReturn(withWeight(5)) }},
		{"a change of idle timeout", func() { f.changeSpec(&request, longerIdleTimeout) }},
		{"a change of check", func() {
			f.changeSpec(&request, func(spec *provider.Spec) {
				spec.HealthCheck = httpCheck(1)
				spec.HealthCheck.HTTPGet.Path = "/other"
			})
		}},
		{"a new listener", func() {
			other := provider.Listener{Name: "other", Port: f.freePort(), Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromString(portName))}
			f.changeSpec(&request, func(spec *provider.Spec) { spec.Listeners = append(slices.Clone(spec.Listeners), other) })
		}},
		{"a restart and a resync", func() {
			if f.config.Restart != nil {
				f.provider = f.config.Restart(f.T, f.provider)
			}
			resync := request
			resync.Resync = true
			f.ensure(resync)
		}},
		{"being unlisted", func() { leaveAndReturn() }},
		{"the removal of every other backend", func() {
			request.Backends = []provider.Backend{bad.Backend}
			f.ensure(request)
		}},
	} {
		step.do()
		f.expectNoClients(request, "after "+step.name, bad)
	}

	bad.set(passes)
	f.expectTargets(request, "b")
}

func addedCheck(f *fixture) {
	busy, idle, fresh := f.checkedBackend("busy", hangs), f.checkedBackend("idle", hangs), f.checkedBackend("new", hangs)
	request := f.request(busy.Backend, inState(provider.BackendNotReady, idle.Backend))
	f.ensure(request)
	f.expectTargets(request, "busy")
	stopKnocking := keepKnocking(f.Context(), f.address(request))
	defer stopKnocking()

	f.changeSpec(&request, func(spec *provider.Spec) { spec.HealthCheck = httpCheck(1) })
	f.expectOnly(request, "once a check was added", "busy")
	request.Backends = []provider.Backend{busy.Backend, idle.Backend, fresh.Backend}
	f.ensure(request)
	f.expectOnly(request, "before any verdict", "busy")
	f.expectNoClients(request, "with no traffic when the check was added", idle, fresh)
	stopKnocking()
	if f.config.Reports {
		f.expectReport(request, seen("busy", v1alpha1.CheckUnchecked), seen("idle", v1alpha1.CheckPending), seen("new", v1alpha1.CheckPending))
	}

	busy.set(fails)
	idle.set(passes)
	f.expectTargets(request, "idle")

	f.changeSpec(&request, func(spec *provider.Spec) { spec.HealthCheck = nil })
	f.expectTargets(request, "busy", "idle", "new")
}
