package integration

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

// as returns the namespace as the holder of a certificate sees it.
func (s *testNamespace) as(pair pki.KeyPair) *testNamespace {
	config := rest.AnonymousClientConfig(s.server.config)
	config.CertData, config.KeyData = pair.Cert, pair.Key
	server := &testServer{dir: s.server.dir, config: config, client: clientset.NewForConfigOrDie(config)}
	return &testNamespace{T: s.T, server: server, name: s.name}
}

// asJoined joins a machine with a new invitation.
func (s *testNamespace) asJoined(name string, spec v1alpha1.InvitationSpec) *testNamespace {
	s.Helper()
	c := joinCalls{s}
	m := c.joined(c.newToken(spec), name)
	key, err := keyutil.MarshalPrivateKeyToPEM(m.key)
	must(s.T, err)
	return s.as(pki.KeyPair{Cert: []byte(m.grant.Certificate), Key: key})
}

// asCertified signs a certificate with one of the server's CAs.
func (s *testNamespace) asCertified(role pki.Role, subject pki.Subject) *testNamespace {
	s.Helper()
	ca, err := pki.Load(datadir.PKI(s.server.dir), role)
	must(s.T, err)
	pair, err := ca.Issue(subject, time.Hour)
	must(s.T, err)
	return s.as(pair)
}

func (s *testNamespace) tryPatch(name, patch string, subresources ...string) error {
	_, err := s.peers().Patch(s.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresources...)
	return err
}

func (s *testNamespace) tryCreate(peer *v1alpha1.PeerEndpoint) error {
	_, err := s.peers().Create(s.Context(), peer, metav1.CreateOptions{})
	return err
}

func (s *testNamespace) tryApply(peer *v1alpha1.PeerEndpoint) error {
	peer = peer.DeepCopy()
	peer.APIVersion, peer.Kind = v1alpha1.SchemeGroupVersion.String(), "PeerEndpoint"
	body, err := json.Marshal(peer)
	if err == nil {
		_, err = s.peers().Patch(s.Context(), peer.Name, types.ApplyPatchType, body, metav1.PatchOptions{FieldManager: "machine", Force: new(true)})
	}
	return err
}

func (s *testNamespace) peer(name string) *v1alpha1.PeerEndpoint {
	s.Helper()
	peer, err := s.peers().Get(s.Context(), name, metav1.GetOptions{})
	must(s.T, err)
	return peer
}

// machineRecord has no labels, since the certificate gives them.
func machineRecord(name string) *v1alpha1.PeerEndpoint {
	peer := newPeer(name)
	peer.Labels = nil
	leased(3600)(&peer.Spec)
	return peer
}

var webLimits = v1alpha1.InvitationSpec{Limits: v1alpha1.PeerLimits{Labels: map[string]string{"app": "web"}, CIDRs: []string{"127.0.0.0/30"}, MaxWeight: 4}}

func TestAnInvitationsLimitsHoldForEveryVerb(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	changes := map[string]func(*v1alpha1.PeerEndpoint){
		"spec.weight":    func(p *v1alpha1.PeerEndpoint) { p.Spec.Weight = new(int32(5)) },
		"spec.addresses": func(p *v1alpha1.PeerEndpoint) { p.Spec.Addresses = []string{"127.0.0.4"} },
		"labels":         func(p *v1alpha1.PeerEndpoint) { p.Labels = map[string]string{"app": "db"} },
	}
	for field, change := range changes {
		name := fmt.Sprint("m", len(field))
		m, beyond := s.asJoined(name, webLimits), machineRecord(name)
		change(beyond)
		wantError(t, m.tryCreate(beyond), apierrors.IsForbidden, field)
		wantError(t, m.tryApply(beyond), apierrors.IsForbidden, field)
		wantError(t, m.tryCreate(machineRecord("other")), apierrors.IsForbidden, name)

		must(t, m.tryApply(machineRecord(name)))
		wantError(t, m.tryApply(beyond), apierrors.IsForbidden, field)
		patch, err := json.Marshal(beyond)
		must(t, err)
		for _, kind := range []types.PatchType{types.MergePatchType, types.StrategicMergePatchType} {
			_, err = m.peers().Patch(t.Context(), name, kind, patch, metav1.PatchOptions{})
			wantError(t, err, apierrors.IsForbidden, field)
		}
		stored := m.peer(name)
		change(stored)
		_, err = m.peers().Update(t.Context(), stored, metav1.UpdateOptions{})
		wantError(t, err, apierrors.IsForbidden, field)
	}

	m := s.asJoined("edited", webLimits)
	must(t, m.tryCreate(machineRecord("edited")))
	s.patchPeer("edited", `{"metadata":{"labels":{"tier":"gold"}},"spec":{"weight":100,"addresses":["127.0.0.9"],"nodeName":"n","hostname":"h"}}`)
	must(t, m.tryPatch("edited", `{"spec":{"version":"2"}}`))
	must(t, m.heartbeat("edited", v1alpha1.PeerLeaseSpec{Holder: "m"}))
	must(t, m.tryApply(machineRecord("edited")))
}

