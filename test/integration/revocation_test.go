package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// revokeAndAwait returns once the leader has carried the Revocation out.
func (s *testNamespace) revokeAndAwait(role pki.Role, name string) (revocation *v1alpha1.Revocation) {
	s.Helper()
	spec := v1alpha1.RevocationSpec{Role: v1alpha1.CredentialRole(role), Name: name}
	if role == pki.PeerRole {
		spec.Namespace = s.name
	}
	revocations := s.server.client.PeeringV1alpha1().Revocations()
	created, err := revocations.Create(s.Context(), &v1alpha1.Revocation{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}, Spec: spec}, metav1.CreateOptions{})
	must(s.T, err)
	eventually(s.T, func() (err error) {
		if revocation, err = revocations.Get(s.Context(), created.Name, metav1.GetOptions{}); err == nil && revocation.Status.RemovalTime == nil {
			err = fmt.Errorf("%s has no removalTime", created.Name)
		}
		return err
	})
	return revocation
}

func (s *testNamespace) isAdmitted() error {
	return s.server.client.Discovery().RESTClient().Get().AbsPath("/version").Do(s.Context()).Error()
}

func (s *testNamespace) isToldItIsRevoked() error {
	if err := s.isAdmitted(); !apierrors.IsUnauthorized(err) || !strings.Contains(err.Error(), "was revoked at") {
		return fmt.Errorf("got %w, want a 401 that says why", err)
	}
	return nil
}

func (s *testNamespace) credentialGone(name string) func() error {
	return func() error {
		return gone(s.server.client.PeeringV1alpha1().Credentials(s.name).Get(s.Context(), name, metav1.GetOptions{}))
	}
}

func TestARevocationRefusesEachRoleUntilItIsDeleted(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	system := &testNamespace{T: t, server: shared, name: options.SystemNamespace}
	certify := map[pki.Role]func() *testNamespace{
		pki.Admin:  func() *testNamespace { return s.asCertified(pki.Admin, pki.Subject{Name: s.name, Client: true}) },
		pki.Viewer: func() *testNamespace { return s.asCertified(pki.Viewer, pki.Subject{Name: s.name, Client: true}) },
		pki.PeerRole: func() *testNamespace {
			return s.asCertified(pki.PeerRole, pki.Peer{Namespace: s.name, Name: s.name}.Subject())
		},
		pki.Balancer: func() *testNamespace { return hostOf(system, "edge", s.name) },
	}
	for role, issue := range certify {
		holder := issue()
		must(t, holder.isAdmitted()) // Now its certificate is cached as verified.
		revocation := s.revokeAndAwait(role, s.name)
		eventually(t, holder.isToldItIsRevoked)
		eventually(t, func() error { return issue().isAdmitted() })
		must(t, holder.isToldItIsRevoked())
		must(t, shared.client.PeeringV1alpha1().Revocations().Delete(t.Context(), revocation.Name, metav1.DeleteOptions{}))
		eventually(t, holder.isAdmitted)
	}
}

func TestARevocationEndsWhatIsOpen(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	admin := s.asCertified(pki.Admin, pki.Subject{Name: s.name, Client: true})
	for _, name := range []string{"open", "dropped", "others"} {
		s.addPeer(name, leased(3600))
	}
	beat := v1alpha1.PeerLeaseSpec{Holder: "x"}
	open, others := admin.holdOnStream("open", beat), s.holdOnStream("others", beat)
	must(t, admin.holdOnStream("dropped", beat).Close())

	// Acting as someone else must not hide the certificate.
	config := rest.CopyConfig(admin.server.config)
	config.Impersonate = rest.ImpersonationConfig{UserName: "other", Groups: []string{"peer-apiserver:admins"}}
	client, err := rest.HTTPClientFor(config)
	must(t, err)
	client.Timeout = waitTimeout
	url := fmt.Sprintf("%s/apis/%s/namespaces/%s/peerendpoints", config.Host, v1alpha1.SchemeGroupVersion, s.name)
	watch, err := client.Get(url + "?watch=true")
	must(t, err)
	defer watch.Body.Close()
	if watch.StatusCode != http.StatusOK {
		t.Fatal(watch.Status)
	}

	// The server asks for the body once it has authorized the write.
	body, send := io.Pipe()
	slow, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, body)
	must(t, err)
	slow.Header = http.Header{"Content-Type": {"application/json"}, "Expect": {"100-continue"}}
	tlsConfig, err := rest.TLSConfigFor(admin.server.config)
	must(t, err)
	answered := make(chan int, 1)
	go func() {
		defer close(answered)
		transport := &http.Transport{TLSClientConfig: tlsConfig, ExpectContinueTimeout: waitTimeout, DisableKeepAlives: true}
		if response, err := transport.RoundTrip(slow); err == nil {
			answered <- response.StatusCode
			_ = response.Body.Close()
		}
	}()
	_, err = io.WriteString(send, " ")
	must(t, err)

	s.revokeAndAwait(pki.Admin, s.name)
	wantError(t, open.answer(), apierrors.IsUnauthorized, "was revoked at")
	if _, err := io.Copy(io.Discard, watch.Body); os.IsTimeout(err) {
		t.Error("the watch is still open")
	}
	_ = json.NewEncoder(send).Encode(newPeer("slow")) // The server may have hung up.
	_ = send.Close()
	if code := <-answered; code == http.StatusCreated {
		t.Error("the slow write succeeded")
	}
	must(t, s.peerGone("slow")())
	for _, name := range []string{"open", "dropped"} {
		eventually(t, s.peerIs(name, "Ready", "False/LeaseExpired"))
	}
	must(t, others.renew())
}

