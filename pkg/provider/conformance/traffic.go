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
		if backend, err := tryBackend(from, to); err == nil {
			return fmt.Errorf("a connection to %s reached %s", to, backend)
		}
		return nil
	})
}

func (f *fixture) expectAdmitted(from netip.Addr, to netip.AddrPort) {
	f.Helper()
	f.eventually(func() error {
		_, err := tryBackend(from, to)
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
				backend, err := tryBackend(netip.Addr{}, address)
				if err != nil {
					return err
				}
				if backend == "a" {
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
	backendFor := func(n int) string {
		c := f.connect(source(n), address)
		c.close()
		return c.backend
	}

	assigned := make([]string, 32)
	for n := range assigned {
		assigned[n] = backendFor(n)
		for range 3 {
			if got := backendFor(n); got != assigned[n] {
				f.Fatalf("%s went to %s, then to %s", source(n), assigned[n], got)
			}
		}
	}
	if !slices.ContainsFunc(assigned, func(backend string) bool { return backend != assigned[0] }) {
		f.Fatalf("all %d clients went to %s", len(assigned), assigned[0])
	}

	gone := assigned[0]
	f.setBackends(request, slices.DeleteFunc(slices.Clone(backends), func(b provider.Backend) bool { return b.Name == gone })...)
	f.eventually(func() error {
		if backendFor(0) == gone {
			return fmt.Errorf("%s still goes to %s, which was removed", source(0), gone)
		}
		return nil
	})
	for n, backend := range assigned {
		if got := backendFor(n); backend != gone && got != backend {
			f.Errorf("%s moved from %s to %s when %s was removed", source(n), backend, got, gone)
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
		_ = c.conn.SetDeadline(time.Now().Add(waitTimeout))
		go func() {
			// A failed write shows in the read.
			_, _ = c.conn.Write(sent)
			_ = c.conn.CloseWrite()
		}()
		got, err := io.ReadAll(c.reader)
		if want := slices.Concat(sent, []byte(closingMessage)); err != nil || !bytes.Equal(got, want) {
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
	existing := f.connectEach(request)["a"]
	firstAddress := f.address(request)

	second := request
	second.Spec.Listeners = []provider.Listener{{Name: "other", Port: f.freePort(), Protocol: v1alpha1.ProtocolTCP}}
	both := request
	both.Spec.Listeners, both.Previous = slices.Concat(request.Spec.Listeners, second.Spec.Listeners), &request.Spec
	f.ensure(both)
	f.expectTargets(request, "a")
	f.expectTargets(second, "a-other")
	f.expectOpen(existing)

	second.Previous = &both.Spec
	f.ensure(second)
	f.expectRefused(netip.Addr{}, firstAddress)
	f.expectTargets(second, "a-other")
}

func listenerConflict(f *fixture) {
	owner, other := f.request(f.backend("a")), f.request(f.backend("b"))
	f.ensure(owner)
	expectConflict := func(request provider.Request) {
		f.Helper()
		_, err := f.tryEnsure(request)
		if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Reason != v1alpha1.ReasonConflict {
			f.Fatalf("Ensure on a taken port = %v, want a refusal for reason %s", err, v1alpha1.ReasonConflict)
		}
		f.expectTargets(owner, "a")
	}
	conflicting := other
	conflicting.Spec.Listeners = owner.Spec.Listeners
	expectConflict(conflicting)
	f.expectAbsent(other)

	// A refused change leaves the balancer as it was, backends included.
	f.ensure(other)
	conflicting.Backends, conflicting.Previous = []provider.Backend{f.backend("c")}, &other.Spec
	expectConflict(conflicting)
	f.expectTargets(other, "b")

	f.remove(owner)
	f.eventually(func() error {
		_, err := f.tryEnsure(conflicting)
		return err
	})
	f.expectTargets(conflicting, "c")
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