// hostOf signs what joining gives a balancer host.
func hostOf(s *testNamespace, provider, name string) *testNamespace {
	return s.asCertified(pki.Balancer, pki.Machine{Namespace: s.name, Name: name, Provider: provider, MaxWeight: 1, InviteTime: time.Now()}.Subject())
}

func TestABalancerHostKeepsOnlyItsOwnRecord(t *testing.T) {
	t.Parallel()
	s := &testNamespace{T: t, server: shared, name: options.SystemNamespace}
	host, beat := hostOf(s, "own-record", "own-1"), v1alpha1.PeerLeaseSpec{Holder: "h", TakeOver: true}
	claimed := machineRecord("own-1")
	claimed.Labels = map[string]string{v1alpha1.LabelRole: v1alpha1.RoleBalancer, v1alpha1.LabelProvider: "own-record"}
	wantError(t, s.tryCreate(claimed), apierrors.IsForbidden, "only the balancer host itself")
	peer := s.asCertified(pki.PeerRole, pki.Machine{Namespace: s.name, Name: "own-1", Labels: claimed.Labels, MaxWeight: 1}.Subject())
	wantError(t, peer.tryCreate(claimed), apierrors.IsForbidden)

	must(t, host.tryApply(machineRecord("own-1")))
	must(t, host.holdOnStream("own-1", beat).renew())
	must(t, host.tryPatch("own-1", `{"spec":{"version":"2"}}`))
	must(t, s.peerIs("own-1", "Ready", "True/Ready")())
	if got := s.peer("own-1").Labels; len(got) != 2 || got[v1alpha1.LabelProvider] != "own-record" {
		t.Errorf("the record has the labels %v", got)
	}

	s.addPeer("own-2", leased(60))
	relabel := func(key, value string) string { return fmt.Sprintf(`{"metadata":{"labels":{%q:%s}}}`, key, value) }
	namesake, rival := hostOf(s, "own-record", "own-2"), hostOf(s, "another", "own-1")
	for what, err := range map[string]error{
		"pass for a replica":          host.tryPatch("own-1", relabel(v1alpha1.LabelRole, `"peer-apiserver"`)),
		"drop its role":               host.tryPatch("own-1", relabel(v1alpha1.LabelRole, "null")),
		"change its provider":         host.tryPatch("own-1", relabel(v1alpha1.LabelProvider, `"another"`)),
		"write its status":            host.tryPatch("own-1", `{"status":{"lease":null}}`, "status"),
		"delete itself":               host.peers().Delete(t.Context(), "own-1", metav1.DeleteOptions{}),
		"add a host":                  host.tryCreate(machineRecord("own-3")),
		"take a peer's record":        namesake.tryApply(machineRecord("own-2")),
		"take a peer's lease":         namesake.heartbeat("own-2", beat),
		"take another's record":       rival.tryPatch("own-1", relabel(v1alpha1.LabelProvider, `"another"`)),
		"take another's lease":        rival.heartbeat("own-1", beat),
		"a peer annotates a host":     peer.tryPatch("own-1", `{"metadata":{"annotations":{"a":"b"}}}`),
		"a peer takes a host's lease": peer.heartbeat("own-1", beat),
		"an operator moves it":        s.tryPatch("own-1", `{"spec":{"addresses":["127.0.0.2"]}}`),
		"an operator reassigns it":    s.tryPatch("own-1", relabel(v1alpha1.LabelProvider, `"another"`)),
		"an operator writes status":   s.tryPatch("own-1", `{"status":{"lease":null}}`, "status"),
	} {
		if !apierrors.IsForbidden(err) {
			t.Errorf("%s: got %v, want it forbidden", what, err)
		}
	}
	s.patchPeer("own-1", `{"spec":{"drain":true}}`)
	must(t, host.tryApply(machineRecord("own-1")))
	must(t, s.peerIs("own-1", "Ready", "False/Draining")())
	for _, name := range []string{"own-1", "own-2"} {
		must(t, s.peers().Delete(t.Context(), name, metav1.DeleteOptions{}))
	}
}

