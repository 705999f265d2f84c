package remote

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// fakeHost is a plug-in that injects faults. Package balancer tests this provider with the real one.
type fakeHost struct {
	*httptest.Server
	certificate atomic.Pointer[tls.Certificate]
	// open counts its connections.
	open atomic.Int32

	mu        sync.Mutex
	epoch     string
	balancers map[string]protocol.Ensure
	ensures   int
	pings     int
	connected []string
	// backends is the report of every balancer. version counts its changes, and is the cursor.
	backends []provider.BackendReport
	version  int
	// announced is the last Announce, and held what the host reports of its addresses, under the same cursor.
	announced *protocol.Announce
	held      []protocol.AddressReport
	// calls counts the requests of each path.
	calls map[string]int
	// replies, if it has a path, answers in place of the host.
	replies map[string]http.HandlerFunc
	// fault, if set, may fail a call or delay it.
	fault func(path string, call protocol.Ensure) *protocol.Error
}

func (h *fakeHost) with(change func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change()
}

func (h *fakeHost) setFault(fault func(string, protocol.Ensure) *protocol.Error) {
	h.with(func() { h.fault = fault })
}

// fail makes every call of these paths return an error. With no paths, all calls do.
func (h *fakeHost) fail(code protocol.Code, paths ...string) {
	h.setFault(func(path string, _ protocol.Ensure) *protocol.Error {
		if len(paths) > 0 && !slices.Contains(paths, path) {
			return nil
		}
		return &protocol.Error{Code: code, Message: "injected"}
	})
}

// hang blocks every call of a path until the returned function is called.
func (h *fakeHost) hang(t *testing.T, hung string) func() {
	ctx, release := context.WithCancel(t.Context())
	h.setFault(func(path string, _ protocol.Ensure) *protocol.Error {
		if path == hung {
			<-ctx.Done()
		}
		return nil
	})
	return release
}

func (h *fakeHost) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var message struct {
		protocol.Ensure
		protocol.Changes
	}
	body, _ := io.ReadAll(r.Body)
	_ = json.Unmarshal(body, &message)
	call := message.Ensure
	h.mu.Lock()
	h.calls[r.URL.Path]++
	fault, replacement := h.fault, h.replies[r.URL.Path]
	h.mu.Unlock()
	if replacement != nil {
		replacement(w, r)
		return
	}
	var failure *protocol.Error
	if fault != nil {
		failure = fault(r.URL.Path, call)
	}
	if failure == nil && (r.URL.Path == protocol.PathChanges || r.URL.Path == protocol.PathAddresses) {
		_ = wait.PollUntilContextCancel(r.Context(), 5*time.Millisecond, true, func(context.Context) (changed bool, _ error) {
			h.with(func() { changed = message.Cursor != fmt.Sprint(h.version) })
			return changed, nil
		})
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	if _, ok := h.balancers[call.ID]; failure == nil && !ok && (r.URL.Path == protocol.PathGet || r.URL.Path == protocol.PathBackends) {
		failure = &protocol.Error{Code: protocol.CodeNotFound}
	}
	reply := json.NewEncoder(w)
	switch {
	case failure != nil:
		w.WriteHeader(failure.HTTPStatus())
		_ = reply.Encode(failure)
	case r.URL.Path == protocol.PathPing:
		h.pings++
		_ = reply.Encode(protocol.PingReply{Epoch: h.epoch})
	case r.URL.Path == protocol.PathConnected:
		_ = reply.Encode(protocol.ConnectedReply{Backends: h.connected})
	case r.URL.Path == protocol.PathBackends:
		_ = reply.Encode(protocol.BackendsReply{Backends: h.backends})
	case r.URL.Path == protocol.PathChanges:
		_ = reply.Encode(protocol.ChangesReply{Cursor: fmt.Sprint(h.version), IDs: []string{"of-another-provider", ref.ID}, All: message.Cursor == ""})
	case r.URL.Path == protocol.PathAnnounce:
		h.announced = &protocol.Announce{}
		_ = json.Unmarshal(body, h.announced)
		_ = reply.Encode(struct{}{})
	case r.URL.Path == protocol.PathAddresses:
		_ = reply.Encode(protocol.AddressesReply{Cursor: fmt.Sprint(h.version), Addresses: h.held})
	case r.URL.Path == protocol.PathList:
		var list protocol.ListReply
		for _, b := range h.balancers {
			list.Balancers = append(list.Balancers, b.Ref)
		}
		_ = reply.Encode(list)
	case r.URL.Path == protocol.PathDelete:
		delete(h.balancers, call.ID)
		_ = reply.Encode(struct{}{})
	case r.URL.Path == protocol.PathEnsure:
		h.balancers[call.ID] = call
		h.ensures++
		fallthrough
	default:
		_ = reply.Encode(provider.Status{Ingress: []v1alpha1.Ingress{{IP: "192.0.2.100"}, {Hostname: h.URL}}})
	}
}

