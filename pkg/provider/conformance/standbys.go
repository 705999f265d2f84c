package conformance

// This file has the rules of Config.Standbys.

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func asStandby(backend provider.Backend) provider.Backend {
	backend.Standby = true
	return backend
}

func withStandbys(request provider.Request) provider.Request {
	request.Spec.BackupSelector = &metav1.LabelSelector{MatchLabels: map[string]string{"role": "standby"}}
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	return request
}

func standbys(f *fixture) {
	active, first, second := f.backend("a"), asStandby(f.backend("b")), asStandby(f.backend("c"))
	request := withStandbys(f.request(active, first, second))
	f.ensure(request)
	f.expectOnly(request, "beside a backend that is Ready", "a")

	weightless := active
	weightless.Weight = 0
	for _, backends := range [][]provider.Backend{
		{inState(provider.BackendNotReady, active), first, second},
		{inState(provider.BackendDraining, active), first, second},
		{weightless, first, second},
		{first, second},
	} {
		f.setBackends(request, backends...)
		f.expectTargets(request, "b", "c")
		onStandby := f.connect(source(0), f.address(request))
		f.ensure(request)
		f.expectOnly(request, "once the other backend is back", "a")
		f.expectOpen(onStandby)
	}

	f.setBackends(request, inState(provider.BackendDraining, first), second, asStandby(f.backend("d")))
	f.expectTargets(request, "c", "d")
}

func standbyFollowsChecks(f *fixture) {
	active, standby, unwell := f.checkedBackend("a", passes), f.checkedBackend("b", passes), f.checkedBackend("c", fails)
	request := withStandbys(f.request(active.Backend, asStandby(standby.Backend), asStandby(unwell.Backend)))
	request.Spec.HealthCheck = httpCheck(1)
	f.ensure(request)
	f.expectTargets(request, "a")

	// No call is made, so the balancer must see this for itself.
	active.set(fails)
	f.expectTargets(request, "b")
	active.set(passes)
	f.expectTargets(request, "a")

	standby.clients.Store(0)
	defer keepKnocking(f.Context(), f.address(request))()
	f.changeSpec(&request, longerIdleTimeout)
	f.expectNoClients(request, "through a change of spec", standby, unwell)
}

func standbyChangesSides(f *fixture) {
	a, b := f.backend("a"), f.backend("b")
	request := f.request(a, b)
	request.Spec.DrainTimeoutSeconds = new(int32(0))
	f.ensure(request)
	clients := f.connectEach(request)

	request.Backends = []provider.Backend{a, asStandby(b)}
	f.changeSpec(&request, func(spec *provider.Spec) { spec.BackupSelector = &metav1.LabelSelector{} })
	f.expectOnly(request, "once the other is a standby", "a")
	f.setBackends(request, asStandby(a), b)
	f.expectOnly(request, "once they have changed sides", "b")
	f.setBackends(request, a, b)
	f.expectTargets(request, "a", "b")
	f.expectOpen(clients["a"])
	f.expectOpen(clients["b"])
}
