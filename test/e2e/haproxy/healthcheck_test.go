//go:build e2e

package haproxy

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// awaitChecks waits until HAProxy has checked each backend, with these results.
func awaitChecks(t testing.TB, h framework.HAProxy, want ...string) {
	t.Helper()
	const columnStatus, columnCheck = 17, 36
	framework.Within(t, 30*time.Second, "the checks' results", func() error {
		var got []string
		for line := range strings.Lines(h.Ask(t, "show stat -1 4 -1")) {
			if f := strings.Split(line, ","); len(f) > columnCheck && line[0] != '#' {
				name, _, _ := strings.Cut(f[1], ":")
				got = append(got, fmt.Sprint(name, " ", f[columnStatus], " ", strings.TrimPrefix(f[columnCheck], "* ")))
			}
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
}

// serveBackend returns a backend whose listener is handed to serve.
func serveBackend(t testing.TB, name, address string, serve func(net.Listener) error) provider.Backend {
	t.Helper()
	port := framework.FreePort()
	listener, err := net.Listen("tcp", framework.HostPort(address, port))
	framework.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() { _ = serve(listener) }()
	return backendAt(name, address, port)
}

func httpServer(handler http.HandlerFunc) *http.Server {
	return &http.Server{Handler: handler, ReadHeaderTimeout: framework.Timeout, ErrorLog: log.New(io.Discard, "", 0)}
}

// checked returns a balancer that runs with no backends yet, so that they are added at run time.
func checked(t testing.TB, probe v1alpha1.Probe) (*local, provider.Request, string) {
	t.Helper()
	l := startLocal(t)
	request, address := newRequest()
	probe.TimeoutSeconds, probe.FailureThreshold, probe.PeriodSeconds = 10, 1, max(probe.PeriodSeconds, 1)
	request.Spec.HealthCheck = &probe
	l.ensure(t, request)
	return l, request, address
}

func TestHAProxyCheckSendsUsersTextAsText(t *testing.T) {
	t.Parallel()
	const path, value = `/ready?a=%20&b="'${HOME}\`, `a  b # "c" 'd' $HOME \n %[src] ; <<`
	l, request, _ := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{
		Path: path, HTTPHeaders: []v1alpha1.HTTPHeader{{Name: "X-Text", Value: value}},
	}})
	server := httpServer(func(w http.ResponseWriter, r *http.Request) {
		own := fmt.Sprint(r.Context().Value(http.LocalAddrContextKey))
		if r.RequestURI != path || r.Header.Get("X-Text") != value || r.Host != own {
			t.Errorf("the check of %s asked %s for %q with %q", own, r.Host, r.RequestURI, r.Header)
		}
		w.WriteHeader(http.StatusFound)
	})
	l.ensure(t, request, serveBackend(t, "four", "127.0.0.1", server.Serve), serveBackend(t, "six", "::1", server.Serve))
	awaitChecks(t, l.HAProxy, "four UP L7OK", "six UP L7OK")
}

func TestHAProxyCheckVerifiesCertificates(t *testing.T) {
	t.Parallel()
	ca := framework.NewCA(t, "trusted")
	bundle, err := os.ReadFile(ca.File)
	framework.Must(t, err)
	l, request, _ := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS, CABundle: bundle, ServerName: "db.test"}})
	backend := func(name string, pair framework.KeyPair) provider.Backend {
		return serveBackend(t, name, framework.Loopback, func(listener net.Listener) error {
			return httpServer(func(http.ResponseWriter, *http.Request) {}).ServeTLS(listener, pair.CertFile, pair.KeyFile)
		})
	}
	before := l.Reloads(t)
	l.ensure(t, request,
		backend("good", ca.Issue(t, "db", nil, "db.test")),
		backend("misnamed", ca.Issue(t, "db", nil, "other.test")),
		backend("untrusted", framework.NewCA(t, "other").Issue(t, "db", nil, "db.test")))
	want := []string{"good UP L7OK", "misnamed DOWN L6RSP", "untrusted DOWN L6RSP"}
	awaitChecks(t, l.HAProxy, want...)
	if l.Reloads(t) != before {
		t.Error("adding checked backends took a reload")
	}
	l.reload(t)
	awaitChecks(t, l.HAProxy, want...)
}

func TestHAProxyCheckSpeaksGRPC(t *testing.T) {
	t.Parallel()
	l, request, _ := checked(t, v1alpha1.Probe{GRPC: &v1alpha1.GRPCAction{Service: "db"}})
	backend := func(name, service string, status grpc_health_v1.HealthCheckResponse_ServingStatus) provider.Backend {
		server, checks := grpc.NewServer(), health.NewServer()
		checks.SetServingStatus(service, status)
		grpc_health_v1.RegisterHealthServer(server, checks)
		t.Cleanup(server.Stop)
		return serveBackend(t, name, framework.Loopback, server.Serve)
	}
	// HAProxy waits for the answer SERVING, so any other answer shows as a timeout.
	request.Spec.HealthCheck = &v1alpha1.Probe{GRPC: request.Spec.HealthCheck.GRPC, PeriodSeconds: 1, TimeoutSeconds: 1, FailureThreshold: 1}
	l.ensure(t, request,
		backend("serving", "db", grpc_health_v1.HealthCheckResponse_SERVING),
		backend("sick", "db", grpc_health_v1.HealthCheckResponse_NOT_SERVING),
		backend("unknown", "other", grpc_health_v1.HealthCheckResponse_SERVING))
	awaitChecks(t, l.HAProxy, "serving UP L7OK", "sick DOWN L7TOUT", "unknown DOWN L7TOUT")
}

