package integration

import (
	"bytes"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/joining"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestJoiningGivesACertificateWithTheInvitationsLimits(t *testing.T) {
	t.Parallel()
	c := joinCalls{shared.newNamespace(t)}
	token := c.newToken(v1alpha1.InvitationSpec{Limits: v1alpha1.PeerLimits{Labels: map[string]string{"app": "db"}, CIDRs: []string{"192.0.2.0/24"}, MaxWeight: 7}})
	m := c.joined(token, "db-1.example.com")

	stored := c.credential(m.name)
	want := pki.Machine{
		Namespace: c.name, Name: m.name, Labels: map[string]string{"app": "db"}, CIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}, MaxWeight: 7,
		Invitation: token.Invitation, InviteTime: stored.Spec.InviteTime.Time, JoinTime: stored.Spec.JoinTime.Time,
	}
	check := func(step string) {
		got, err := pki.MachineOf(m.cert)
		if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Prefix{})); err != nil || diff != "" {
			t.Errorf("after %s: error %v, (-want +got):\n%s", step, err, diff)
		}
		now := c.credential(m.name)
		if diff := cmp.Diff(stored.Spec, now.Spec); diff != "" || now.Spec.KeyHash != pki.KeyHash(m.cert.RawSubjectPublicKeyInfo) {
			t.Errorf("after %s, the Credential has the key %s, and (-want +got):\n%s", step, now.Spec.KeyHash, diff)
		}
		if end := now.Status.ExpirationTime; !end.Time.Equal(m.cert.NotAfter) || time.Until(end.Time).Round(time.Hour) != 24*time.Hour {
			t.Errorf("after %s, the certificate ends at %v and the Credential says %v", step, m.cert.NotAfter, end)
		}
		if m.grant.ServerCA != c.caPEM(pki.Serving) || m.grant.ReplicaCA != "" || len(m.grant.ServerURLs) == 0 {
			t.Errorf("after %s, the grant is %+v", step, m.grant)
		}
	}
	check("joining")
	must(t, c.join(token, m))
	check("joining again, with the token used up")
	time.Sleep(time.Until(pki.IssueTime(m.cert).Add(time.Second))) // So that the next one ends later.
	must(t, c.renew(m))
	check("renewing")
	c.deleteCredential(m.name)
	must(t, c.renew(m))
	check("renewing with no Credential")
	c.wantUsed(token, 1)
}

func TestJoiningTellsOnlyTheSecretsHolderWhatIsWrong(t *testing.T) {
	t.Parallel()
	c := joinCalls{shared.newNamespace(t)}
	brief := c.newToken(v1alpha1.InvitationSpec{TTLSeconds: 1})
	spent, open := c.newToken(v1alpha1.InvitationSpec{}), c.newToken(v1alpha1.InvitationSpec{Uses: 5, NamePrefix: "web"})
	c.joined(spent, "web-joined")
	c.addPeer("web-declared")
	otherRole, deleted := open, c.newToken(v1alpha1.InvitationSpec{})
	otherRole.Role = v1alpha1.CredentialRoleBalancer
	must(t, c.api().Invitations(c.name).Delete(t.Context(), deleted.Invitation, metav1.DeleteOptions{}))
	unknown := c.join(deleted, c.newJoiner("web-1"))
	c.wantRefusal(unknown, join.ReasonUnknownToken)
	invitation, err := c.api().Invitations(c.name).Get(t.Context(), brief.Invitation, metav1.GetOptions{})
	must(t, err)
	time.Sleep(time.Until(invitation.Status.ExpirationTime.Time))

	for _, tc := range []struct {
		token  join.Request
		name   string
		reason metav1.StatusReason
		says   string
	}{
		{brief, "web-1", join.ReasonTokenExpired, "expired at"},
		{spent, "web-1", join.ReasonTokenUsedUp, "used up"},
		{spent, "web-declared", join.ReasonTokenUsedUp, "used up"},
		{otherRole, "web-1", join.ReasonWrongRole, "peer-agent"},
		{open, "db-1", join.ReasonNameNotAllowed, `start with "web"`},
		{open, "web/../x", join.ReasonNameNotAllowed, "not valid"},
		{open, "", join.ReasonNameNotAllowed, "not valid"},
		{open, "web-joined", join.ReasonNameTaken, "kubectl peering revoke -n " + c.name + " web-joined"},
		{open, "web-declared", join.ReasonNameTaken, "kubectl delete peerendpoint -n " + c.name + " web-declared"},
	} {
		var guess sync.WaitGroup
		guess.Go(func() {
			wrong := tc.token
			wrong.Secret = join.HashSecret(wrong.Secret) // Whoever can read the Invitation has this.
			if got := c.join(wrong, c.newJoiner(tc.name)); !cmp.Equal(got, unknown) {
				t.Errorf("with a wrong secret got %v, want the same as for no invitation", got)
			}
		})
		err := c.join(tc.token, c.newJoiner(tc.name))
		guess.Wait()
		c.wantRefusal(err, tc.reason, tc.says)
	}
	c.wantUsed(open, 0)
	c.wantUsed(brief, 0)
}

