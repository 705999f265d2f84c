package balancer

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/cli"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// The tests in which a manifest is served are in test/e2e/address, since the host then adds addresses.

func TestAFirstStartReportsTheManifestsMistakesWithTheFlags(t *testing.T) {
	file := filepath.Join(t.TempDir(), "f.yaml")
	must(t, os.WriteFile(file, []byte("text\n---\ntext\n"), 0o600))
	var stderr bytes.Buffer
	status := Main(t.Context(), []string{"--bootstrap=" + file, "--provider=nginx", "--state-dir=" + t.TempDir()}, io.Discard, &stderr)
	for _, want := range []string{"--provider", file + ": document 1", file + ": document 2"} {
		if status != cli.ExitUsage || !strings.Contains(stderr.String(), want) {
			t.Errorf("status %d, and no word of %s in:\n%s", status, want, &stderr)
		}
	}
	if strings.Contains(stderr.String(), "--bind-address") {
		t.Errorf("it asks for --bind-address:\n%s", &stderr)
	}
}

func TestAHostThatHasNotJoinedRefusesFloatingAddresses(t *testing.T) {
	s := startSite(t)
	request := web(t, "id", webPort, "a")
	request.Spec.Addresses = []netip.Addr{s.address}
	request.Spec.Floating = request.Spec.Addresses
	_, err := s.Ensure(t.Context(), request)
	if refusal, ok := errors.AsType[*provider.RefusedError](err); !ok || refusal.Reason != v1alpha1.ReasonNotAllowed || !strings.Contains(refusal.Message, "joined") {
		t.Errorf("got %v", err)
	}
	if refs, err := s.List(t.Context()); len(refs) > 0 || err != nil {
		t.Errorf("List = %v, %v", refs, err)
	}
}

func TestLeavingAProviderKeepsTheManifestsBalancers(t *testing.T) {
	plane, err := openDataPlane(config{options: options{provider: providerProxy, stateDir: t.TempDir()}}, newSiteAddress().String(), &statefile.Tracker{})
	must(t, err)
	defer plane.Close()
	const kept = protocol.BootstrapIDPrefix + "0f"
	for i, id := range []string{kept, "from-the-server"} {
		_, err := plane.Ensure(t.Context(), web(t, id, webPort+uint16(i), "a"))
		must(t, err)
	}
	removeBalancers(t.Context(), plane)
	if refs, err := plane.List(t.Context()); len(refs) != 1 || refs[0].ID != kept {
		t.Errorf("List = %v, %v", refs, err)
	}
}