func TestHAProxyCheckSendsTheProxyHeader(t *testing.T) {
	t.Parallel()
	l, request, _ := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}})
	request.Spec.ProxyProtocol = new(true)
	l.ensure(t, request)
	l.ensure(t, request, serveBackend(t, "a", framework.Loopback, func(listener net.Listener) error {
		return httpServer(func(http.ResponseWriter, *http.Request) {}).Serve(&proxyproto.Listener{
			Listener:   listener,
			ConnPolicy: func(proxyproto.ConnPolicyOptions) (proxyproto.Policy, error) { return proxyproto.REQUIRE, nil },
		})
	}))
	awaitChecks(t, l.HAProxy, "a UP L7OK")
	l.reload(t)
	awaitChecks(t, l.HAProxy, "a UP L7OK")
}

// sickly returns a backend that answers with its name, but fails checks of /ready while sick is true.
func sickly(t testing.TB, name string, sick *atomic.Bool) provider.Backend {
	return serveBackend(t, name, framework.Loopback, httpServer(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/ready" && sick.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = io.WriteString(w, name)
	}).Serve)
}

func TestHAProxyCheckOutlastsReloadsAndTheProvider(t *testing.T) {
	t.Parallel()
	var aSick, bSick atomic.Bool
	l, request, address := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Path: "/ready"}})
	a, b, c := sickly(t, "a", &aSick), sickly(t, "b", &bSick), startBackend(t, "c")
	l.ensure(t, request, a)
	awaitReaches(t, address, "a")
	old := framework.OpenSession(t, address)
	l.ensure(t, request, a, b, c)
	awaitReaches(t, address, "a", "b", "c")
	l.reload(t)

	aSick.Store(true)
	old.AwaitCut(t)
	l.reload(t)
	framework.Must(t, reaches(address, "b", "c"))

	framework.Must(t, l.Close())
	bSick.Store(true)
	awaitReaches(t, address, "c")
}

func TestHAProxyMovesACheckWithNoReloadAndKeepsItThroughOne(t *testing.T) {
	t.Parallel()
	var first, second, third atomic.Bool
	a := sickly(t, "a", &first)
	l, request, _ := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Path: "/ready"}})
	l.ensure(t, request, a)
	checkOn := func(sick *atomic.Bool, path string) {
		check := request.Spec.HealthCheck.DeepCopy()
		check.HTTPGet.Port, check.HTTPGet.Path = new(intstr.FromInt32(sickly(t, "health", sick).Ports[0].Port)), path
		request.Spec.HealthCheck = check
		l.ensure(t, request, a)
	}

	reloads := l.Reloads(t)
	second.Store(true)
	checkOn(&second, "/ready")
	awaitChecks(t, l.HAProxy, "a DOWN L7STS")
	if got := l.Reloads(t); got != reloads {
		t.Errorf("it reloaded %d times", got-reloads)
	}

	// Another path takes a reload, which carries the verdict over and must not carry the old port with it.
	checkOn(&third, "/ready?again")
	awaitChecks(t, l.HAProxy, "a UP L7OK")
}

func TestHAProxyCheckWaitsForTheFinalStatus(t *testing.T) {
	t.Parallel()
	l, request, _ := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}})
	backend := func(name string, statuses ...int) provider.Backend {
		return serveBackend(t, name, framework.Loopback, httpServer(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("X-Decoy", "HTTP/1.1 200 OK")
			for _, status := range statuses {
				w.WriteHeader(status)
				time.Sleep(20 * time.Millisecond)
			}
			_, _ = io.WriteString(w, "\r\n\r\nHTTP/1.1 200 OK\r\n\r\n")
		}).Serve)
	}
	l.ensure(t, request, backend("hinted", 103, 103, 200), backend("hinted-sick", 103, 503), backend("sick", 404))
	awaitChecks(t, l.HAProxy, "hinted UP L7OK", "hinted-sick DOWN L7STS", "sick DOWN L7STS")
	if stats := l.Ask(t, "show stat -1 4 -1"); !strings.Contains(stats, "L7STS,503,") {
		t.Errorf("the final status is not in the statistics:\n%s", stats)
	}
}

// Python's http.server, and so Patroni, sends the headers and the body in separate writes.
func TestHAProxyCheckLetsTheServerWriteItsBody(t *testing.T) {
	t.Parallel()
	l, request, _ := checked(t, v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}})
	written := make(chan error, 1)
	l.ensure(t, request, serveBackend(t, "a", framework.Loopback, httpServer(func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err == nil {
			defer conn.Close()
			// It never closes first, whatever the request asks for.
			_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")
			_, _ = io.Copy(io.Discard, conn)
			_, err = io.WriteString(conn, "ok")
		}
		select {
		case written <- err:
		default:
		}
	}).Serve))
	awaitChecks(t, l.HAProxy, "a UP L7OK")
	framework.Must(t, <-written)
}
