//go:build e2e

package skew

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// The remote provider runs in the test's process. The server only issues the certificates.
func TestSkewAReleasedHostGivesNoReportAndRefusesAnExchange(t *testing.T) {
	t.Parallel()
	server, host := framework.StartServer(t, framework.ServerOptions{}), framework.NewBalancer(t, nil)
	host.Program = released.program(t, "peer-balancer")
	host.Run(t, server, "--provider=proxy")
	p, err := remote.New(remote.Config{URLs: []string{host.URL()}, CAFile: server.PKI("balancer-ca.crt"), CertFile: datadir.ReplicaCredential(server.DataDir)})
	framework.Must(t, err)

	backend := framework.StartBackend(t, "a", framework.Loopback)
	request := provider.Request{Balancer: provider.Balancer{
		Ref:  provider.Ref{ID: "id", Namespace: "default", Name: "web"},
		Spec: provider.Spec{Listeners: []provider.Listener{{Port: uint16(framework.FreePort()), Protocol: v1alpha1.ProtocolTCP}}},
		Backends: []provider.Backend{{
			Name: "a", State: provider.BackendReady, Weight: 1, Addresses: []netip.Addr{netip.MustParseAddr(backend.Address)},
			Ports: []v1alpha1.PeerPort{{Port: int32(backend.Port), Protocol: v1alpha1.ProtocolTCP}},
		}},
	}}
	_, err = p.Ensure(t.Context(), request)
	framework.Must(t, err)

	for field, action := range map[string]v1alpha1.TCPSocketAction{"send": {Send: "PING"}, "sendHex": {SendHex: "00"}, "expect": {Expect: "PONG"}} {
		exchange := request
		exchange.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &action}
		_, err := p.Ensure(t.Context(), exchange)
		want := fmt.Sprintf(`host %s: "spec.healthCheck.tcpSocket.%s" is unknown to this peer-balancer; upgrade it`, host.URL(), field)
		if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Message != want {
			t.Errorf("Ensure = %v, want the refusal %s", err, want)
		}
	}

	// It would neither fail open nor follow healthCheckNodePort.
	for want, origin := range map[string]v1alpha1.ServiceOrigin{
		`"spec.service.defaultHealthCheck" is unknown`: {Name: "web", UID: "1", DefaultHealthCheck: true},
		"spec.service.externalTrafficPolicy":           {Name: "web", UID: "1", ExternalTrafficPolicy: v1alpha1.ExternalTrafficPolicyLocal, HealthCheckNodePort: 31000},
	} {
		ofService := request
		ofService.Spec.Service = &origin
		_, err := p.Ensure(t.Context(), ofService)
		if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || !strings.Contains(refused.Message, want) {
			t.Errorf("Ensure = %v, want a refusal with %s", err, want)
		}
	}

	// Like the binding controller, ask for a report only when told to.
	var due atomic.Bool
	var watching sync.WaitGroup
	t.Cleanup(watching.Wait)
	watching.Go(func() { p.WatchBackends(t.Context(), func(provider.Ref) { due.Store(true) }) })
	await := func(want string) {
		t.Helper()
		var got string
		framework.Eventually(t, want, func() error {
			if due.Swap(false) {
				got = fmt.Sprint(p.ReportBackends(t.Context(), request.Ref))
			}
			if !strings.Contains(got, want) {
				return fmt.Errorf("the last report is %s", got)
			}
			return nil
		})
	}
	await("it does not report on backends; upgrade it")
	current.restartBalancer(t, host)
	await("a Unchecked")
	released.restartBalancer(t, host)
	await("it does not report on backends; upgrade it")
}
