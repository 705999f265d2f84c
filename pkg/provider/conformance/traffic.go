package conformance

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// expectRefused waits until a client reaches no backend.
func (f *fixture) expectRefused(from netip.Addr, to netip.AddrPort) {
	f.Helper()
	f.eventually(func() error {
		c, err := dial(from, to)
		if err == nil {
			c.close()
			return fmt.Errorf("a connection to %s reached %s", to, c.backend)
		}
		return nil
	})
}

func (f *fixture) expectAdmitted(from netip.Addr, to netip.AddrPort) {
	f.Helper()
	f.eventually(func() error {
		c, err := dial(from, to)
		if err == nil {
			c.close()
		}
		return err
	})
}

func weights(f *fixture) {
	a, b := f.backend("a"), f.backend("b")
	request := f.request()
	for _, weightOfA := range []int32{3, 1} {
		a.Weight, b.Weight = weightOfA, 4-weightOfA
		f.setBackends(request, a, b)
		address := f.address(request)
		f.eventually(func() error {
			var toA int32
			for range 100 {
				c, err := dial(netip.Addr{}, address)
				if err != nil {
					return err
				}
				c.close()
				if c.backend == "a" {
					toA++
				}
			}
			if want := 25 * weightOfA; toA < want-5 || toA > want+5 {
				return fmt.Errorf("a got %d of 100 connections, want about %d", toA, want)
			}
			return nil
		})
	}
}

func leastConnections(f *fixture) {
	a, b := f.backend("a"), f.backend("b")
	request := f.request(a)
	request.Spec.Algorithm = v1alpha1.AlgorithmLeastConnections
	f.ensure(request)
	f.expectTargets(request, "a")
	address := f.address(request)
	for range 20 {
		f.connect(netip.Addr{}, address)
	}
	f.setBackends(request, a, b)
	f.expectTargets(request, "b")
}

func affinity(f *fixture) {
	backends := []provider.Backend{f.backend("a"), f.backend("b"), f.backend("c")}
	request := f.request(backends...)
	request.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
	f.ensure(request)
	address := f.address(request)
	f.expectAdmitted(source(0), address)
	reach := func(n int) string {
		c := f.connect(source(n), address)
		c.close()
		return c.backend
	}

	homes := make([]string, 32)
	for n := range homes {
		homes[n] = reach(n)
		for range 3 {
			if got := reach(n); got != homes[n] {
				f.Fatalf("%s went to %s, then to %s", source(n), homes[n], got)
			}
		}
	}
	if !slices.ContainsFunc(homes, func(home string) bool { return home != homes[0] }) {
		f.Fatalf("all %d clients went to %s", len(homes), homes[0])
	}

	gone := homes[0]
	f.setBackends(request, slices.DeleteFunc(slices.Clone(backends), func(b provider.Backend) bool { return b.Name == gone })...)
	f.eventually(func() error {
		if reach(0) == gone {
			return fmt.Errorf("%s still goes to %s, which was removed", source(0), gone)
		}
		return nil
	})
	for n, home := range homes {
		if got := reach(n); home != gone && got != home {
			f.Errorf("%s moved from %s to %s when %s was removed", source(n), home, got, gone)
		}
	}
}

func sourceRanges(f *fixture) {
	request := f.request(f.backend("a"))
	for _, n := range []int{0, 1} {
		request.Spec.SourceRanges = []netip.Prefix{netip.PrefixFrom(source(n), 32), netip.MustParsePrefix("2001:db8::/32")}
		f.ensure(request)
		f.expectAdmitted(source(n), f.address(request))
		f.expectRefused(source(1-n), f.address(request))
	}
	request.Spec.SourceRanges = nil
	f.ensure(request)
	f.expectAdmitted(source(2), f.address(request))
}