func TestJoiningRefusesBadRequestsAndWeakKeys(t *testing.T) {
	t.Parallel()
	c := joinCalls{shared.newNamespace(t)}
	token := c.newToken(v1alpha1.InvitationSpec{Uses: 10})
	withKey := func(name string, key crypto.Signer) *joiner { return &joiner{name: name, key: key} }
	p224, err1 := ecdsa.GenerateKey(elliptic.P224(), rand.Reader)
	p384, err2 := ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	rsa1024, err3 := rsa.GenerateKey(rand.Reader, 1024)
	rsa2048, err4 := rsa.GenerateKey(rand.Reader, 2048)
	_, edwards, err5 := ed25519.GenerateKey(rand.Reader)
	forged, err6 := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, p384)
	must(t, errors.Join(err1, err2, err3, err4, err5, err6))

	for _, m := range []*joiner{withKey("p384", p384), withKey("rsa", rsa2048), withKey("edwards", edwards)} {
		must(t, c.join(token, m))
		must(t, c.renew(m))
	}
	c.wantRefusal(c.join(token, withKey("weak", p224)), metav1.StatusReasonBadRequest, "the key must be")
	c.wantRefusal(c.join(token, withKey("weak", rsa1024)), metav1.StatusReasonBadRequest, "the key must be")
	forged[len(forged)-1]++
	token.CSR = forged
	c.wantRefusal(c.join(token, c.newJoiner("forged")), metav1.StatusReasonBadRequest, "not signed")
	token.CSR = []byte("x")
	c.wantRefusal(c.join(token, c.newJoiner("garbled")), metav1.StatusReasonBadRequest, "DER")
	c.wantUsed(token, 3)

	token.Invitation = "../" + c.name + "/" + token.Invitation
	c.wantRefusal(c.join(token, c.newJoiner("a")), join.ReasonUnknownToken)
	c.wantRefusal(c.post(join.PathJoin, []byte("{"), nil, nil), metav1.StatusReasonBadRequest, "JSON")
	c.wantRefusal(c.post(join.PathJoin, bytes.Repeat([]byte(" "), 9<<10), nil, nil), metav1.StatusReasonRequestEntityTooLarge)
	c.wantRefusal(c.post(join.PathRenew, nil, nil, nil), metav1.StatusReasonUnauthorized)
}

