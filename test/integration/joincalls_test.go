package integration

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

// joinCalls makes the calls to join and renew by hand, so that a test sees each answer and can send what no program would.
type joinCalls struct{ *testNamespace }

// joiner is a machine. It has a certificate once it has joined.
type joiner struct {
	name  string
	key   crypto.Signer
	grant join.Grant
	cert  *x509.Certificate
}

func (c joinCalls) api() peeringclient.PeeringV1alpha1Interface {
	return c.server.client.PeeringV1alpha1()
}

func (c joinCalls) newJoiner(name string) *joiner {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(c.T, err)
	return &joiner{name: name, key: key}
}

// newToken makes an invitation, for peers unless spec says otherwise. It returns a request that lacks only the name and the key.
func (c joinCalls) newToken(spec v1alpha1.InvitationSpec) join.Request {
	c.Helper()
	secret := join.NewSecret()
	if spec.SecretHash = join.HashSecret(secret); spec.Role == "" {
		spec.Role = v1alpha1.CredentialRolePeer
	}
	created, err := c.api().Invitations(c.name).Create(c.Context(), &v1alpha1.Invitation{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}, Spec: spec}, metav1.CreateOptions{})
	must(c.T, err)
	return join.Request{Role: spec.Role, Namespace: c.name, Invitation: created.Name, Secret: secret}
}

func (c joinCalls) join(token join.Request, m *joiner) (err error) {
	if token.Name = m.name; token.CSR == nil {
		if token.CSR, err = x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, m.key); err != nil {
			return err
		}
	}
	body, err := json.Marshal(token)
	if err != nil {
		return err
	}
	return c.post(join.PathJoin, body, nil, m)
}

// joined returns a new machine that has joined.
func (c joinCalls) joined(token join.Request, name string) *joiner {
	c.Helper()
	m := c.newJoiner(name)
	must(c.T, c.join(token, m))
	return m
}

func (c joinCalls) renew(m *joiner) error {
	return c.post(join.PathRenew, nil, &tls.Certificate{Certificate: [][]byte{m.cert.Raw}, PrivateKey: m.key}, m)
}

// post gives m the certificate in the answer.
func (c joinCalls) post(path string, body []byte, cert *tls.Certificate, m *joiner) error {
	roots, err := certutil.NewPool(pki.CertPath(datadir.PKI(c.server.dir), pki.Serving))
	if err != nil {
		return err
	}
	config := &tls.Config{ServerName: join.ServerName, RootCAs: roots}
	if cert != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
	}
	client := &http.Client{Timeout: waitTimeout, Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	response, err := client.Post(c.server.config.Host+path, "application/json", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		var refusal apierrors.StatusError
		if err := json.NewDecoder(response.Body).Decode(&refusal.ErrStatus); err != nil {
			return fmt.Errorf("%s: %w", response.Status, err)
		}
		return &refusal
	}
	m.grant = join.Grant{} // A copy of m may share its URLs.
	if err := json.NewDecoder(response.Body).Decode(&m.grant); err != nil {
		return err
	}
	certs, err := certutil.ParseCertsPEM([]byte(m.grant.Certificate))
	if err == nil {
		m.cert = certs[0]
	}
	return err
}

// endedAgo returns a peer with a certificate like its own, but past its end.
func (c joinCalls) endedAgo(m *joiner, ago time.Duration) *joiner {
	dir := datadir.PKI(c.server.dir)
	ca, err := pki.Load(dir, pki.PeerRole)
	must(c.T, err)
	signer, err := tls.X509KeyPair(ca.Cert, ca.Key)
	must(c.T, err)
	template := *m.cert
	template.NotBefore, template.NotAfter = time.Now().Add(-ago-24*time.Hour), time.Now().Add(-ago)
	der, err := x509.CreateCertificate(rand.Reader, &template, signer.Leaf, m.key.Public(), signer.PrivateKey)
	must(c.T, err)
	cert, err := x509.ParseCertificate(der)
	must(c.T, err)
	return &joiner{name: m.name, key: m.key, cert: cert}
}

func (c joinCalls) caPEM(role pki.Role) string {
	pem, err := os.ReadFile(pki.CertPath(datadir.PKI(c.server.dir), role))
	must(c.T, err)
	return string(pem)
}

func (c joinCalls) credential(name string) *v1alpha1.Credential {
	c.Helper()
	credential, err := c.api().Credentials(c.name).Get(c.Context(), name, metav1.GetOptions{})
	must(c.T, err)
	return credential
}

func (c joinCalls) deleteCredential(name string) {
	c.Helper()
	must(c.T, c.api().Credentials(c.name).Delete(c.Context(), name, metav1.DeleteOptions{}))
}

// wantUsed also checks that no use is left pending.
func (c joinCalls) wantUsed(token join.Request, want int32) {
	c.Helper()
	invitation, err := c.api().Invitations(c.name).Get(c.Context(), token.Invitation, metav1.GetOptions{})
	must(c.T, err)
	if status := invitation.Status; status.Used != want || len(status.Pending) > 0 {
		c.Errorf("%d uses are taken and %v pending, want %d and none", status.Used, status.Pending, want)
	}
}

func (c joinCalls) wantRefusal(err error, reason metav1.StatusReason, parts ...string) {
	c.Helper()
	if got := apierrors.ReasonForError(err); got != reason {
		c.Fatalf("got the reason %q (%v), want %s", got, err, reason)
	}
	wantError(c.T, err, nil, parts...)
}
