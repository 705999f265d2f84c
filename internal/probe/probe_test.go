package probe

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// secret is what the targets say, and no message may repeat.
const secret = "s3cret"

func listen(t testing.TB) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func targetOf(listener net.Listener) Target {
	address := netip.MustParseAddrPort(listener.Addr().String())
	return Target{Address: address.Addr(), DefaultPort: address.Port()}
}

// serve handles each connection, and then closes it.
func serve(t testing.TB, handle func(net.Conn)) Target {
	t.Helper()
	listener := listen(t)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return targetOf(listener)
}

// patient returns a prober that a busy machine cannot time out.
func patient(t testing.TB, spec v1alpha1.Probe, target Target) *Prober {
	t.Helper()
	spec.TimeoutSeconds = 30
	p, err := New(&spec, target)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func expect(t *testing.T, p *Prober, result v1alpha1.ProbeResult, message string) {
	t.Helper()
	got := p.Check(t.Context())
	if got.Result != result || !strings.Contains(got.Message, message) || strings.Contains(got.Message, secret) {
		t.Errorf("got %+v, want %s with %q and nothing that the target sent", got, result, message)
	}
}

func TestPortIsResolved(t *testing.T) {
	ports := []v1alpha1.PeerPort{{Name: "dns", Port: 53, Protocol: v1alpha1.ProtocolUDP}, {Name: "pg", Port: 5432}, {Name: "admin", Port: 8008}}
	for name, test := range map[string]struct {
		port    *intstr.IntOrString
		target  Target
		want    uint16
		refusal string
	}{
		"first TCP port":   {target: Target{Ports: ports}, want: 5432},
		"default port":     {target: Target{Ports: ports, DefaultPort: 80}, want: 80},
		"name":             {port: new(intstr.FromString("admin")), target: Target{Ports: ports, DefaultPort: 80}, want: 8008},
		"number":           {port: new(intstr.FromInt32(81)), want: 81},
		"quoted number":    {port: new(intstr.FromString("81")), want: 81},
		"UDP port by name": {port: new(intstr.FromString("dns")), target: Target{Ports: ports}, refusal: `no TCP port named "dns"`},
		"no port":          {target: Target{Ports: ports[:1]}, refusal: "no TCP port to probe"},
		"out of range":     {port: new(intstr.FromInt32(65536)), refusal: "not from 1 to 65535"},
	} {
		t.Run(name, func(t *testing.T) {
			test.target.Address = netip.IPv6Loopback()
			p, err := New(&v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{Port: test.port}}, test.target)
			if test.refusal != "" {
				if err == nil || !strings.Contains(err.Error(), test.refusal) {
					t.Errorf("got error %v, want %q", err, test.refusal)
				}
			} else if err != nil || p.address.Port() != test.want {
				t.Errorf("got %+v, %v; want port %d", p, err, test.want)
			}
		})
	}
}

func TestDefaultsAreTheKubelets(t *testing.T) {
	p, err := New(nil, Target{Address: netip.IPv6Loopback(), DefaultPort: 1})
	if err != nil || p.period != 10*time.Second || p.timeout != time.Second || p.failureThreshold != 3 || p.successThreshold != 1 {
		t.Errorf("got %+v, %v", p, err)
	}
}

func TestTCPPassesUntilConnectionsAreRefused(t *testing.T) {
	listener := listen(t)
	p := patient(t, v1alpha1.Probe{}, targetOf(listener))
	expect(t, p, v1alpha1.ProbeSuccess, "")
	_ = listener.Close()
	expect(t, p, v1alpha1.ProbeFailure, "connection refused")
}

func TestPreambleComesBeforeTheExchange(t *testing.T) {
	target := serve(t, func(conn net.Conn) { _, _ = io.CopyN(conn, conn, 2) })
	target.Preamble = []byte("a")
	target.Exchange = func(_ context.Context, conn *net.TCPConn) error {
		_, _ = io.WriteString(conn, "b")
		echo, _ := io.ReadAll(conn)
		return errors.New("echoed " + string(echo))
	}
	expect(t, patient(t, v1alpha1.Probe{}, target), v1alpha1.ProbeFailure, "echoed ab")
}

func TestSilentTargetIsUnreachable(t *testing.T) {
	// Nobody accepts, as when the process is frozen.
	target := targetOf(listen(t))
	for name, spec := range map[string]v1alpha1.Probe{
		"HTTP":  {HTTPGet: &v1alpha1.HTTPGetAction{}},
		"HTTPS": {HTTPGet: &v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS}},
		"gRPC":  {GRPC: &v1alpha1.GRPCAction{}},
	} {
		t.Run(name, func(t *testing.T) {
			p := patient(t, spec, target)
			p.timeout = 50 * time.Millisecond
			expect(t, p, v1alpha1.ProbeUnreachable, "no answer within 50ms")
		})
	}
}

func TestGRPCFollowsTheHealthService(t *testing.T) {
	start := func(service *health.Server) Target {
		server, listener := grpc.NewServer(), listen(t)
		if service != nil {
			healthpb.RegisterHealthServer(server, service)
		}
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)
		return targetOf(listener)
	}
	asking := func(service string, target Target) *Prober {
		return patient(t, v1alpha1.Probe{GRPC: &v1alpha1.GRPCAction{Service: service}}, target)
	}
	service := health.NewServer()
	service.SetServingStatus("down", healthpb.HealthCheckResponse_NOT_SERVING)
	target := start(service)

	expect(t, asking("", target), v1alpha1.ProbeSuccess, "")
	expect(t, asking("down", target), v1alpha1.ProbeFailure, "NOT_SERVING")
	expect(t, asking("other", target), v1alpha1.ProbeFailure, `does not know "other"`)
	expect(t, asking("", start(nil)), v1alpha1.ProbeFailure, "no gRPC health service")
	expect(t, asking("", answering(t, secret+secret)), v1alpha1.ProbeFailure, "gRPC code Unavailable")
}