func TestJoiningMachinesThatRaceTakeOneUseForEachName(t *testing.T) {
	t.Parallel()
	const names = 40
	c := joinCalls{shared.newNamespace(t)}
	tokens := []join.Request{c.newToken(v1alpha1.InvitationSpec{Uses: names}), c.newToken(v1alpha1.InvitationSpec{Uses: names})}
	var racers sync.WaitGroup
	var winners [2]atomic.Int32
	for i := range 4 * names {
		m := c.newJoiner(fmt.Sprint("m-", i/4))
		racers.Go(func() {
			err := c.join(tokens[i%2], m)
			if reason := apierrors.ReasonForError(err); err == nil {
				winners[i%2].Add(1)
			} else if reason != join.ReasonNameTaken && reason != join.ReasonTokenUsedUp {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	if got := winners[0].Load() + winners[1].Load(); got != names {
		t.Errorf("%d machines joined under %d names", got, names)
	}
	c.wantUsed(tokens[0], winners[0].Load())
	c.wantUsed(tokens[1], winners[1].Load())
}

func TestJoiningWithANewTokenAndTheSameKeyTakesItsLimits(t *testing.T) {
	t.Parallel()
	c := joinCalls{shared.newNamespace(t)}
	m := c.joined(c.newToken(v1alpha1.InvitationSpec{Limits: v1alpha1.PeerLimits{MaxWeight: 9}}), "a")
	before, second := *m, c.newToken(v1alpha1.InvitationSpec{})
	must(t, c.join(second, m))
	c.wantUsed(second, 1)
	c.wantRefusal(c.renew(&before), join.ReasonNotRenewable, "later join")
	if got := c.credential("a").Spec.Limits.MaxWeight; got != 1 {
		t.Errorf("the weight is limited to %d, want 1", got)
	}
}

func TestJoiningAfterARevocationNeedsANewToken(t *testing.T) {
	t.Parallel()
	c := joinCalls{shared.newNamespace(t)}
	old := c.newToken(v1alpha1.InvitationSpec{Uses: 5})
	m := c.joined(old, "a")
	c.addPeer("a")
	_, err := c.api().Revocations().Create(t.Context(), &v1alpha1.Revocation{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}, Spec: v1alpha1.RevocationSpec{Role: v1alpha1.CredentialRolePeer, Namespace: c.name, Name: "a"},
	}, metav1.CreateOptions{})
	must(t, err)
	eventually(t, func() error {
		if err := c.renew(m); apierrors.ReasonForError(err) != join.ReasonRevoked {
			return fmt.Errorf("a renewal got: %w", err)
		}
		return nil
	})
	successor, fresh := c.newJoiner("a"), c.newToken(v1alpha1.InvitationSpec{})
	c.wantRefusal(c.join(old, m), join.ReasonRevoked)
	c.wantRefusal(c.join(old, successor), join.ReasonRevoked)
	c.joined(old, "b")
	eventually(t, func() error {
		err := c.join(fresh, successor)
		if !apierrors.IsServiceUnavailable(err) {
			must(t, err)
		}
		return err
	})
	must(t, c.renew(successor))
	c.wantRefusal(c.renew(m), join.ReasonRevoked)
	c.wantUsed(fresh, 1)
}

func TestJoiningStopsAtSixteenHostsOfAProvider(t *testing.T) {
	t.Parallel()
	c := joinCalls{&testNamespace{T: t, server: newServer(t, nil), name: options.SystemNamespace}}
	forProvider := func(name string) join.Request {
		return c.newToken(v1alpha1.InvitationSpec{Role: v1alpha1.CredentialRoleBalancer, Provider: name, Uses: 30})
	}
	token := forProvider("edge")
	first := c.joined(token, "first")
	must(t, c.renew(first))
	must(t, first.cert.VerifyHostname(pki.BalancerServerName("edge", "first")))
	if first.grant.ReplicaCA != c.caPEM(pki.Replica) || !strings.Contains(first.cert.Issuer.CommonName, "balancer") {
		t.Errorf("the certificate is from %s, and the replicas' CA is %q", first.cert.Issuer, first.grant.ReplicaCA)
	}
	c.wantRefusal(c.join(token, c.newJoiner("lb.example.com")), join.ReasonNameNotAllowed)

	var hosts sync.WaitGroup
	for i := range 20 {
		hosts.Go(func() { _ = c.join(token, c.newJoiner(fmt.Sprint("lb-", i))) })
	}
	hosts.Wait()
	c.wantUsed(token, 16)
	c.wantRefusal(c.join(forProvider("edge"), c.newJoiner("late")), metav1.StatusReasonInvalid, "16 hosts")
	must(t, c.join(token, first))
	other := forProvider("other")
	c.joined(other, "late")
	c.wantRefusal(c.join(other, first), join.ReasonNameTaken, "--role balancer")
}

func TestJoiningGoesOnDuringAFloodOfGuesses(t *testing.T) {
	t.Parallel()
	c := joinCalls{newServer(t, nil).newNamespace(t)}
	token := c.newToken(v1alpha1.InvitationSpec{Uses: 10})
	m := c.joined(token, "first")
	guess, err := json.Marshal(join.Request{Namespace: token.Namespace, Invitation: token.Invitation, Secret: "wrong"})
	must(t, err)
	// Over HTTP/1.1 the guessers keep their connections, or the queue for handshakes would hold them back first.
	config := rest.AnonymousClientConfig(c.server.config)
	tlsConfig, err := rest.TLSConfigFor(config)
	must(t, err)
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: tlsConfig, MaxIdleConnsPerHost: 80}}
	defer client.CloseIdleConnections()
	var flood sync.WaitGroup
	defer flood.Wait()
	var limited, done atomic.Bool
	defer done.Store(true)
	for range 80 {
		flood.Go(func() {
			for tries := 0; tries < 100 && !done.Load(); tries++ {
				if response, err := client.Post(config.Host+join.PathJoin, "application/json", bytes.NewReader(guess)); err == nil {
					limited.CompareAndSwap(false, response.StatusCode == http.StatusTooManyRequests)
					_, _ = io.Copy(io.Discard, response.Body)
					_ = response.Body.Close()
				}
			}
		})
	}
	eventually(t, func() error {
		if !limited.Load() {
			return errors.New("no guess was limited")
		}
		return nil
	})
	for i := range 5 {
		c.joined(token, fmt.Sprint("honest-", i))
		must(t, c.renew(m))
	}
}

func TestJoiningClosesAStrangersHTTP2Connection(t *testing.T) {
	t.Parallel()
	for _, path := range []string{join.PathJoin, join.PathRenew} {
		config := rest.AnonymousClientConfig(shared.config)
		var dials atomic.Int32
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			dials.Add(1)
			return new(net.Dialer).DialContext(ctx, network, address)
		}
		client, err := rest.HTTPClientFor(config)
		must(t, err)
		for range 3 {
			response, err := client.Post(config.Host+path, "application/json", strings.NewReader("{}"))
			must(t, err)
			_, _ = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
			if response.ProtoMajor != 2 || response.StatusCode == http.StatusOK {
				t.Fatalf("%s: got %s over %s", path, response.Status, response.Proto)
			}
		}
		if dials.Load() == 1 {
			t.Errorf("%s: one connection carried three refused requests", path)
		}
	}
}