func proxyProtocol(f *fixture) {
	request := f.request(f.serve("a", &proxyproto.Listener{Listener: f.listen("127.0.0.1:0")}))
	request.Spec.ProxyProtocol = new(true)
	f.ensure(request)
	f.expectTargets(request, "a")
	c := f.connect(source(0), f.address(request))
	if want := c.conn.LocalAddr().String(); c.seenAs != want {
		f.Errorf("the backend saw the client as %s, want %s", c.seenAs, want)
	}
	f.expectOpen(c)
}

func halfClose(f *fixture) {
	request := f.request(f.backend("a"))
	f.ensure(request)
	for _, size := range []int{1, 4 << 20} {
		c := f.connectEach(request)["a"]
		sent := make([]byte, size)
		_, _ = rand.Read(sent)
		_ = c.conn.SetDeadline(time.Now().Add(patience))
		go func() {
			// A failed write shows in the read.
			_, _ = c.conn.Write(sent)
			_ = c.conn.CloseWrite()
		}()
		got, err := io.ReadAll(c.reader)
		if want := slices.Concat(sent, []byte(farewell)); err != nil || !bytes.Equal(got, want) {
			f.Errorf("read %d bytes and error %v, want the %d that the backend sent", len(got), err, len(want))
		}
	}
}

func ipv6(f *fixture) {
	request := f.request(f.backend("four"), f.serve("six", f.listen("[::1]:0")))
	request.Spec.Addresses = []netip.Addr{netip.IPv6Loopback()}
	request.Spec.SourceRanges = []netip.Prefix{netip.MustParsePrefix("::1/128")}
	f.ensure(request)
	if got := f.address(request).Addr(); got != netip.IPv6Loopback() {
		f.Fatalf("the ingress is %s, want ::1", got)
	}
	f.expectTargets(request, "four", "six")
}

func severalListeners(f *fixture) {
	backend, other := f.backend("a"), f.backend("a-other")
	other.Ports[0].Name = "other"
	backend.Ports = append(backend.Ports, other.Ports[0])
	request := f.request(backend)
	f.ensure(request)
	held := f.connectEach(request)["a"]
	firstAddress := f.address(request)

	second := request
	second.Spec.Listeners = []provider.Listener{{Name: "other", Port: f.freePort(), Protocol: v1alpha1.ProtocolTCP}}
	both := request
	both.Spec.Listeners, both.Previous = slices.Concat(request.Spec.Listeners, second.Spec.Listeners), &request.Spec
	f.ensure(both)
	f.expectTargets(request, "a")
	f.expectTargets(second, "a-other")
	f.expectOpen(held)

	second.Previous = &both.Spec
	f.ensure(second)
	f.expectRefused(netip.Addr{}, firstAddress)
	f.expectTargets(second, "a-other")
}

func listenerConflict(f *fixture) {
	incumbent, rival := f.request(f.backend("a")), f.request(f.backend("b"))
	f.ensure(incumbent)
	expectConflict := func(request provider.Request) {
		f.Helper()
		_, err := f.tryEnsure(request)
		if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Reason != v1alpha1.ReasonConflict {
			f.Fatalf("Ensure on a taken port = %v, want a refusal for reason %s", err, v1alpha1.ReasonConflict)
		}
		f.expectTargets(incumbent, "a")
	}
	usurper := rival
	usurper.Spec.Listeners = incumbent.Spec.Listeners
	expectConflict(usurper)
	f.expectAbsent(rival)

	// A refused change leaves the balancer as it was, backends included.
	f.ensure(rival)
	usurper.Backends, usurper.Previous = []provider.Backend{f.backend("c")}, &rival.Spec
	expectConflict(usurper)
	f.expectTargets(rival, "b")

	f.remove(incumbent)
	f.eventually(func() error {
		_, err := f.tryEnsure(usurper)
		return err
	})
	f.expectTargets(usurper, "c")
}

func deadBackend(f *fixture) {
	dead := backendAt("b", netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), f.freePort()))
	request := f.request(f.backend("a"), dead)
	f.ensure(request)
	address := f.address(request)
	f.expectAdmitted(netip.Addr{}, address)
	for range 6 {
		f.connect(netip.Addr{}, address)
	}
}
