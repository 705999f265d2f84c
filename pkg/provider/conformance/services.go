package conformance

// This file has the rules of Config.Services.

import (
	"net/netip"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func serviceOrigin() *v1alpha1.ServiceOrigin { return &v1alpha1.ServiceOrigin{Name: "web", UID: "1"} }

func withDefaultCheck(spec *provider.Spec) {
	spec.HealthCheck, spec.Service = httpCheck(1), serviceOrigin()
	spec.Service.DefaultHealthCheck = true
}

// expectShared checks, without waiting for it, that every client is answered, and that these backends share them.
func (f *fixture) expectShared(request provider.Request, when string, want ...string) {
	f.Helper()
	address := f.address(request)
	var got []string
	for range 10 * len(want) {
		backend, err := tryBackend(netip.Addr{}, address)
		if err != nil {
			f.Fatalf("%s: %v", when, err)
		}
		got = append(got, backend)
	}
	slices.Sort(got)
	if got = slices.Compact(got); !slices.Equal(got, want) {
		f.Fatalf("%s, new connections go to %q, want %q", when, got, want)
	}
}

func defaultCheck(f *fixture) {
	a, b := f.checkedBackend("a", passes), f.checkedBackend("b", passes)
	request := f.request(a.Backend, b.Backend)
	withDefaultCheck(&request.Spec)
	f.ensure(request)
	f.expectReport(request, seen("a", v1alpha1.CheckPassing), seen("b", v1alpha1.CheckPassing))
	open := f.connectEach(request)

	a.set(fails)
	f.expectReport(request, seenWith(1, "a", v1alpha1.CheckFailing), seenWith(1, "b", v1alpha1.CheckPassing))
	f.expectOnly(request, "while one Node fails", "b")

	b.set(fails)
	f.expectReport(request, seenWith(1, "a", v1alpha1.CheckFailing), seenWith(1, "b", v1alpha1.CheckFailing))
	f.expectShared(request, "while every Node fails", "a", "b")
	later := f.connectEach(request)
	f.expectReport(request, seenWith(2, "a", v1alpha1.CheckFailing), seenWith(2, "b", v1alpha1.CheckFailing))
	f.changeSpec(&request, longerIdleTimeout)
	f.expectShared(request, "after a change of spec", "a", "b")

	a.set(passes)
	f.expectReport(request, seenWith(2, "a", v1alpha1.CheckPassing), seenWith(2, "b", v1alpha1.CheckFailing))
	f.expectOnly(request, "once a Node passes again", "a")
	for _, c := range []*client{open["a"], open["b"], later["a"], later["b"]} {
		f.expectOpen(c)
	}
}

func defaultCheckAdded(f *fixture) {
	a, b := f.checkedBackend("a", fails), f.checkedBackend("b", fails)
	request := f.request(a.Backend, b.Backend)
	request.Spec.Service = serviceOrigin()
	f.ensure(request)
	open, address := f.connectEach(request), f.address(request)

	f.changeSpec(&request, withDefaultCheck)
	f.eventually(func() error {
		if _, err := tryBackend(netip.Addr{}, address); err != nil {
			f.Fatalf("while the first verdicts came: %v", err)
		}
		return f.compareReport(request, []provider.BackendReport{seenWith(1, "a", v1alpha1.CheckFailing), seenWith(1, "b", v1alpha1.CheckFailing)})
	})
	f.expectShared(request, "while every Node fails", "a", "b")
	later := f.connectEach(request)

	f.changeSpec(&request, func(spec *provider.Spec) { spec.HealthCheck, spec.Service = nil, serviceOrigin() })
	f.expectReport(request, seenWith(2, "a", v1alpha1.CheckUnchecked), seenWith(2, "b", v1alpha1.CheckUnchecked))
	for _, c := range []*client{open["a"], open["b"], later["a"], later["b"]} {
		f.expectOpen(c)
	}
}

// defaultCheckNeverPassed is a cluster whose health port is closed. All else must work as if there were no check.
func defaultCheckNeverPassed(f *fixture) {
	a, b, c := f.checkedBackend("a", hangs), f.checkedBackend("b", fails), f.checkedBackend("c", fails)
	request := f.request(a.Backend, b.Backend)
	withDefaultCheck(&request.Spec)
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	f.ensure(request)
	f.expectShared(request, "in a new balancer", "a", "b")
	open := f.connectEach(request)

	request.Backends = []provider.Backend{inState(provider.BackendDraining, a.Backend), c.Backend}
	f.ensure(request)
	f.expectOnly(request, "after a change of Nodes", "c")
	f.expectConnected(request, "a", "b")
	f.expectOpen(open["a"])
	f.expectOpen(open["b"])

	f.changeSpec(&request, func(spec *provider.Spec) { spec.DrainTimeoutSeconds = new(int32(0)) })
	f.expectClosed(open["a"])
	f.expectClosed(open["b"])
	f.expectReport(request, seen("a", v1alpha1.CheckPending), seen("c", v1alpha1.CheckFailing))

	request.Backends = []provider.Backend{a.Backend, b.Backend, c.Backend}
	f.ensure(request)
	f.expectShared(request, "once the Nodes are back", "a", "b", "c")
}

func chosenCheck(f *fixture) {
	a := f.checkedBackend("a", passes)
	request := f.request(a.Backend)
	withDefaultCheck(&request.Spec)
	f.ensure(request)
	f.changeSpec(&request, func(spec *provider.Spec) { spec.Service = serviceOrigin() })
	f.expectReport(request, seen("a", v1alpha1.CheckPassing))
	open := f.connectEach(request)

	a.set(fails)
	f.expectClosed(open["a"])
	f.expectTargets(request)
}

func localService(f *fixture) {
	port := f.freePort()
	node := func(n byte, name string, first answer) *checkedBackend {
		return f.checkedBackendAt(netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 2, n}), port), name, first)
	}
	a, b := node(1, "a", passes), node(2, "b", fails)
	request := f.request(a.Backend, b.Backend)
	request.Spec.Service = serviceOrigin()
	request.Spec.Service.ExternalTrafficPolicy, request.Spec.Service.HealthCheckNodePort = v1alpha1.ExternalTrafficPolicyLocal, int32(port)
	f.ensure(request)
	f.expectTargets(request, "a")
	open := f.connect(netip.Addr{}, f.address(request))

	// The Node's last pod is terminating.
	a.set(fails)
	f.expectReport(request, seenWith(1, "a", v1alpha1.CheckFailing), seen("b", v1alpha1.CheckFailing))
	a.clients.Store(0)
	f.expectNoClients(request, "with no pod on any Node", a, b)
	f.expectOpen(open)

	b.set(passes)
	f.expectTargets(request, "b")
}