func TestJoiningRefusesAReplicasNameAndTakesNoUse(t *testing.T) {
	t.Parallel()
	c := joinCalls{&testNamespace{T: t, server: shared, name: options.SystemNamespace}}
	for _, spec := range []v1alpha1.InvitationSpec{{}, {Role: v1alpha1.CredentialRoleBalancer, Provider: "reserved"}} {
		token := c.newToken(spec)
		c.wantRefusal(c.join(token, c.newJoiner("peer-apiserver-1")), join.ReasonNameNotAllowed, "reserved for replicas")
		c.wantUsed(token, 0)
	}
}

func TestRenewalGoesByTheCertificateAndTheLaterJoin(t *testing.T) {
	t.Parallel()
	const day = 24 * time.Hour
	c := joinCalls{shared.newNamespace(t)}
	token := c.newToken(v1alpha1.InvitationSpec{Uses: 2})
	earlier := c.joined(token, "a")
	must(t, c.renew(c.endedAgo(earlier, 29*day)))
	c.wantRefusal(c.renew(c.endedAgo(earlier, 31*day)), join.ReasonNotRenewable, "over 30 days ago")

	c.deleteCredential("a")
	c.wantRefusal(c.renew(c.endedAgo(earlier, time.Minute)), join.ReasonNotRenewable, "no Credential")
	later := c.joined(token, "a")
	c.wantRefusal(c.renew(earlier), join.ReasonNotRenewable, "later join")
	// The advice for a long absence would take the later machine out.
	c.wantRefusal(c.renew(c.endedAgo(earlier, 31*day)), join.ReasonNotRenewable, "later join")

	// A restore can bring back the earlier holder too.
	for _, m := range []*joiner{later, c.endedAgo(later, day)} {
		c.deleteCredential("a")
		must(t, c.renew(earlier))
		must(t, c.renew(m))
		c.wantRefusal(c.renew(earlier), join.ReasonNotRenewable, "later join")
	}
}

