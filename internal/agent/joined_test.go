//go:build linux

package agent

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestDefaultStateDir(t *testing.T) {
	for _, test := range []struct {
		root              bool
		state, home, want string
	}{
		{true, "", "/home/sudoer", "/var/lib/peer-agent"},
		{false, "", "/home/anna", "/home/anna/.local/state/peer-agent"},
		{false, "/var/lib", "", "/var/lib/peer-agent"},
		{false, "relative", "", ""},
	} {
		environment := map[string]string{"XDG_STATE_HOME": test.state, "HOME": test.home}
		if got := defaultStateDir(test.root, func(name string) string { return environment[name] }); got != test.want {
			t.Errorf("%+v gave %q", test, got)
		}
	}
}

func TestWhichCredentialsTheAgentUses(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ca, err := pki.NewCA(pki.PeerRole, time.Now())
	must(err)
	servers := []string{"https://127.0.0.1:1"}

	pair, err := ca.Issue(pki.Machine{Namespace: "prod", Name: "joined"}.Subject(), time.Hour)
	must(err)
	joined, err := json.Marshal(map[string]any{
		"version": 1, "key": string(pair.Key), "grant": join.Grant{Certificate: string(pair.Cert), ServerCA: string(ca.Cert), ServerURLs: servers},
	})
	must(err)

	pair, err = ca.Issue(pki.Peer{Namespace: "prod", Name: "issued"}.Subject(), time.Hour)
	must(err)
	issued, admin := filepath.Join(t.TempDir(), "issued"), writeFile(t, "", kubeconfigText(servers[0], "a"))
	must(clientcmd.WriteToFile(clientcmdapi.Config{
		CurrentContext: "c", Contexts: map[string]*clientcmdapi.Context{"c": {Cluster: "c", AuthInfo: "c"}},
		Clusters:  map[string]*clientcmdapi.Cluster{"c": {Server: servers[0]}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{"c": {ClientCertificateData: pair.Cert, ClientKeyData: pair.Key}},
	}, issued))
	token := join.Token{Role: v1alpha1.CredentialRolePeer, Namespace: "invited", Invitation: "a", Secret: "b", CAHash: ca.KeyHash(), ServerURLs: servers}.Encode()

	for name, test := range map[string]struct{ state, kubeconfig, args, want string }{
		"a first start":                    {"", admin, "--name a --join " + token, "machine invited/a"},
		"a later start":                    {string(joined), writeFile(t, "", "{}"), "", "machine prod/joined"},
		"beside kubectl's kubeconfig":      {string(joined), admin, "", "machine prod/joined"},
		"beside a peer's kubeconfig":       {string(joined), issued, "", "kubeconfig prod/issued"},
		"with --kubeconfig":                {string(joined), issued, "--name a --kubeconfig " + admin, "kubeconfig db/a"},
		"after a join that failed":         {`{"version": 1, "joiningKey": "a"}`, admin, "--name a", "kubeconfig db/a"},
		"with nothing":                     {"", writeFile(t, "", "{}"), "", "give --join"},
		"an empty --state-dir":             {"", admin, "--state-dir " + t.TempDir(), "has not joined"},
		"an empty token":                   {"", admin, "--join=", "has not joined"},
		"both":                             {"", admin, "--kubeconfig " + admin + " --join " + token, "do not go with --join"},
		"another namespace than the token": {"", admin, "-n other --join " + token, `the invitation is for "invited"`},
		"a name that is not valid":         {"", admin, "--name A_ --join " + token, "--name: Invalid"},
	} {
		t.Run(name, func(t *testing.T) {
			home := t.TempDir()
			t.Setenv("XDG_STATE_HOME", home)
			t.Setenv("KUBECONFIG", test.kubeconfig)
			if test.state != "" {
				must(os.Mkdir(filepath.Join(home, "peer-agent"), 0o700))
				writeFile(t, filepath.Join(home, "peer-agent", "machine.json"), test.state)
			}
			var o options
			flags := pflag.NewFlagSet("", pflag.ContinueOnError)
			o.addFlags(flags)
			must(flags.Parse(strings.Fields("--port 80 " + test.args)))
			c, err := o.config(t.Context())
			got := "kubeconfig "
			if c.machine != nil {
				got = "machine "
				c.machine.Close()
			}
			if got += c.peer.Namespace + "/" + c.peer.Name; err != nil {
				got = err.Error()
			}
			if !strings.Contains(got, test.want) {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
}
