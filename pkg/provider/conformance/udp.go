package conformance

// This file has the rules of Config.UDP.

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func udpWeights(f *fixture) {
	heavy := f.udpBackend("a")
	heavy.Weight = 3
	request := f.udpRequest(heavy, f.udpBackend("b"))
	f.ensure(request)
	flows := map[string]int{}
	for range 80 {
		flows[f.expectAnswer(f.newFlow(source(0), f.address(request)), "ping").backend]++
	}
	if flows["a"] < 50 || flows["b"] < 10 {
		f.Errorf("weights of 3 and 1 gave %v", flows)
	}
}

func udpFlows(f *fixture) {
	a, b, c := f.udpBackend("a"), f.udpBackend("b"), f.udpBackend("c")
	request := f.udpRequest(a, b)
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	f.ensure(request)
	flow := f.flowTo(request, "a")
	first := f.expectAnswer(flow, "ping")

	f.setBackends(request, a, c)
	f.changeSpec(&request, longerIdleTimeout)
	for _, datagram := range []string{"", "x", strings.Repeat("x", 60000)} {
		if got := f.expectAnswer(flow, datagram); got.backend != first.backend || got.seenAs != first.seenAs {
			f.Fatalf("a flow that %s saw as %s is now seen by %s as %s", first.backend, first.seenAs, got.backend, got.seenAs)
		}
	}

	weightless := a
	weightless.Weight = 0
	for how, backends := range map[string][]provider.Backend{
		"NotReady":   {inState(provider.BackendNotReady, a), b},
		"Draining":   {inState(provider.BackendDraining, a), b},
		"weightless": {weightless, b},
		"unlisted":   {b},
	} {
		f.ensure(request)
		flow = f.flowTo(request, "a")
		f.setBackends(request, backends...)
		f.expectFlowOn(flow, "once its backend is "+how, "b")
	}
}

func udpDrain(f *fixture) {
	a, b := f.udpBackend("a"), f.udpBackend("b")
	request := f.udpRequest(a)
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	f.ensure(request)
	flow := f.flowTo(request, "a")
	f.expectConnected(request, "a")

	// The quick answer shows that the slow datagram behind it has all but left.
	_, _ = flow.Write([]byte("ping"))
	_, _ = flow.Write([]byte(slowly))
	flow.receive(waitTimeout)
	f.setBackends(request, inState(provider.BackendDraining, a), b)
	if got := flow.receive(waitTimeout); got.datagram != slowly {
		f.Errorf("the answer to a datagram from before the drain is %+v", got)
	}
	// A flow has no end, so a drain must not wait for one.
	f.expectFlowOn(flow, "during a drain", "b")
	f.expectConnected(request, "b")
}

func udpAffinity(f *fixture) {
	request := f.udpRequest(f.udpBackend("a"), f.udpBackend("b"), f.udpBackend("c"))
	request.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
	f.ensure(request)
	used := map[string]bool{}
	for n := range 30 {
		backend := f.expectAnswer(f.newFlow(source(n), f.address(request)), "ping").backend
		used[backend] = true
		for range 3 {
			f.expectFlowOn(f.newFlow(source(n), f.address(request)), "from another port of the same client", backend)
		}
	}
	if len(used) < 2 {
		f.Errorf("30 clients all went to %v", used)
	}
}

func udpSourceRanges(f *fixture) {
	request := f.udpRequest(f.udpBackend("a"))
	f.ensure(request)
	address := f.address(request)
	inside, outside := f.newFlow(source(0), address), f.newFlow(source(1), address)
	f.expectAnswer(inside, "ping")
	f.expectAnswer(outside, "ping")

	f.changeSpec(&request, func(spec *provider.Spec) { spec.SourceRanges = []netip.Prefix{netip.PrefixFrom(source(0), 32)} })
	for name, flow := range map[string]udpClient{"an open": outside, "a new": f.newFlow(source(2), address)} {
		if got := flow.ask("ping", 3*knockTimeout); got.backend != "" {
			f.Errorf("%s flow from outside the source ranges reached %s", name, got.backend)
		}
	}
	f.expectAnswer(inside, "ping")
}