func serviceFamilies(f *fixture) {
	// The Node "both" has one node port, and answers with the family that it was reached in.
	port := f.freePort()
	v4, v6 := netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()
	both := f.serve("IPv4", f.listen(netip.AddrPortFrom(v4, port).String()))
	f.serve("IPv6", f.listen(netip.AddrPortFrom(v6, port).String()))
	both.Name, both.Addresses = "both", []netip.Addr{v4, v6}
	request := f.request(both, f.backend("only-ipv4"))

	for _, test := range []struct {
		families []v1alpha1.IPFamily
		want     []string
		skipped  int
	}{
		{[]v1alpha1.IPFamily{v1alpha1.IPFamilyIPv6}, []string{"IPv6"}, 1},
		{[]v1alpha1.IPFamily{v1alpha1.IPFamilyIPv6, v1alpha1.IPFamilyIPv4}, []string{"IPv4", "only-ipv4"}, 0},
	} {
		request.Spec.Service = serviceOrigin()
		request.Spec.Service.IPFamilies = test.families
		if skipped := f.ensure(request).Skipped; len(skipped) != test.skipped {
			f.Errorf("with the families %v, %+v are skipped, want %d Nodes", test.families, skipped, test.skipped)
		}
		f.expectTargets(request, test.want...)
	}
}