func TestRenewalNeedsAJoinedMachinesCertificate(t *testing.T) {
	t.Parallel()
	c := joinCalls{shared.newNamespace(t)}
	m := c.joined(c.newToken(v1alpha1.InvitationSpec{}), "a")
	machine, err := pki.MachineOf(m.cert)
	must(t, err)
	peerCA, err1 := pki.Load(datadir.PKI(shared.dir), pki.PeerRole)
	adminCA, err2 := pki.Load(datadir.PKI(shared.dir), pki.Admin)
	namesake, err3 := pki.NewCA(pki.PeerRole, time.Now())
	must(t, errors.Join(err1, err2, err3))
	renewWith := func(ca *pki.CA, subject pki.Subject) error {
		signed, err := ca.Certify(subject, m.key.Public(), time.Hour)
		must(t, err)
		certs, err := certutil.ParseCertsPEM(signed)
		must(t, err)
		return c.renew(&joiner{key: m.key, cert: certs[0]})
	}
	c.wantRefusal(renewWith(peerCA, pki.Peer{Namespace: c.name, Name: "a"}.Subject()), join.ReasonNotRenewable, "got by joining")
	c.wantRefusal(renewWith(adminCA, machine.Subject()), metav1.StatusReasonUnauthorized)
	c.wantRefusal(renewWith(namesake, machine.Subject()), metav1.StatusReasonUnauthorized)

	// One key gets only its share.
	var burst sync.WaitGroup
	var limited atomic.Int32
	for range 60 {
		clone := *m
		burst.Go(func() {
			if apierrors.IsTooManyRequests(c.renew(&clone)) {
				limited.Add(1)
			}
		})
	}
	if burst.Wait(); limited.Load() == 0 {
		t.Error("no renewal of 60 at once was limited")
	}
}

func TestJoiningHasAFreshCertificateOfItsOwnBesideTLSCertFile(t *testing.T) {
	t.Parallel()
	cert, key, err := certutil.GenerateSelfSignedCertKey("127.0.0.1", nil, []string{join.ServerName})
	must(t, err)
	file := filepath.Join(t.TempDir(), "tls.pem")
	must(t, os.WriteFile(file, append(cert, key...), 0o600))
	c := joinCalls{newServer(t, func(o *options.Options) {
		o.API.SecureServing.ServerCert.CertKey, o.CertificateLifetime = genericoptions.CertKey{CertFile: file, KeyFile: file}, 30*time.Second
	}).newNamespace(t)}
	c.joined(c.newToken(v1alpha1.InvitationSpec{}), "a")

	ca, err := pki.Load(datadir.PKI(c.server.dir), pki.Serving)
	must(t, err)
	served := func() *x509.Certificate {
		conn, err := tls.Dial("tcp", strings.TrimPrefix(c.server.config.Host, "https://"), &tls.Config{ServerName: join.ServerName, RootCAs: ca.Pool()})
		must(t, err)
		defer conn.Close()
		chain := conn.ConnectionState().PeerCertificates
		if len(chain) != 2 || pki.KeyHash(chain[1].RawSubjectPublicKeyInfo) != ca.KeyHash() {
			t.Fatalf("the chain has %d certificates, and must end with the CA's", len(chain))
		}
		return chain[0]
	}
	first := served()
	eventually(t, func() error {
		if !served().NotAfter.After(first.NotAfter) {
			return errors.New("the certificate was not renewed")
		}
		return nil
	})
}

func TestJoiningLeavesNothingBehindForEver(t *testing.T) {
	t.Parallel()
	const day = 24 * time.Hour
	c := joinCalls{newServer(t, nil).newNamespace(t)}
	token := c.newToken(v1alpha1.InvitationSpec{})
	c.joined(token, "a")
	for _, step := range []struct {
		after                  time.Duration
		invitation, credential bool
	}{{6 * day, true, true}, {8 * day, false, true}, {90 * day, false, true}, {92 * day, false, false}} {
		must(t, joining.Cleaner{Client: c.server.client}.Clean(t.Context(), time.Now().Add(step.after)))
		_, invitationErr := c.api().Invitations(c.name).Get(t.Context(), token.Invitation, metav1.GetOptions{})
		_, credentialErr := c.api().Credentials(c.name).Get(t.Context(), "a", metav1.GetOptions{})
		if apierrors.IsNotFound(invitationErr) == step.invitation || apierrors.IsNotFound(credentialErr) == step.credential {
			t.Errorf("%+v: reading the Invitation gives %v, and the Credential %v", step, invitationErr, credentialErr)
		}
	}
}
