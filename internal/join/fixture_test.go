package join

import (
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), 5*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) { return done(), nil }) != nil {
		t.Fatalf("waited in vain for %s", what)
	}
}

func newCA(t *testing.T) *pki.CA {
	ca, err := pki.NewCA(pki.Serving, time.Now())
	must(t, err)
	return ca
}

// faultyServer grants whatever is asked, unless a test gives it a fault. test/integration has the real one.
type faultyServer struct {
	*httptest.Server
	ca *pki.CA

	mu       sync.Mutex
	lifetime time.Duration
	// announcesNoURL is how a replica answers until it has listed the others.
	announcesNoURL bool
	// fault answers a request in the server's place if it returns true.
	fault func(http.ResponseWriter, *http.Request) bool
	// paths has those of all requests, and keys the hash of the key in each request to join.
	paths, keys []string
}

// startServer serves a certificate for name from ca, followed by the certificate of shown.
func startServer(t *testing.T, ca, shown *pki.CA, name string) *faultyServer {
	pair, err := ca.Issue(pki.Subject{Name: name, Hosts: []string{name}}, time.Hour)
	must(t, err)
	certificate, err := tls.X509KeyPair(slices.Concat(pair.Cert, shown.Cert), pair.Key)
	must(t, err)
	s := &faultyServer{ca: ca, lifetime: 24 * time.Hour}
	s.Server = httptest.NewUnstartedServer(s)
	s.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}, ClientAuth: tls.RequestClientCert}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(s.Close)
	return s
}

func (s *faultyServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paths = append(s.paths, r.URL.Path)
	identity := pki.Machine{Namespace: "prod"}
	var key crypto.PublicKey
	var request Request
	if json.NewDecoder(r.Body).Decode(&request) == nil {
		csr, _ := x509.ParseCertificateRequest(request.CSR)
		key, identity.Name = csr.PublicKey, request.Name
		s.keys = append(s.keys, pki.KeyHash(csr.RawSubjectPublicKeyInfo))
	} else {
		key = r.TLS.PeerCertificates[0].PublicKey
		identity, _ = pki.MachineOf(r.TLS.PeerCertificates[0])
	}
	if s.fault != nil && s.fault(w, r) {
		return
	}
	certificate, _ := s.ca.Certify(identity.Subject(), key, s.lifetime)
	grant := Grant{Certificate: string(certificate), ServerCA: string(s.ca.Cert)}
	if !s.announcesNoURL {
		grant.ServerURLs = []string{s.URL}
	}
	_ = json.NewEncoder(w).Encode(grant)
}

func (s *faultyServer) setFault(fault func(http.ResponseWriter, *http.Request) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fault = fault
}

func (s *faultyServer) count(path string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(s.paths), func(other string) bool { return other != path }))
}

func refuse(w http.ResponseWriter, code int, reason metav1.StatusReason) bool {
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(metav1.Status{Code: int32(code), Reason: reason, Message: "refused as " + string(reason)})
	return true
}

// fixture is a server, and the configuration of a machine with a token for it.
type fixture struct {
	*testing.T
	server *faultyServer
	token  Token
	config Config
	ctx    context.Context
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	ca := newCA(t)
	f := &fixture{T: t, server: startServer(t, ca, ca, ServerName)}
	f.ctx = klog.NewContext(t.Context(), ktesting.NewLogger(t, ktesting.NewConfig(ktesting.BufferLogs(true))))
	f.token = peerToken(ca.KeyHash(), f.server.URL)
	f.config = Config{Flags: Flags{Token: f.token.Encode()}, Dir: filepath.Join(t.TempDir(), "state"), Role: v1alpha1.CredentialRolePeer, Name: "db-1"}
	return f
}

func (f *fixture) logged(text string) bool {
	return strings.Contains(klog.FromContext(f.ctx).GetSink().(ktesting.Underlier).GetBuffer().String(), text)
}

func (f *fixture) open() *Machine {
	f.Helper()
	m, err := Open(f.ctx, f.config)
	must(f.T, err)
	f.Cleanup(m.Close)
	return m
}

// runOnce runs a machine until it has a certificate to work with, and closes it.
func (f *fixture) runOnce(m *Machine) error {
	defer m.Close()
	ctx, cancel := context.WithTimeout(f.ctx, 30*time.Second)
	defer cancel()
	if err := m.Run(ctx, func(context.Context, pki.Machine) {}); err != nil {
		return err
	}
	return ctx.Err()
}

// start runs a machine in the background, and returns once it has a certificate to work with.
func (f *fixture) start(m *Machine) (stop func()) {
	ctx, cancel := context.WithCancel(f.ctx)
	working, done := make(chan struct{}, 10), make(chan error, 1)
	go func() {
		done <- m.Run(ctx, func(ctx context.Context, _ pki.Machine) {
			working <- struct{}{}
			<-ctx.Done()
		})
	}()
	stop = sync.OnceFunc(func() {
		cancel()
		must(f.T, <-done)
		m.Close()
	})
	f.Cleanup(stop)
	await(f.T, "the machine to work", func() bool { return len(working) > 0 })
	return stop
}

func (f *fixture) wantError(err error, parts ...string) {
	f.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			f.Fatalf("got the error %v, want one with %q", err, part)
		}
	}
}

// jumpingClock is a machine's wall clock, which a test can set.
type jumpingClock struct {
	t                *testing.T
	offset, readings atomic.Int64
}

// takeOverClock must be called before the machine runs.
func takeOverClock(t *testing.T, m *Machine) *jumpingClock {
	c := &jumpingClock{t: t}
	m.clockCheckPeriod = time.Millisecond
	m.now = func() time.Time {
		c.readings.Add(1)
		return time.Now().Round(0).Add(time.Duration(c.offset.Load()))
	}
	return c
}

// jump moves the clock while the machine is waiting, and returns once it is waiting again.
func (c *jumpingClock) jump(by time.Duration) {
	settle := func() {
		from := c.readings.Load()
		await(c.t, "the clock to be read", func() bool { return c.readings.Load() > from+20 })
	}
	settle()
	c.offset.Add(int64(by))
	settle()
}
