//go:build e2e

// Package dns tests the dns provider against BIND, alone and within the server.
package dns

import (
	"fmt"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	namespace = "default"
	// db is the name of the binding db, relative to the zone, and dbName is the same in full.
	db     = "db." + namespace
	dbName = db + "." + framework.Zone + "."
)

func TestMain(m *testing.M) { framework.Main(m) }

// site is an installation whose peers are declared, and so always Ready.
type site struct{ *framework.Server }

func startSite(t *testing.T, bind *framework.BIND, flags ...string) site {
	t.Helper()
	return site{framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.DNSProvider(bind.Address(), bind.KeyFile, 1), Flags: flags})}
}

func (s site) createPeer(t *testing.T, name string, addresses ...string) {
	t.Helper()
	peer := (&framework.Backend{Name: name, Port: 8080}).Peer("db")
	peer.Spec.Addresses = addresses
	_, err := s.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
}

func (s site) patchPeer(t *testing.T, name, spec string) {
	t.Helper()
	_, err := s.Peering.PeerEndpoints(namespace).Patch(t.Context(), name, types.MergePatchType, []byte(`{"spec":`+spec+`}`), metav1.PatchOptions{})
	framework.Must(t, err)
}

// createBinding selects the peers labelled app=db, with a port named http and no drain timeout.
func (s site) createBinding(t *testing.T, name string) {
	t.Helper()
	binding := framework.NewBinding(name, "db")
	binding.Spec.Ports[0].Name, binding.Spec.DrainTimeoutSeconds = "http", new(int32(0))
	_, err := s.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
}

func (s site) deleteBinding(t *testing.T, name string) {
	t.Helper()
	s.Kubectl(t, "delete", "lbbinding", name)
}

// hasCondition returns nil if a binding's condition has this reason, and these parts in its message.
func (s site) hasCondition(t *testing.T, name, kind, reason string, parts ...string) error {
	binding, err := s.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	got := meta.FindStatusCondition(binding.Status.Conditions, kind)
	if got == nil || got.Reason != reason {
		return fmt.Errorf("its conditions are %+v", binding.Status.Conditions)
	}
	return framework.HasText(got.Message, parts...)
}

func (s site) awaitCondition(t *testing.T, name, kind, reason string, parts ...string) {
	t.Helper()
	s.Await(t, fmt.Sprintf("%s of %s to be %s", kind, name, reason), func() error { return s.hasCondition(t, name, kind, reason, parts...) })
}

func (s site) awaitReady(t *testing.T, name string) {
	t.Helper()
	s.awaitCondition(t, name, v1alpha1.ConditionReady, v1alpha1.ReasonReady)
}

func awaitAnswer(t *testing.T, bind *framework.BIND, name string, rrtype uint16, want ...string) {
	t.Helper()
	bind.Await(t, "an answer", func() error { return bind.Answers(t.Context(), name, rrtype, want...) })
}

// expectZone checks that the zone has exactly these records.
func expectZone(t *testing.T, bind *framework.BIND, want []string) {
	t.Helper()
	_, got := bind.Transfer(t)
	if diff := cmp.Diff(slices.Sorted(slices.Values(want)), got); diff != "" {
		t.Fatalf("the zone differs:\n%s", diff)
	}
}
