package conformance

// This file has the backends and clients that the rules about health checks share.

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	healthPortName = "health"
	// privateText is in what backends answer to checks, and must be in no report.
	privateText = "s3cret"
	// knockTimeout is how long a client waits for an answer that should not come.
	knockTimeout = 100 * time.Millisecond
	// maxKnocks bounds the connections of one keepKnocking.
	maxKnocks = 5000
)

// answer is how a backend treats its health checks.
type answer int32

const (
	passes answer = iota
	fails
	// hangs keeps checks waiting for another answer, so that a balancer has only its earlier verdict to go by.
	hangs
)

// checkedBackend has an HTTP port for checks, so whatever reaches its traffic port is a client.
type checkedBackend struct {
	provider.Backend
	answer  atomic.Int32
	clients atomic.Int32
}

func (b *checkedBackend) set(a answer) { b.answer.Store(int32(a)) }

// countingListener counts the connections that it accepts.
type countingListener struct {
	net.Listener
	count *atomic.Int32
}

func (l countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.count.Add(1)
	}
	return conn, err
}

func (f *fixture) checkedBackend(name string, first answer) *checkedBackend {
	return f.checkedBackendAt(netip.MustParseAddrPort("127.0.0.1:0"), name, first)
}

// checkedBackendAt answers checks at health, and clients on another port of the same address.
func (f *fixture) checkedBackendAt(health netip.AddrPort, name string, first answer) *checkedBackend {
	b := &checkedBackend{}
	b.set(first)
	server := &httptest.Server{Listener: f.listen(health.String()), Config: &http.Server{}}
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for answer(b.answer.Load()) == hangs && r.Context().Err() == nil && f.Context().Err() == nil {
			time.Sleep(pollInterval)
		}
		if answer(b.answer.Load()) != passes {
			http.Error(w, privateText, http.StatusServiceUnavailable)
		}
	})
	server.Start()
	f.Cleanup(server.Close)
	traffic := f.listen(netip.AddrPortFrom(health.Addr(), 0).String())
	b.Backend = withHealthListener(f.serve(name, countingListener{traffic, &b.clients}), server.Listener)
	return b
}

func withHealthListener(backend provider.Backend, listener net.Listener) provider.Backend {
	backend.Ports = append(backend.Ports, v1alpha1.PeerPort{Name: healthPortName, Port: int32(addressOf(listener).Port()), Protocol: v1alpha1.ProtocolTCP})
	return backend
}

// httpCheck returns a check of a checkedBackend. One that hangs gives no verdict within a test.
func httpCheck(periodSeconds int32) *v1alpha1.Probe {
	return &v1alpha1.Probe{
		HTTPGet:       &v1alpha1.HTTPGetAction{Port: new(intstr.FromString(healthPortName)), Path: "/healthz"},
		PeriodSeconds: periodSeconds, TimeoutSeconds: 300, FailureThreshold: 1,
	}
}

// changeSpec ensures a balancer with an edited spec. edit must replace what the old spec points to, and not change it.
func (f *fixture) changeSpec(request *provider.Request, edit func(*provider.Spec)) {
	f.Helper()
	changed := *request
	changed.Previous = new(request.Spec)
	edit(&changed.Spec)
	f.ensure(changed)
	request.Spec = changed.Spec
}

// longerIdleTimeout is an edit that has nothing to do with backends, and that makes HAProxy reload.
func longerIdleTimeout(spec *provider.Spec) {
	seconds := int32(3600)
	if spec.IdleTimeoutSeconds != nil {
		seconds += *spec.IdleTimeoutSeconds
	}
	spec.IdleTimeoutSeconds = &seconds
}

// knock connects, and leaves at the first sign of an answer. A balancer with
// no backend to offer may turn the client away, or keep it waiting.
func knock(address netip.AddrPort) {
	conn, err := net.DialTimeout("tcp", address.String(), knockTimeout)
	if err != nil {
		return
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(knockTimeout))
	_, _ = io.CopyN(io.Discard, conn, 1)
}

// keepKnocking sends clients until stop is called, to find a backend that is let in for only a moment.
func keepKnocking(ctx context.Context, address netip.AddrPort) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for i := 0; i < maxKnocks && ctx.Err() == nil; i++ {
			knock(address)
			time.Sleep(2 * time.Millisecond)
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// expectNoClients sends clients to every listener, and checks that these backends have had none at all.
func (f *fixture) expectNoClients(request provider.Request, when string, backends ...*checkedBackend) {
	f.Helper()
	ip := f.address(request).Addr()
	for _, listener := range request.Spec.Listeners {
		for range 2 * len(request.Backends) {
			knock(netip.AddrPortFrom(ip, listener.Port))
		}
	}
	for _, b := range backends {
		if n := b.clients.Load(); n > 0 {
			f.Fatalf("%s, %s got %d connections", when, b.Name, n)
		}
	}
}

// expectOnly checks, without waiting for it, that clients are answered, and by this backend alone.
func (f *fixture) expectOnly(request provider.Request, when, want string) {
	f.Helper()
	address := f.address(request)
	for range 10 {
		if got, err := tryBackend(netip.Addr{}, address); got != want {
			f.Fatalf("%s, a client reached %q with error %q, want %s", when, got, fmt.Sprint(err), want)
		}
	}
}