func TestARevokedPeerLeavesItsBalancersWhateverWouldKeepIt(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(s *testNamespace){
		"as it is":    func(*testNamespace) {},
		"no lease":    func(s *testNamespace) { s.patchPeer("a", `{"spec":{"lease":null}}`) },
		"a finalizer": func(s *testNamespace) { s.patchPeer("a", `{"metadata":{"finalizers":["example.com/keep"]}}`) },
		"kept as the last lost peer": func(s *testNamespace) {
			s.patchPeer("a", `{"spec":{"lease":{"durationSeconds":2}}}`)
			must(s.T, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "a"}))
			eventually(s.T, s.peerIs("a", "Ready", "False/LeaseExpired"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := shared.newNamespace(t)
			m := s.asJoined("a", webLimits)
			must(t, m.tryApply(machineRecord("a")))
			must(t, m.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "a"}))
			s.addBinding("web", func(spec *v1alpha1.LBBindingSpec) { spec.OnLivenessLoss = v1alpha1.LivenessLossKeepBackends })
			eventually(t, s.sendsTo("web", "a"))
			prepare(s)
			eventually(t, s.sendsTo("web", "a"))

			s.revokeAndAwait(pki.PeerRole, "a")
			must(t, s.credentialGone("a")())
			eventually(t, s.sendsTo("web", ""))
		})
	}
}

// storeAgain returns a function that puts an object back as it is now, like a write that was slow to reach etcd.
func (s *testNamespace) storeAgain(resource, name string) func() {
	s.Helper()
	etcd, key := s.server.etcd(s.T), strings.Join([]string{options.New().API.Etcd.StorageConfig.Prefix, v1alpha1.GroupName, resource, s.name, name}, "/")
	stored, err := etcd.Get(s.Context(), key)
	if must(s.T, err); len(stored.Kvs) != 1 {
		s.Fatalf("etcd has no %s", key)
	}
	return func() {
		_, err := etcd.Put(s.Context(), key, string(stored.Kvs[0].Value))
		must(s.T, err)
	}
}

func TestARevocationRemovesALateWriteAndSparesASuccessor(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	must(t, s.asJoined("a", webLimits).tryApply(machineRecord("a")))
	exported := s.peer("a")
	writePeer, writeCredential := s.storeAgain("peerendpoints", "a"), s.storeAgain("credentials", "a")
	s.revokeAndAwait(pki.PeerRole, "a")
	must(t, s.peerGone("a")())
	writePeer()
	eventually(t, s.peerGone("a"))
	writeCredential()
	eventually(t, s.credentialGone("a"))

	// An operator may declare it again, even from an export that has the revoked key's mark.
	exported.ResourceVersion, exported.UID = "", ""
	must(t, s.tryCreate(exported))
	s.revokeAndAwait(pki.PeerRole, "other")
	must(t, s.peers().Delete(t.Context(), "a", metav1.DeleteOptions{}))

	// A new leader finds a Revocation that its predecessor had not marked as carried out.
	first := s.revokeAndAwait(pki.PeerRole, "a")
	successor := s.asJoined("a", webLimits)
	must(t, successor.tryApply(machineRecord("a")))
	uid := s.peer("a").UID
	etcd, key := s.server.etcd(t), strings.Join([]string{options.New().API.Etcd.StorageConfig.Prefix, v1alpha1.GroupName, "revocations", first.Name}, "/")
	now, err := etcd.Get(t.Context(), key)
	must(t, err)
	created, err := etcd.Get(t.Context(), key, clientv3.WithRev(now.Kvs[0].CreateRevision))
	must(t, err)
	_, err = etcd.Put(t.Context(), key, string(created.Kvs[0].Value))
	must(t, err)
	s.server.restart(t)
	eventually(t, func() error {
		again, err := s.server.client.PeeringV1alpha1().Revocations().Get(t.Context(), first.Name, metav1.GetOptions{})
		if err == nil && again.Status.RemovalTime == nil {
			err = fmt.Errorf("%s has no removalTime", first.Name)
		}
		return err
	})
	if s.peer("a").UID != uid || s.credentialGone("a")() == nil {
		t.Error("the successor was removed")
	}
}