func udpHealthCheck(f *fixture) {
	a, b, silent := f.checkedBackend("a", passes), f.checkedBackend("b", passes), f.checkedBackend("c", hangs)
	request := f.udpRequest(f.withUDP(a.Backend), f.withUDP(b.Backend), f.withUDP(silent.Backend))
	request.Spec.HealthCheck = httpCheck(1)
	f.ensure(request)
	f.expectUDPTargets(request, "a", "b")
	flow := f.flowTo(request, "a")

	a.set(fails)
	f.expectUDPTargets(request, "b")
	f.expectFlowOn(flow, "once its backend fails", "b")
}

func udpIdleTimeout(f *fixture) {
	request := f.udpRequest(f.udpBackend("a"))
	request.Spec.IdleTimeoutSeconds = new(int32(1))
	f.ensure(request)
	flow := f.flowTo(request, "a")
	f.expectConnected(request)
	f.expectAnswer(flow, "ping")
}

func udpBesideTCP(f *fixture) {
	request := f.request(f.udpBackend("a"), f.udpBackend("b"), f.backend("tcp-only"))
	tcp := request.Spec.Listeners[0]
	udp := udpListener(tcp.Port)
	request.Spec.Listeners = []provider.Listener{udp, tcp}
	if skipped := f.ensure(request).Skipped; len(skipped) != 1 || skipped[0].Name != "tcp-only" || skipped[0].Reason != v1alpha1.ReasonNoTargetPort {
		f.Errorf("the skipped backends are %+v, want the one that has no UDP port", skipped)
	}
	f.expectListed(request, 1)
	f.expectTargets(request, "a", "b")
	f.expectUDPTargets(request, "a", "b")
	if f.config.Restart != nil {
		f.provider = f.config.Restart(f.T, f.provider)
		f.expectUDPTargets(request, "a", "b")
	}

	request.Backends = request.Backends[:1]
	address, flow := f.address(request), f.flowTo(request, "a")
	f.changeSpec(&request, func(spec *provider.Spec) { spec.Listeners = []provider.Listener{udp} })
	f.expectTargets(request)
	f.expectFlowOn(flow, "without the TCP port", "a")

	f.changeSpec(&request, func(spec *provider.Spec) { spec.Listeners = []provider.Listener{tcp} })
	f.expectTargets(request, "a")
	// This fails unless the UDP port is free again.
	f.listenUDP(address)
}

func udpConflict(f *fixture) {
	a, b := f.udpBackend("a"), f.udpBackend("b")
	udp, tcp := f.udpRequest(a), f.request(b)
	port := udp.Spec.Listeners[0].Port
	tcp.Spec.Listeners[0].Port = port
	f.ensure(udp)
	f.ensure(tcp)

	// Each asks for the other's port too, and for the other's backend.
	for _, request := range []provider.Request{udp, tcp} {
		request.Previous, request.Backends = new(request.Spec), []provider.Backend{a, b}
		request.Spec.Listeners = slices.Concat(udp.Spec.Listeners, tcp.Spec.Listeners)
		_, err := f.tryEnsure(request)
		if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Reason != v1alpha1.ReasonConflict || !strings.Contains(refused.Message, fmt.Sprint(port)) {
			f.Fatalf("Ensure = %v, want a Conflict that names port %d", err, port)
		}
		f.expectUDPTargets(udp, "a")
		f.expectTargets(tcp, "b")
	}
}

func udpStandby(f *fixture) {
	active, standby := f.udpBackend("a"), asStandby(f.udpBackend("b"))
	request := withStandbys(f.udpRequest(active, standby))
	f.ensure(request)
	f.expectUDPTargets(request, "a")
	flow := f.flowTo(request, "a")
	f.setBackends(request, inState(provider.BackendNotReady, active), standby)
	f.expectFlowOn(flow, "with only the standby left", "b")
	f.ensure(request)
	f.expectFlowOn(flow, "once the other backend is back", "a")
}
