package storage

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

func newCA(t *testing.T, role pki.Role) *pki.CA {
	t.Helper()
	ca, err := pki.NewCA(role, time.Now())
	if err != nil {
		t.Fatal(err)
	}
	return ca
}

func issue(t *testing.T, ca *pki.CA, name, host string) *tls.Certificate {
	t.Helper()
	issued, issueErr := ca.Issue(pki.Subject{Name: name, Hosts: []string{host}, Client: true}, time.Hour)
	pair, err := tls.X509KeyPair(issued.Cert, issued.Key)
	if err := errors.Join(issueErr, err); err != nil {
		t.Fatal(err)
	}
	return &pair
}

func TestClientsTrustOnlyWhatIsNowInTheCAFile(t *testing.T) {
	first, second := newCA(t, "first"), newCA(t, "second")
	own := issue(t, first, "replica", "replica.example")
	for _, test := range []struct {
		name           string
		inFile, issuer *pki.CA
		host           string
		wantRefused    bool
	}{
		{name: "unchanged", inFile: first, issuer: first, host: "127.0.0.1"},
		{name: "not in the file yet", inFile: first, issuer: second, host: "127.0.0.1", wantRefused: true},
		{name: "replaced", inFile: second, issuer: second, host: "127.0.0.1"},
		{name: "withdrawn", inFile: second, issuer: first, host: "127.0.0.1", wantRefused: true},
		{name: "replaced, for another host", inFile: second, issuer: second, host: "other.example", wantRefused: true},
	} {
		t.Run(test.name, func(t *testing.T) {
			member := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				fmt.Fprint(w, r.Proto, " ", r.TLS.PeerCertificates[0].Subject.CommonName)
			}))
			member.TLS = &tls.Config{Certificates: []tls.Certificate{*issue(t, test.issuer, "etcd", test.host)}, ClientAuth: tls.RequireAnyClientCert}
			member.EnableHTTP2, member.Config.ErrorLog = true, log.New(io.Discard, "", 0)
			member.StartTLS()
			defer member.Close()

			file := first
			follower, err := newCAFollower(func() []byte { return file.Cert }, func() *tls.Certificate { return own })
			if err != nil {
				t.Fatal(err)
			}
			config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{*own}}
			config.RootCAs.AppendCertsFromPEM(follower.clientCAs())
			client := &http.Client{Transport: &http.Transport{DialContext: follower.dialer(dialDirect), TLSClientConfig: config, ForceAttemptHTTP2: true}}
			defer client.CloseIdleConnections()

			file = test.inFile
			response, err := client.Get(member.URL)
			if refused := errors.As(err, new(*tls.CertificateVerificationError)); refused != test.wantRefused || !refused && err != nil {
				t.Fatalf("got the error %v; want a refused certificate: %t", err, test.wantRefused)
			}
			if err != nil {
				return
			}
			defer response.Body.Close()
			// etcd takes the user's name from the client certificate.
			if body, _ := io.ReadAll(response.Body); string(body) != "HTTP/2.0 replica" {
				t.Errorf("the member saw %q", body)
			}
		})
	}
}