func TestNoJoinedMachineHasAReplicasName(t *testing.T) {
	t.Parallel()
	s, name := &testNamespace{T: t, server: shared, name: options.SystemNamespace}, "peer-apiserver-127-0-0-9-8443"
	for _, m := range []*testNamespace{hostOf(s, "edge", name), s.asCertified(pki.PeerRole, pki.Machine{Namespace: s.name, Name: name, MaxWeight: 1}.Subject())} {
		wantError(t, m.tryCreate(machineRecord(name)), apierrors.IsForbidden, "reserved for replicas")
	}
}

func TestOnlyAJoinedHostsCertificateOfTheBalancerCAIsAClients(t *testing.T) {
	t.Parallel()
	s, dir := shared.newNamespace(t), t.TempDir()
	_, err := run(t, "issue", "balancer", "a", "--data-dir", shared.dir, "--output", dir)
	must(t, err)
	issued := s.as(pki.KeyPair{})
	issued.server.config.CertFile, issued.server.config.KeyFile = filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key")
	issued.server.client = clientset.NewForConfigOrDie(issued.server.config)
	for what, m := range map[string]*testNamespace{
		"from issue":           issued,
		"an issued peer's URI": s.asCertified(pki.Balancer, pki.Peer{Namespace: s.name, Name: "a"}.Subject()),
		"a joined peer's URI":  s.asCertified(pki.Balancer, pki.Machine{Namespace: s.name, Name: "a"}.Subject()),
		"in another namespace": hostOf(s, "edge", "a"),
		"of the peer CA":       s.asCertified(pki.PeerRole, pki.Machine{Namespace: options.SystemNamespace, Name: "a", Provider: "edge"}.Subject()),
	} {
		if _, err := m.server.client.Discovery().ServerVersion(); !apierrors.IsUnauthorized(err) {
			t.Errorf("%s: got %v, want a 401", what, err)
		}
	}
}

// Nothing dials these addresses: each write is a dry run.
func TestBalancerHostsAreExemptFromThePeersAllowListButForLoopback(t *testing.T) {
	t.Parallel()
	server := newServer(t, func(o *options.Options) { o.AllowedPeerCIDRs = []string{"192.0.2.0/24"} })
	s := &testNamespace{T: t, server: server, name: options.SystemNamespace}
	try := func(m *testNamespace, address string) error {
		record := machineRecord("a")
		record.Spec.Addresses = []string{address}
		_, err := m.peers().Create(t.Context(), record, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	}
	host := hostOf(s, "edge", "a")
	must(t, try(host, "198.51.100.1"))
	wantError(t, try(host, "127.0.0.1"), apierrors.IsInvalid, "loopback")
	wantError(t, try(s.asJoined("a", v1alpha1.InvitationSpec{}), "198.51.100.1"), apierrors.IsInvalid, "--allowed-peer-cidrs")
	limited := pki.Machine{Namespace: s.name, Name: "a", Provider: "edge", MaxWeight: 1, CIDRs: []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}}
	wantError(t, try(s.asCertified(pki.Balancer, limited.Subject()), "198.51.100.1"), apierrors.IsForbidden, "spec.addresses")
}
