//go:build e2e

package haproxy

import (
	"net/netip"
	"testing"

	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// local is the haproxy provider in the test's own process.
type local struct {
	*haproxy.Provider
	framework.HAProxy
}

func startLocal(t testing.TB) *local {
	t.Helper()
	l := &local{HAProxy: framework.HAProxyIn(t, framework.TempDir(t))}
	l.open(t)
	return l
}

func (l *local) config(t testing.TB) haproxy.Config {
	return haproxy.Config{
		StateDir: string(l.HAProxy), Binary: framework.Tool(t, "haproxy", ""),
		AllowedAddresses: []netip.Prefix{netip.MustParsePrefix("::1/128"), netip.MustParsePrefix("127.0.0.0/8")},
	}
}

func (l *local) open(t testing.TB) {
	t.Helper()
	p, err := haproxy.New(l.config(t))
	framework.Must(t, err)
	t.Cleanup(func() { _ = p.Close() })
	l.Provider = p
}

func (l *local) ensure(t testing.TB, request provider.Request, backends ...provider.Backend) {
	t.Helper()
	request.Backends = backends
	_, err := l.Ensure(t.Context(), request)
	framework.Must(t, err)
}

// reload causes a reload by adding a balancer.
func (l *local) reload(t testing.TB) {
	t.Helper()
	before := l.Reloads(t)
	request, _ := newRequest()
	l.ensure(t, request)
	if l.Reloads(t) == before {
		t.Fatal("a new balancer took no reload")
	}
}

// newRequest returns a balancer on a free port, and its address.
func newRequest() (provider.Request, string) {
	port := framework.FreePort()
	return provider.Request{Balancer: provider.Balancer{
		Ref:  provider.Ref{ID: string(uuid.NewUUID()), Namespace: "default", Name: "web"},
		Spec: provider.Spec{Listeners: []provider.Listener{{Port: uint16(port), Protocol: v1alpha1.ProtocolTCP}}},
	}}, loopback(port)
}

func backendAt(name, address string, port int) provider.Backend {
	return provider.Backend{
		Name: name, State: provider.BackendReady, Weight: 1,
		Addresses: []netip.Addr{netip.MustParseAddr(address)},
		Ports:     []v1alpha1.PeerPort{{Port: int32(port), Protocol: v1alpha1.ProtocolTCP}},
	}
}

func startBackend(t testing.TB, name string) provider.Backend {
	t.Helper()
	b := framework.StartBackend(t, name, framework.Loopback)
	return backendAt(name, b.Address, b.Port)
}

func TestHAProxyConformance(t *testing.T) {
	t.Parallel()
	conformance.Run(t, conformance.Config{
		New: func(t *testing.T) provider.Provider {
			t.Parallel()
			return startLocal(t)
		},
		Restart: func(t *testing.T, old provider.Provider) provider.Provider {
			l := old.(*local)
			framework.Must(t, l.Close())
			l.open(t)
			return l
		},
		Traffic: true, StrictChecks: true, SendExpect: true, Reports: true, Services: true, Standbys: true, ConnectionLimits: true, UDP: true,
	})
}