// balancer describes the host's balancer as "port backend".
func (h *fakeHost) balancer() (description string) {
	h.with(func() {
		if b, ok := h.balancers[ref.ID]; ok {
			description = fmt.Sprint(b.Spec.Listeners[0].Port, " ", b.Backends[0].Name)
		}
	})
	return description
}

var ref = provider.Ref{ID: "id", Namespace: "default", Name: "web"}

func request(port uint16, backend string) provider.Request {
	return provider.Request{Balancer: provider.Balancer{
		Ref: ref, Spec: provider.Spec{Listeners: []provider.Listener{{Port: port}}}, Backends: []provider.Backend{{Name: backend}},
	}}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), 5*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) { return done(), nil }) != nil {
		t.Fatalf("gave up waiting for %s", what)
	}
}

// fixture is a provider with two hosts.
type fixture struct {
	*Provider
	a, b    *fakeHost
	config  Config
	cas     pki.Set
	revoked sync.Map
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	t.Parallel()
	dir := t.TempDir()
	cas, err := pki.Open(dir, time.Now())
	must(t, err)
	f := &fixture{cas: cas, config: Config{CAFile: pki.CertPath(dir, pki.Balancer), CertFile: filepath.Join(dir, "replica.pem")}}
	f.issue(t, pki.Replica)
	f.a, f.b = f.startHost(t), f.startHost(t)
	f.config.URLs = []string{f.a.URL, f.b.URL + "/"}
	f.config.CheckRevoked = f.checkRevoked
	f.Provider, err = New(f.config)
	must(t, err)
	for _, h := range f.hosts {
		// No host is late unless a test says so.
		h.period, h.grace = 20*time.Millisecond, callTimeout
	}
	return f
}

const shortGrace = 50 * time.Millisecond

func (f *fixture) withShortGrace() *fixture {
	for _, h := range f.hosts {
		h.grace = shortGrace
	}
	return f
}

// issue gives the provider a certificate, with a byte order mark as some editors leave.
func (f *fixture) issue(t *testing.T, role pki.Role) {
	pair, err := f.cas[role].Issue(pki.Subject{Name: "server", Client: true}, time.Hour)
	must(t, err)
	must(t, atomicfile.Write(f.config.CertFile, slices.Concat([]byte("\ufeff"), pair.Cert, pair.Key), 0o600))
}

// certify gives a host a new certificate.
func (f *fixture) certify(t *testing.T, h *fakeHost, serverName string) {
	pair, err := f.cas[pki.Balancer].Issue(pki.Subject{Name: "lb", Hosts: []string{serverName}}, time.Hour)
	must(t, err)
	certificate, err := tls.X509KeyPair(pair.Cert, pair.Key)
	must(t, err)
	h.certificate.Store(&certificate)
}

// revoke revokes the host's current certificate.
func (f *fixture) revoke(h *fakeHost) { f.revoked.Store(string(h.certificate.Load().Leaf.Raw), true) }

func (f *fixture) checkRevoked(cert *x509.Certificate) error {
	if _, revoked := f.revoked.Load(string(cert.Raw)); revoked {
		return errors.New("its certificate is revoked")
	}
	return nil
}

func (f *fixture) startHost(t *testing.T) *fakeHost {
	h := &fakeHost{balancers: map[string]protocol.Ensure{}, calls: map[string]int{}}
	f.certify(t, h, "127.0.0.1")
	// It speaks only HTTP/1.1, as a simple plug-in would.
	h.Server = httptest.NewUnstartedServer(h)
	h.Config.ErrorLog = log.New(io.Discard, "", 0)
	h.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		h.open.Add(map[http.ConnState]int32{http.StateNew: 1, http.StateClosed: -1}[state])
	}
	h.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: []tls.Certificate{*h.certificate.Load()}, ClientCAs: f.cas[pki.Replica].Pool(), ClientAuth: tls.RequireAndVerifyClientCert}, nil
	}}
	h.StartTLS()
	t.Cleanup(h.Close)
	return h
}

// follow acts as the binding controller: it ensures the request whenever Watch asks. It
// returns a function that gives the latest status.
func (f *fixture) follow(t *testing.T, request provider.Request) func() provider.Status {
	var mu sync.Mutex
	var latest provider.Status
	due := make(chan struct{}, 1)
	due <- struct{}{}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		defer close(due)
		f.Watch(t.Context(), func(provider.Ref) {
			select {
			case due <- struct{}{}:
			default:
			}
		})
	})
	running.Go(func() {
		for range due {
			if status, err := f.Ensure(t.Context(), request); err == nil {
				mu.Lock()
				latest = status
				mu.Unlock()
			}
		}
	})
	return func() provider.Status {
		mu.Lock()
		defer mu.Unlock()
		return latest
	}
}
