package proxy

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const patience = 20 * time.Second

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), 5*time.Millisecond, patience, true, func(context.Context) (bool, error) { return done(), nil }) != nil {
		t.Fatalf("gave up waiting for %s", what)
	}
}

func backendAt(name string, address netip.AddrPort) provider.Backend {
	return provider.Backend{
		Name: name, State: provider.BackendReady, Weight: 1, Addresses: []netip.Addr{address.Addr()},
		Ports: []v1alpha1.PeerPort{{Port: int32(address.Port()), Protocol: v1alpha1.ProtocolTCP}},
	}
}

// serve runs a backend that hands each connection to handle, and then closes it.
func serve(t *testing.T, name string, handle func(net.Conn)) provider.Backend {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return backendAt(name, listener.Addr().(*net.TCPAddr).AddrPort())
}

// greeter sends its one-letter name, and waits for the client to finish.
func greeter(t *testing.T, name string) provider.Backend {
	return serve(t, name, func(conn net.Conn) {
		_, _ = io.WriteString(conn, name)
		_, _ = io.Copy(io.Discard, conn)
	})
}

var (
	fixtures atomic.Uint32
	block    = byte(2 + rand.N(250))
)

// fixture is one balancer, on a loopback address of its own so that its port is free.
type fixture struct {
	*testing.T
	*Provider
	request provider.Request
	address netip.AddrPort
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	address := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, block, 1, byte(fixtures.Add(1))}), 7480)
	return &fixture{T: t, Provider: newProvider(t), address: address, request: provider.Request{Balancer: provider.Balancer{
		Ref:  provider.Ref{ID: "id"},
		Spec: provider.Spec{Addresses: []netip.Addr{address.Addr()}, Listeners: []provider.Listener{{Port: address.Port(), Protocol: v1alpha1.ProtocolTCP}}},
	}}}
}

func (f *fixture) ensure(backends ...provider.Backend) {
	f.Helper()
	f.request.Backends = backends
	_, err := f.Ensure(f.Context(), f.request)
	must(f, err)
}

// connect returns a connection and the first byte on it, or "" if none came.
func (f *fixture) connect() (net.Conn, string) {
	f.Helper()
	conn, err := net.Dial("tcp", f.address.String())
	must(f, err)
	f.Cleanup(func() { _ = conn.Close() })
	must(f, conn.SetDeadline(time.Now().Add(patience)))
	first := make([]byte, 1)
	n, _ := conn.Read(first)
	return conn, string(first[:n])
}

func (f *fixture) awaitNoConnections() {
	f.Helper()
	eventually(f.T, "the connections to end", func() bool {
		names, err := f.Connected(f.Context(), f.request.Ref)
		return len(names) == 0 && err == nil
	})
}

func TestAFailedDialIsRetriedOnOtherBackends(t *testing.T) {
	f := newFixture(t)
	backends := []provider.Backend{greeter(t, "z")}
	for i, name := range strings.Split("abcdefg", "") {
		backends = append(backends, backendAt(name, netip.AddrPortFrom(f.address.Addr(), uint16(7481+i))))
	}
	f.request.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
	f.ensure(backends[1:]...)
	if _, got := f.connect(); got != "" {
		t.Errorf("with every backend dead, read %q", got)
	}
	f.awaitNoConnections()
	f.ensure(backends...)
	for range 10 {
		if _, got := f.connect(); got != "z" {
			t.Fatalf("read %q", got)
		}
	}
}

func TestACutIsNeverMistakenForTheEndOfTheStream(t *testing.T) {
	for name, cut := range map[string]func(*fixture){
		"drain timeout": func(f *fixture) {
			f.request.Spec.DrainTimeoutSeconds = new(int32(0))
			f.ensure()
		},
		"delete": func(f *fixture) { must(f, f.Delete(f.Context(), f.request.Balancer)) },
		"close":  func(f *fixture) { must(f, f.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.ensure(greeter(t, "a"))
			conn, _ := f.connect()
			cut(f)
			if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("the client read %v, want a reset", err)
			}
		})
	}
}

func TestEnsureAndDeleteWorkAfterTheirContextHasEnded(t *testing.T) {
	f := newFixture(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := f.Ensure(ended, f.request)
	must(t, err)
	must(t, f.Delete(ended, f.request.Balancer))
	if _, err := f.Get(t.Context(), f.request.Balancer); !errors.Is(err, provider.ErrNotFound) {
		t.Errorf("Get = %v", err)
	}
}

func TestAClientThatVanishesFreesItsBackend(t *testing.T) {
	f := newFixture(t)
	f.ensure(serve(t, "a", func(conn net.Conn) {
		_, _ = io.WriteString(conn, "a")
		<-t.Context().Done()
	}))
	conn, _ := f.connect()
	must(t, errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close()))
	f.awaitNoConnections()
}

func TestABackendMayFinishFirstAndStillListen(t *testing.T) {
	f := newFixture(t)
	heard := make(chan string, 1)
	f.ensure(serve(t, "a", func(conn net.Conn) {
		_ = conn.(*net.TCPConn).CloseWrite()
		text, _ := io.ReadAll(conn)
		heard <- string(text)
	}))
	conn, _ := f.connect()
	_, err := io.WriteString(conn, "late")
	must(t, errors.Join(err, conn.Close()))
	if got := <-heard; got != "late" {
		t.Errorf("the backend heard %q", got)
	}
}

func TestAnOccupiedPortOpensNoneOfTheOthers(t *testing.T) {
	f := newFixture(t)
	squatter, err := net.Listen("tcp", netip.AddrPortFrom(f.address.Addr(), 7481).String())
	must(t, err)
	defer squatter.Close()
	both := f.request
	both.Spec.Listeners = append([]provider.Listener{f.request.Spec.Listeners[0]}, provider.Listener{Port: 7481, Protocol: v1alpha1.ProtocolTCP})
	if _, err := f.Ensure(t.Context(), both); err == nil || !strings.Contains(err.Error(), squatter.Addr().String()+" is already in use") {
		t.Fatalf("Ensure = %v", err)
	}
	// This would fail if the first port had been left open.
	f.ensure()
}

func TestACheckCarriesTheProxyHeader(t *testing.T) {
	f := newFixture(t)
	var checked atomic.Bool
	f.request.Spec.ProxyProtocol, f.request.Spec.HealthCheck = new(true), &v1alpha1.Probe{}
	f.ensure(serve(t, "a", func(conn net.Conn) {
		if header := proxyproto.NewConn(conn).ProxyHeader(); header != nil && header.Command.IsLocal() {
			checked.Store(true)
		}
	}))
	eventually(t, "a check with the header", checked.Load)
}
