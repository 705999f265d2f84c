package balancer

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/cli"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
)

func TestRemoteProxyConformance(t *testing.T) {
	t.Parallel()
	conformance.Run(t, conformance.Config{
		New:     func(t *testing.T) provider.Provider { return startSite(t) },
		Traffic: true, StrictChecks: true, SendExpect: true, Reports: true, Services: true, Standbys: true, ConnectionLimits: true, UDP: true,
	})
}

func TestAllBadFlagsAreReportedAtOnce(t *testing.T) {
	var stderr bytes.Buffer
	status := Main(t.Context(), []string{"--provider=nginx", "--listen=7443", "--allowed-addresses=lan", "--state-dir=", "--metrics-address=7444"}, io.Discard, &stderr)
	for _, flag := range []string{"--provider", "--listen", "--allowed-addresses", "--state-dir", "--metrics-address", "--bind-address"} {
		if status != cli.ExitUsage || !strings.Contains(stderr.String(), flag) {
			t.Errorf("status %d, and no word of %s in:\n%s", status, flag, &stderr)
		}
	}
}

func TestFlagsOfAHostThatJoins(t *testing.T) {
	for flags, want := range map[string]string{
		"--join=nonsense":                       "this is not a token",
		"pa1.balancer.a.b.c.d":                  "pa1.balancer.a.b.REDACTED.d",
		"--join-file=/nonexistent":              "--join-file",
		"--join=x --name=lb.example":            "--name must be",
		"--name=lb1 --bind-address=127.0.0.1":   "--name needs --join",
		"--join=x --bind-address=lb1.localhost": "--bind-address",
	} {
		var stderr bytes.Buffer
		args := append(strings.Fields(flags), "--state-dir="+t.TempDir(), "--provider=proxy", "--listen=127.0.0.1:0")
		if status := Main(t.Context(), args, io.Discard, &stderr); status != cli.ExitUsage || !strings.Contains(stderr.String(), want) {
			t.Errorf("%s: status %d: %s", flags, status, &stderr)
		}
	}
}

func TestARefusedAddressNamesTheFlag(t *testing.T) {
	s := startSite(t)
	request := web(t, "id", webPort, "a")
	request.Spec.Addresses = []netip.Addr{netip.MustParseAddr("127.0.0.1")}
	if _, err := s.Ensure(t.Context(), request); err == nil || !strings.Contains(err.Error(), "--allowed-addresses") {
		t.Errorf("got %v", err)
	}
}

func TestMetricsMayNotTakeTheServersPort(t *testing.T) {
	o := options{listen: ":7443", metricsAddress: "127.0.0.1:7443"}
	if _, err := o.config(); err == nil || !strings.Contains(err.Error(), "another port than --listen") {
		t.Errorf("got %v", err)
	}
}

func TestASecondProcessIsRefused(t *testing.T) {
	s := startSite(t)
	var stderr bytes.Buffer
	if status := Main(t.Context(), s.args(), io.Discard, &stderr); status != exitFailure || !strings.Contains(stderr.String(), "another peer-balancer") {
		t.Errorf("status %d: %s", status, &stderr)
	}
}

func TestOnlyAReplicaMayCall(t *testing.T) {
	s := startSite(t)
	for _, role := range []pki.Role{pki.Admin, pki.PeerRole, pki.Balancer} {
		if _, err := s.client(t, role, pki.Balancer).Ensure(t.Context(), web(t, "id", webPort, "a")); err == nil {
			t.Errorf("a certificate of role %s was let in", role)
		}
	}
	if refs, err := s.List(t.Context()); len(refs) > 0 || err != nil {
		t.Errorf("List = %v, %v", refs, err)
	}
}

func TestReplacedCertificatesNeedNoRestart(t *testing.T) {
	s := startSite(t)
	s.write(t, "tls.key", []byte("half written"))
	_, err := s.client(t, pki.Replica, pki.Balancer).List(t.Context())
	must(t, err)

	s.issue(t, s.cas[pki.Serving])
	s.write(t, "ca.crt", s.cas[pki.Admin].Cert)
	_, err = s.client(t, pki.Admin, pki.Serving).List(t.Context())
	must(t, err)
	if _, err := s.client(t, pki.Replica, pki.Serving).List(t.Context()); err == nil {
		t.Error("the replaced CA is still trusted")
	}
}

func TestStoredBalancersServeWithNoServer(t *testing.T) {
	s := startSite(t)
	gone := web(t, "gone", webPort+1, "a")
	s.ensure(t, gone)
	must(t, s.Delete(t.Context(), gone.Balancer))
	s.ensure(t, web(t, "kept", webPort, "a"))
	s.ensure(t, web(t, "kept", webPort, "b"))
	adoption := web(t, "kept", webPort, "c")
	adoption.PreserveBackends = true
	s.ensure(t, adoption)
	s.stop()
	must(t, os.WriteFile(filepath.Join(s.stateDir, "proxy", "damaged.json"), []byte("{"), 0o600))

	// At first, another program has the port that the server calls.
	squatter, err := net.Listen("tcp", s.at(controlPort))
	must(t, err)
	s.launch(t)
	s.awaitBackend(t, webPort, "b")
	must(t, squatter.Close())
	eventually(t, func() error {
		if _, err := s.Get(t.Context(), gone.Balancer); !errors.Is(err, provider.ErrNotFound) {
			return errors.Join(errors.New("Get of the deleted balancer"), err)
		}
		return nil
	})
}

func TestALaterReleasesBalancerFileIsLeftAlone(t *testing.T) {
	s := startSite(t)
	s.stop()
	file := filepath.Join(s.stateDir, "proxy", "later.json")
	must(t, os.Mkdir(filepath.Dir(file), 0o700))
	must(t, os.WriteFile(file, []byte(`{"version": 2, "spec": []}`), 0o600))
	s.start(t)
	if _, err := os.Stat(file); err != nil {
		t.Errorf("it was taken for damaged: %v", err)
	}
}

func TestAStoredBalancerWaitsForItsPort(t *testing.T) {
	s := startSite(t)
	s.ensure(t, web(t, "unlucky", webPort, "a"))
	s.ensure(t, web(t, "lucky", webPort+1, "b"))
	s.stop()
	squatter, err := net.Listen("tcp", s.at(webPort))
	must(t, err)

	s.start(t)
	s.awaitBackend(t, webPort+1, "b")
	if refs, err := s.List(t.Context()); len(refs) != 2 {
		t.Errorf("List = %v, %v", refs, err)
	}
	must(t, squatter.Close())
	s.awaitBackend(t, webPort, "a")
}
