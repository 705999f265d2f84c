package peerproxy

import (
	"crypto/tls"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

func TestOnlyReplicasVouchForUsers(t *testing.T) {
	c := newCluster(t)
	server := c.start("new", dogs)
	for name, test := range map[string]struct {
		role pki.Role
		name string
		want int
	}{
		"no certificate":      {want: http.StatusUnauthorized},
		"another CA":          {pki.Admin, "replica", http.StatusUnauthorized},
		"another common name": {pki.Replica, "node", http.StatusUnauthorized},
		"a replica":           {pki.Replica, "replica", http.StatusOK},
	} {
		var certificate tls.Certificate
		if test.role != "" {
			pair := issue(t, c.cas[test.role], pki.Subject{Name: test.name, Client: true})
			var err error
			certificate, err = tls.X509KeyPair(pair.Cert, pair.Key)
			must(t, err)
		}
		request := server.request("", dogsPath, nil, userHeader, encodeUser(&user.DefaultInfo{Name: "root"}))
		if got := server.do(request, certificate); got.code != http.StatusUnauthorized {
			t.Errorf("%s, dialling as an aggregator does: got %d", name, got.code)
		}
		client := server.httpClient(certificate)
		config := client.Transport.(*http.Transport).TLSClientConfig
		config.ServerName, config.InsecureSkipVerify = serverName, true // Only the client's certificate is under test.
		response, err := client.Do(request)
		must(t, err)
		_ = response.Body.Close()
		if response.StatusCode != test.want {
			t.Errorf("%s: got %d, want %d", name, response.StatusCode, test.want)
		}
	}
}

func TestClientHeadersDoNotChangeTheReroutedUser(t *testing.T) {
	c := newCluster(t)
	c.start("new", dogs)
	old := c.start("old", cats)
	// A header that Connection names is dropped by a proxy, which would leave no user at all.
	got := decode[echo](t, old.get(dogsPath, "X-Remote-User", "root", "Connection", userHeader, "Impersonate-User", "bob"))
	if got.User.Name != "bob" || got.User.UID != "" {
		t.Errorf("got the user %+v, want the one impersonated at the first replica", got.User)
	}
}

func TestOnlyLabelledPeersAreDialled(t *testing.T) {
	c := newCluster(t)
	address, dials := hangUp(t)
	unlabelled, elsewhere := peerAt("unlabelled", address, dogs), peerAt("elsewhere", address, dogs)
	unlabelled.Labels, elsewhere.Namespace = nil, "other"
	c.publish(unlabelled, true)
	c.publish(elsewhere, true)
	if got := c.start("old", cats).get(dogsPath); got.code != http.StatusNotFound || dials.Load() != 0 {
		t.Errorf("got %d after %d dials, want 404 and none", got.code, dials.Load())
	}
}

func TestCertificatesAreVerifiedAndReloaded(t *testing.T) {
	c := newCluster(t)
	newer := c.start("new", dogs)
	old := c.start("old", cats)
	old.await(dogsPath, http.StatusOK)

	next := newCAs(t)[pki.Replica]
	rotate := func(s *testServer, want int) {
		t.Helper()
		// Written again at each poll, since the server's watch on the files starts in the background.
		eventually(t, func() error {
			s.writeCertificates(next, "replica")
			time.Sleep(50 * time.Millisecond)
			if got := old.get(dogsPath); got.code != want || want != http.StatusOK && !strings.Contains(got.body, "unknown authority") {
				return errors.New(got.body)
			}
			return nil
		})
	}
	rotate(old, http.StatusServiceUnavailable)
	rotate(newer, http.StatusOK)
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	c := newCluster(t)
	s := c.serve("self", cats)
	withPair := func(role pki.Role, subject pki.Subject) func(*Config) {
		return func(config *Config) {
			pair := issue(t, c.cas[role], subject)
			config.CertFile = t.TempDir() + "/pair"
			config.KeyFile = config.CertFile
			must(t, atomicfile.Write(config.CertFile, append(pair.Cert, pair.Key...), 0o600))
		}
	}
	for want, change := range map[string]func(*Config){
		"Client is required":     func(c *Config) { c.Client = nil },
		"a namespace and a name": func(c *Config) { c.Self = nil },
		"needs the labels":       func(c *Config) { c.Self.Labels = nil },
		"the labels of Self":     func(c *Config) { c.Self.Labels["role"] = "not valid" },
		"needs spec.apis":        func(c *Config) { c.Self.Spec.APIs = nil },
		"are all required":       func(c *Config) { c.KeyFile = "" },
		"CA in /absent":          func(c *Config) { c.CAFile = "/absent" },
		"key in /absent":         func(c *Config) { c.KeyFile = "/absent" },
		"needs a common name":    withPair(pki.Replica, pki.Subject{Client: true}),
		"unknown authority":      withPair(pki.Admin, pki.Subject{Name: "replica", Client: true}),
		"incompatible key usage": withPair(pki.Replica, pki.Subject{Name: "replica", Hosts: []string{"replica"}}),
	} {
		config := s.config
		config.Self = config.Self.DeepCopy()
		change(&config)
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func FuzzUserSurvivesTheHop(f *testing.F) {
	f.Add("alice", "uid", "group", "Key/%41", "a\r\nb\xff")
	f.Fuzz(func(t *testing.T, name, uid, group, key, value string) {
		_, _ = decodeUser(name)
		want := user.DefaultInfo{Name: name, UID: uid, Groups: []string{group}, Extra: map[string][]string{key: {value}}}
		got, err := decodeUser(encodeUser(&want))
		must(t, err)
		if diff := cmp.Diff(want, got.DefaultInfo); diff != "" {
			t.Error(diff)
		}
	})
}
