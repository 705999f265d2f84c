//go:build linux

package agent

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func kubeconfigText(server, token string) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: c
contexts: [{name: c, context: {cluster: c, user: c, namespace: db}}]
clusters: [{name: c, cluster: {server: %q, insecure-skip-tls-verify: true}}]
users: [{name: c, user: {token: %q}}]
`, server, token)
}

func writeFile(t *testing.T, file, text string) string {
	t.Helper()
	if file == "" {
		file = filepath.Join(t.TempDir(), "file")
	}
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

// configure parses and validates flags. It contacts no server.
func configure(t *testing.T, args string) (*config, error) {
	t.Helper()
	var o options
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	o.addFlags(flags)
	kubeconfig := writeFile(t, "", "\ufeff"+strings.ReplaceAll(kubeconfigText("https://127.0.0.1:1", "a"), "\n", "\r\n"))
	if err := flags.Parse(strings.Fields("--kubeconfig " + kubeconfig + " " + args)); err != nil {
		t.Fatal(err)
	}
	return o.config(t.Context())
}

func TestFlagsDescribeThePeer(t *testing.T) {
	c, err := configure(t, `--name db-1 -n prod --labels app=db,tier= --address 192.0.2.11,2001:db8::11 --port pg=5432 --port dns=53/udp
		--weight 0 --zone a --peer-version 16.4 --provider-id aws:///a/i-1 --node-name n1 --hostname one --lease-duration 1m --delete-after-release 0s`)
	if err != nil {
		t.Fatal(err)
	}
	want := &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "db-1", Labels: map[string]string{"app": "db", "tier": ""}},
		Spec: v1alpha1.PeerEndpointSpec{
			Addresses: []string{"192.0.2.11", "2001:db8::11"},
			Ports:     []v1alpha1.PeerPort{{Name: "pg", Port: 5432}, {Name: "dns", Port: 53, Protocol: "UDP"}},
			Weight:    new(int32(0)), Zone: "a", Version: "16.4", ProviderID: "aws:///a/i-1", NodeName: "n1", Hostname: "one",
			Lease: &v1alpha1.LeasePolicy{DurationSeconds: 60, DeleteAfterReleaseSeconds: new(int32(0))},
		},
	}
	if diff := cmp.Diff(want, c.peer); diff != "" {
		t.Error(diff)
	}
}

func TestAPortIsEnough(t *testing.T) {
	c, err := configure(t, "--port 80")
	if err != nil {
		t.Fatal(err)
	}
	hostname, _ := os.Hostname()
	if c.peer.Name != strings.ToLower(hostname) || c.peer.Namespace != "db" || c.peer.Spec.Weight != nil || c.probe.spec.TCPSocket == nil {
		t.Errorf("got the peer %+v and the check %+v", c.peer, c.probe)
	}
}

