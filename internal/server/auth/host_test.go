package auth

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net/http"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/authenticatorfactory"
	"k8s.io/apiserver/pkg/authentication/request/headerrequest"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	clocktesting "k8s.io/utils/clock/testing"
)

// testCA counts the verifications against it, and can be replaced.
type testCA struct {
	dynamiccertificates.CAContentProvider
	verifications int
	issue         func(name string, life time.Duration) *x509.Certificate
}

func (ca *testCA) VerifyOptions() (x509.VerifyOptions, bool) {
	ca.verifications++
	return ca.CAContentProvider.VerifyOptions()
}

func newTestCA(t *testing.T, name string) *testCA {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		t.Fatal(err)
	}
	sign := func(template, parent *x509.Certificate) *x509.Certificate {
		der, err := x509.CreateCertificate(rand.Reader, template, parent, public, private)
		if err != nil {
			t.Fatal(err)
		}
		certificate, err := x509.ParseCertificate(der)
		if err != nil {
			t.Fatal(err)
		}
		return certificate
	}
	root := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(24 * time.Hour), IsCA: true, BasicConstraintsValid: true}
	root = sign(root, root)
	content, err := dynamiccertificates.NewStaticCAContent(name, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Raw}))
	if err != nil {
		t.Fatal(err)
	}
	return &testCA{CAContentProvider: content, issue: func(name string, life time.Duration) *x509.Certificate {
		return sign(&x509.Certificate{Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(life)}, root)
	}}
}

type hostFixture struct {
	clients, proxies *testCA
	clock            *clocktesting.FakePassiveClock
	library, ours    authenticator.Request
}

func newHostFixture(t *testing.T) *hostFixture {
	f := &hostFixture{clients: newTestCA(t, "clients"), proxies: newTestCA(t, "proxies"), clock: clocktesting.NewFakePassiveClock(time.Now())}
	frontProxy := &authenticatorfactory.RequestHeaderConfig{
		CAContentProvider:   f.proxies,
		AllowedClientNames:  headerrequest.StaticStringSlice{"aggregator"},
		UsernameHeaders:     headerrequest.StaticStringSlice{"X-Remote-User"},
		UIDHeaders:          headerrequest.StaticStringSlice{"X-Remote-Uid"},
		GroupHeaders:        headerrequest.StaticStringSlice{"X-Remote-Group"},
		ExtraHeaderPrefixes: headerrequest.StaticStringSlice{"X-Remote-Extra-"},
	}
	certificates, _, err := authenticatorfactory.DelegatingAuthenticatorConfig{
		Anonymous: &apiserver.AnonymousAuthConfig{Enabled: true}, ClientCertificateCAContentProvider: f.clients, RequestHeaderConfig: frontProxy,
	}.New()
	if err != nil {
		t.Fatal(err)
	}
	// As in the library, a token counts if no certificate does.
	f.library = authenticator.RequestFunc(func(req *http.Request) (*authenticator.Response, bool, error) {
		response, ok, err := certificates.AuthenticateRequest(req)
		if token := req.Header.Get("Authorization"); token != "" && (!ok || response.User.GetName() == user.Anonymous) {
			return &authenticator.Response{User: &user.DefaultInfo{Name: token}}, true, nil
		}
		return response, ok, err
	})
	f.ours = hostUsers(f.library, frontProxy, f.clock)
	return f
}

func userOf(a authenticator.Request, certificate *x509.Certificate, header http.Header) user.Info {
	req := &http.Request{Header: header.Clone(), TLS: &tls.ConnectionState{}}
	if certificate != nil {
		req.TLS.PeerCertificates = []*x509.Certificate{certificate}
	}
	if response, ok, _ := a.AuthenticateRequest(req); ok {
		return response.User
	}
	return nil
}

func TestCachingDoesNotChangeWhoAHostClusterUserIs(t *testing.T) {
	f := newHostFixture(t)
	certificates := map[string]*x509.Certificate{
		"none":                   nil,
		"client":                 f.clients.issue("client", time.Hour),
		"client named as proxy":  f.clients.issue("aggregator", time.Hour),
		"client with no name":    f.clients.issue("", time.Hour),
		"expired client":         f.clients.issue("client", -time.Hour),
		"proxy":                  f.proxies.issue("aggregator", time.Hour),
		"proxy of another name":  f.proxies.issue("other", time.Hour),
		"expired proxy":          f.proxies.issue("aggregator", -time.Hour),
		"proxy from an impostor": newTestCA(t, "proxies").issue("aggregator", time.Hour),
	}
	headers := []http.Header{
		{"Authorization": {"token"}},
		{"X-Remote-User": {"one"}, "X-Remote-Group": {"a", "b"}, "X-Remote-Uid": {"1"}, "X-Remote-Extra-Key": {"value"}},
		{"X-Remote-User": {"two"}, "Authorization": {"token"}},
		{"X-Remote-Group": {"system:masters"}},
		{},
	}
	for range 2 {
		for name, certificate := range certificates {
			for _, header := range headers {
				if diff := cmp.Diff(userOf(f.library, certificate, header), userOf(f.ours, certificate, header)); diff != "" {
					t.Errorf("%s with %v (-library +ours):\n%s", name, header, diff)
				}
			}
		}
	}
}

func TestHostCertificatesAreRememberedBriefly(t *testing.T) {
	for name, header := range map[string]http.Header{"client": {}, "aggregator": {"X-Remote-User": {"one"}}} {
		t.Run(name, func(t *testing.T) {
			f := newHostFixture(t)
			ca := map[string]*testCA{"client": f.clients, "aggregator": f.proxies}[name]
			certificate := ca.issue(name, time.Hour)
			use := func(at time.Time, verifications int) {
				t.Helper()
				f.clock.SetTime(at)
				if info := userOf(f.ours, certificate, header); info == nil || ca.verifications != verifications {
					t.Fatalf("the user is %v after %d verifications, want %d", info, ca.verifications, verifications)
				}
			}
			start := f.clock.Now()
			use(start, 1)
			use(start.Add(hostCertificateTTL), 1)
			use(start.Add(hostCertificateTTL+time.Nanosecond), 2)

			trusted := ca.CAContentProvider
			ca.CAContentProvider = newTestCA(t, "successor")
			f.clock.SetTime(f.clock.Now().Add(hostCertificateTTL + time.Nanosecond))
			if info := userOf(f.ours, certificate, header); info != nil {
				t.Errorf("a certificate of a replaced CA is still %v", info)
			}

			ca.CAContentProvider, ca.verifications = trusted, 0
			use(certificate.NotAfter.Add(-time.Second), 1)
			use(certificate.NotAfter.Add(time.Second), 2)
		})
	}
}