func TestARevocationRemovesAHostAndNeverAReplica(t *testing.T) {
	t.Parallel()
	s := &testNamespace{T: t, server: shared, name: options.SystemNamespace}
	must(t, hostOf(s, "revoked", "revoked-1").tryApply(machineRecord("revoked-1")))
	s.revokeAndAwait(pki.PeerRole, "revoked-1")
	s.peer("revoked-1")
	s.revokeAndAwait(pki.Balancer, "revoked-1")
	must(t, s.peerGone("revoked-1")())

	name := "peer-apiserver-" + strings.NewReplacer("https://", "", ".", "-", ":", "-").Replace(shared.config.Host)
	eventually(t, s.peerIs(name, "Ready", "True/Ready"))
	uid := s.peer(name).UID
	s.revokeAndAwait(pki.PeerRole, name)
	s.revokeAndAwait(pki.Balancer, name)
	if s.peer(name).UID != uid {
		t.Error("the replica's record was deleted")
	}
}

func TestARevocationCoversAMachineInvitedByAClockThatWasAhead(t *testing.T) {
	t.Parallel()
	server := newServer(t, nil)
	invited := time.Now().Add(time.Hour).Truncate(time.Second)
	for role, s := range map[pki.Role]*testNamespace{
		pki.PeerRole: server.newNamespace(t),
		pki.Balancer: {T: t, server: server, name: options.SystemNamespace},
	} {
		machine := pki.Machine{Namespace: s.name, Name: "a", MaxWeight: 1, InviteTime: invited, JoinTime: invited}
		if role == pki.Balancer {
			machine.Provider = "edge"
		}
		// Only the server writes Credentials, and this one's clock is right.
		credential, err := json.Marshal(v1alpha1.Credential{
			TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.SchemeGroupVersion.String(), Kind: "Credential"},
			ObjectMeta: metav1.ObjectMeta{Namespace: s.name, Name: "a", UID: "a"},
			Spec:       v1alpha1.CredentialSpec{Role: v1alpha1.CredentialRole(role), Provider: machine.Provider, InviteTime: metav1.NewMicroTime(invited)},
		})
		must(t, err)
		key := strings.Join([]string{options.New().API.Etcd.StorageConfig.Prefix, v1alpha1.GroupName, "credentials", s.name, "a"}, "/")
		_, err = server.etcd(t).Put(t.Context(), key, string(credential))
		must(t, err)
		holder := s.asCertified(role, machine.Subject())
		must(t, holder.tryApply(machineRecord("a")))

		s.revokeAndAwait(role, "a")
		eventually(t, holder.isToldItIsRevoked)
		must(t, s.peerGone("a")())
		must(t, s.credentialGone("a")())
	}
}

func TestEncryptedRevocationsAreInForceFromTheStart(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "encryption.yaml")
	must(t, os.WriteFile(path, []byte(`
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [revocations.peering.peer-apiserver.io]
  providers: [{aesgcm: {keys: [{name: a, secret: MDEyMzQ1Njc4OWFiY2RlZg==}]}}]
`), 0o600))
	s := newServer(t, func(o *options.Options) { o.API.Etcd.EncryptionProviderConfigFilepath = path }).newNamespace(t)
	viewer := s.asCertified(pki.Viewer, pki.Subject{Name: "a", Client: true})
	s.revokeAndAwait(pki.Viewer, "a")
	eventually(t, viewer.isToldItIsRevoked)
	s.server.restart(t)
	must(t, s.as(pki.KeyPair{Cert: viewer.server.config.CertData, Key: viewer.server.config.KeyData}).isToldItIsRevoked())
}