func TestMistakesNameTheirFlags(t *testing.T) {
	empty := writeFile(t, "", "")
	for args, wants := range map[string][]string{
		"":                                          {"give a --port, or --probe=none"},
		"--port 80 --probe http:admin":              {`no TCP port named "admin"`},
		"--port 80 --probe http://host/":            {"the host is always the peer's own address"},
		"--port 80 --probe exec":                    {"--probe=exec and --probe-command need each other"},
		"--port 80 --probe-command true":            {"--probe=exec and --probe-command need each other"},
		"--probe exec/bin/true":                     {"give the command with --probe-command"},
		"--port 80 --probe ping":                    {`--probe "ping"`},
		"--port 80 --port 81":                       {"--port: Required value: each port needs a name"},
		"--port 0 --port a=1/icmp":                  {`--port "0"`, `--port: Unsupported value: "ICMP"`},
		"--port 80 --name A_b -n a.b --zone a/b":    {"--name: Invalid", "--namespace: Invalid", "--zone: Invalid"},
		"--port 80 --address db.example":            {"--address: Invalid value"},
		"--port 80 --address 0.0.0.0":               {"not unspecified"},
		"--port 80 --labels app":                    {"is not KEY=VALUE"},
		"--port 80 --labels a=1,a=2":                {"two values"},
		"--port 80 --labels a/b/c=1":                {"--labels: Invalid"},
		"--port 80 --weight 257 --stop-timeout -1s": {"--weight: Invalid", "--stop-timeout must not be negative"},
		"--port 80 --lease-duration 1s":             {"--lease-duration: Invalid"},
		"--port 80 --lease-duration 2500ms":         {"--lease-duration must be whole seconds"},
		"--port 80 --probe-period 1ms --probe-timeout 0s --probe-failure-threshold 0": {"--probe-period", "--probe-timeout", "--probe-failure-threshold"},
		"--port 80 --probe-server-name a":                                             {"need --probe=https"},
		"--port 80 --probe https --probe-ca-file " + empty:                            {"is empty"},
		"--port 80 --probe https --probe-cert-file " + empty:                          {"--probe-cert-file and --probe-key-file"},
		"--port 80 --server 192.0.2.1:6443":                                           {"want a URL such as"},
		"--port 80 --kubeconfig " + empty:                                             {"no server is configured"},
		"--port 80 --labels " + v1alpha1.LabelRole + "=etcd":                          {"only the server may set"},
		"--lease-only --port 80 --weight 2":                                           {"--port has no effect", "--weight has no effect"},
	} {
		_, err := configure(t, "--name a "+args)
		for _, want := range wants {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got error %v, want %q", args, err, want)
			}
		}
	}
}

func TestProbeSyntax(t *testing.T) {
	port := func(text string) *intstr.IntOrString { return new(intstr.Parse(text)) }
	for text, want := range map[string]v1alpha1.Probe{
		"auto:81":             {TCPSocket: &v1alpha1.TCPSocketAction{Port: port("81")}},
		"connect:pg":          {TCPSocket: &v1alpha1.TCPSocketAction{Port: port("pg")}},
		"http":                {HTTPGet: &v1alpha1.HTTPGetAction{Path: "/", Scheme: "HTTP"}},
		"HTTPS:8443/a/b?c=:d": {HTTPGet: &v1alpha1.HTTPGetAction{Port: port("8443"), Path: "/a/b?c=:d", Scheme: "HTTPS"}},
		"grpc/pkg.Service":    {GRPC: &v1alpha1.GRPCAction{Service: "pkg.Service"}},
	} {
		got, err := parseProbe(text)
		if err != nil {
			t.Errorf("%s: %v", text, err)
		} else if diff := cmp.Diff(want, got.spec); diff != "" {
			t.Errorf("%s: %s", text, diff)
		}
	}
}

func FuzzParseProbe(f *testing.F) {
	for _, seed := range []string{"none", "tcp:80", "https:web/a?b", "grpc/s", "http://a/", "http/%zz", "tcp:4294967376"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parseProbe(text)
		if c == nil {
			if (err == nil) != (text == "none") {
				t.Errorf("got no check, and error %v", err)
			}
			return
		}
		if action := c.spec.HTTPGet; action != nil && (action.Path[0] != '/' || strings.ContainsAny(action.Path, " \r\n")) {
			t.Errorf("the path is %q", action.Path)
		}
		if p, err := c.prober(netip.IPv6Loopback(), []v1alpha1.PeerPort{{Name: "web", Port: 80}}); (p == nil) == (err == nil) {
			t.Errorf("got %v and error %v", p, err)
		}
	})
}

func FuzzParsePort(f *testing.F) {
	for _, seed := range []string{"80", "pg=5432/tcp", "=1", "a=b=1", "65536", "1/"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		port, err := parsePort(text)
		if err != nil || strings.TrimSpace(string(port.Protocol)) != string(port.Protocol) {
			return
		}
		again, err := parsePort(fmt.Sprintf("%s=%d/%s", port.Name, port.Port, port.Protocol))
		if err != nil || again != port || port.Port < 1 || port.Port > 65535 {
			t.Errorf("%+v reads back as %+v, %v", port, again, err)
		}
	})
}
