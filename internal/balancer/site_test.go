package balancer

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run than there are cores.
	_ = flag.Set("test.parallel", "8")
	m.Run()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	var last error
	if wait.PollUntilContextTimeout(t.Context(), 5*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
		last = check()
		return last == nil, nil
	}) != nil {
		t.Fatal(last)
	}
}

var (
	sites     atomic.Uint32
	siteBlock = byte(2 + rand.N(250))
)

// site is a peer-balancer with the proxy provider, and a remote provider for it.
// It has a loopback address to itself, so its ports are free and stay so.
type site struct {
	*remote.Provider
	address           netip.Addr
	cas               pki.Set
	certDir, stateDir string
	logger            klog.Logger
	stop              func()
}

func newSiteAddress() netip.Addr {
	return netip.AddrFrom4([4]byte{127, siteBlock, 0, byte(sites.Add(1))})
}

func startSite(t *testing.T) *site {
	t.Helper()
	t.Parallel()
	s := &site{address: newSiteAddress(), certDir: t.TempDir(), stateDir: t.TempDir(), logger: klog.Background()}
	var err error
	s.cas, err = pki.Open(s.certDir, time.Now())
	must(t, err)
	s.issue(t, s.cas[pki.Balancer])
	s.write(t, "ca.crt", s.cas[pki.Replica].Cert)
	s.start(t)
	return s
}

func (s *site) write(t *testing.T, name string, content []byte) {
	t.Helper()
	must(t, os.WriteFile(filepath.Join(s.certDir, name), content, 0o600))
}

func (s *site) issue(t *testing.T, ca *pki.CA) {
	t.Helper()
	pair, err := ca.Issue(pki.Subject{Name: "lb", Hosts: []string{s.address.String()}}, time.Hour)
	must(t, err)
	s.write(t, "tls.crt", pair.Cert)
	s.write(t, "tls.key", pair.Key)
}

func (s *site) at(port uint16) string { return netip.AddrPortFrom(s.address, port).String() }

func (s *site) args() []string {
	return []string{
		"--provider=proxy", "--listen=" + s.at(controlPort), "--bind-address=" + s.address.String(), "--allowed-addresses=::1",
		"--cert-dir=" + s.certDir, "--state-dir=" + s.stateDir, "--metrics-address=" + s.at(metricsPort),
	}
}

const controlPort, metricsPort, webPort = 7443, 7444, 7480

// launch runs peer-balancer until stop is called or the test ends.
func (s *site) launch(t *testing.T) {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), s.logger))
	var running sync.WaitGroup
	running.Go(func() {
		var stderr bytes.Buffer
		if status := Main(ctx, s.args(), io.Discard, &stderr); status != 0 {
			t.Errorf("exit status %d: %s", status, &stderr)
		}
	})
	s.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(s.stop)
}

func (s *site) start(t *testing.T) {
	t.Helper()
	s.launch(t)
	s.Provider = s.client(t, pki.Replica, pki.Balancer)
	eventually(t, func() error {
		_, err := s.List(t.Context())
		return err
	})
}

// client has a certificate of one role, and trusts hosts of another.
func (s *site) client(t *testing.T, own, trusted pki.Role) *remote.Provider {
	t.Helper()
	credential := pki.Credential{Path: filepath.Join(t.TempDir(), "client.pem"), CA: s.cas[own], Subject: pki.Subject{Name: "server", Client: true}, Lifetime: time.Hour}
	must(t, credential.Write())
	p, err := remote.New(remote.Config{URLs: []string{"https://" + s.at(controlPort)}, CAFile: pki.CertPath(s.certDir, trusted), CertFile: credential.Path})
	must(t, err)
	return p
}

// web returns a balancer whose one backend answers with its name.
func web(t *testing.T, id string, port uint16, backend string) provider.Request {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, backend) }))
	t.Cleanup(server.Close)
	target := server.Listener.Addr().(*net.TCPAddr).AddrPort()
	return provider.Request{Balancer: provider.Balancer{
		Ref:  provider.Ref{ID: id, Namespace: "default", Name: "web"},
		Spec: provider.Spec{Listeners: []provider.Listener{{Port: port, Protocol: v1alpha1.ProtocolTCP}}},
		Backends: []provider.Backend{{
			Name: backend, State: provider.BackendReady, Weight: 1, Addresses: []netip.Addr{target.Addr()},
			Ports: []v1alpha1.PeerPort{{Port: int32(target.Port()), Protocol: v1alpha1.ProtocolTCP}},
		}},
	}}
}

func (s *site) ensure(t *testing.T, request provider.Request) {
	t.Helper()
	_, err := s.Ensure(t.Context(), request)
	must(t, err)
}

func (s *site) awaitBackend(t *testing.T, port uint16, want string) {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 10 * time.Second}
	eventually(t, func() error {
		response, err := client.Get("http://" + s.at(port))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if got, _ := io.ReadAll(response.Body); string(got) != want {
			return fmt.Errorf("port %d leads to %q, want %q", port, got, want)
		}
		return nil
	})
}
