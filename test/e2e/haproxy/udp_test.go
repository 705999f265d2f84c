//go:build e2e

package haproxy

import (
	"net/netip"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// A client's socket is connected, and so takes no answer from any other address than the one that it asked.
func TestUDPOnAWildcardAnswersFromTheAddressThatWasAsked(t *testing.T) {
	t.Parallel()
	port := framework.FreePort()
	framework.StartDNSBackend(t, "a", nil, framework.Loopback, port)
	backend := backendAt("a", framework.Loopback, port)
	backend.Ports[0].Protocol = v1alpha1.ProtocolUDP
	for wildcard, addresses := range map[string][]string{"0.0.0.0": {"127.0.0.2", "127.0.0.3"}, "::": {"127.0.0.2", "::1"}} {
		l := &local{HAProxy: framework.HAProxyIn(t, framework.TempDir(t))}
		config := l.config(t)
		config.AllowedAddresses = append(config.AllowedAddresses, netip.MustParsePrefix("0.0.0.0/32"), netip.MustParsePrefix("::/128"))
		var err error
		l.Provider, err = haproxy.New(config)
		framework.Must(t, err)
		t.Cleanup(func() { _ = l.Close() })

		request, _ := newRequest()
		request.Spec.Listeners[0].Protocol = v1alpha1.ProtocolUDP
		// It starts on one address, so the wildcard has to displace its own socket.
		l.ensure(t, request, backend)
		request.Spec.Addresses = []netip.Addr{netip.MustParseAddr(wildcard)}
		l.ensure(t, request, backend)
		for _, address := range addresses {
			var here *framework.Host
			if name, err := here.WhoAnswersAt("udp", framework.HostPort(address, int(request.Spec.Listeners[0].Port))); name != "a" {
				t.Errorf("on %s, a query to %s got %q, %v", wildcard, address, name, err)
			}
		}
	}
}
