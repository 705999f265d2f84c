//go:build e2e

package framework

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// allowedPeers covers every address that the tests can listen on.
const allowedPeers = "127.0.0.0/8,::1/128,192.0.2.0/24,198.51.100.0/24,203.0.113.0/24,2001:db8::/32"

// ServerOptions describes a peer-apiserver. The zero value is a standalone one on
// loopback with embedded etcd.
type ServerOptions struct {
	// Kube, if set, is the host cluster that aggregates the server.
	Kube *KubeAPIServer
	// Etcd replaces the embedded etcd.
	Etcd *Etcd
	// Join makes this another replica of the given server, sharing its Kube, Etcd and CAs.
	Join *Server
	// Invitation is a line that "kubectl peering invite replica" has printed. The server runs it, and finds its own
	// address unless Address is set.
	Invitation string
	// Address defaults to that of Host, or else to loopback.
	Address string
	// Port defaults to a free one.
	Port int
	// Host is the machine that it runs on. Nil is the tests' own network namespace.
	Host *Host
	// ProviderConfig is the content of the --provider-config file, without its apiVersion and kind.
	ProviderConfig string
	// Flags, as --name=value, are added to the default flags and override those with the same name.
	Flags []string
	// Env is added to the environment, as NAME=value.
	Env []string
	// DataDir defaults to a new directory.
	DataDir string
	// Path defaults to bin/peer-apiserver.
	Path string
}

// Server is a running peer-apiserver. Its Client is an administrator's, and goes
// through the APIService if the server is aggregated.
type Server struct {
	*Process
	*Client
	// Direct is an administrator's client that calls the server's own port, bypassing the host cluster.
	Direct  *Client
	DataDir string
	Address string
	Port    int

	kube *KubeAPIServer
	etcd *Etcd
}

// StartServer starts a peer-apiserver and waits until it is ready. For the first replica of an aggregated
// server, it also registers the APIService in the host cluster.
func StartServer(t testing.TB, options ServerOptions) *Server {
	t.Helper()
	s := LaunchServer(t, options)
	s.Connect(t)
	if s.kube != nil && options.Join == nil {
		s.Register(t)
	}
	return s
}

// LaunchServer starts a peer-apiserver, and does not wait. It has no clients until Connect.
func LaunchServer(t testing.TB, options ServerOptions) *Server {
	t.Helper()
	s := &Server{DataDir: cmp.Or(options.DataDir, TempDir(t)), Address: addressOf(options.Address, options.Host), Port: cmp.Or(options.Port, FreePort()), kube: options.Kube, etcd: options.Etcd}
	if other := options.Join; other != nil {
		if other.etcd == nil {
			t.Fatal("replicas need a shared etcd: set Etcd on the first")
		}
		s.kube, s.etcd = other.kube, other.etcd
		Must(t, os.CopyFS(s.PKI(""), os.DirFS(other.PKI(""))))
	}
	if s.kube != nil {
		s.kube.CreateNamespace(t, serviceNamespace)
	}
	s.Process = Start(t, s.command(t, options))
	return s
}

// Connect waits until the server is ready, and makes its clients.
func (s *Server) Connect(t testing.TB) {
	t.Helper()
	s.Await(t, s.Name+" to listen", func() error { return Dial(HostPort(s.Address, s.Port)) })
	s.Direct = NewClient(t, s.directConfig(t))
	s.WaitReady(t)
	s.Client = s.Direct
	if s.kube != nil {
		s.Client = s.kube.Client
	}
}

func (s *Server) command(t testing.TB, options ServerOptions) Command {
	t.Helper()
	name := fmt.Sprintf("replica-%d", s.Port)
	command := Command{Name: name, Hostname: name, Path: options.Path, Host: options.Host, Env: options.Env, Args: []string{
		"--data-dir=" + s.DataDir,
		"--bind-address=" + s.Address,
		"--advertise-address=" + s.Address,
		"--secure-port=" + strconv.Itoa(s.Port),
		"--allowed-peer-cidrs=" + allowedPeers,
	}}
	if command.Path == "" {
		command.Path = Binary(t, "peer-apiserver")
	}
	if s.kube != nil {
		command.SetFlags("--kubeconfig=" + s.kube.Kubeconfig)
	} else {
		command.SetFlags("--standalone")
	}
	if options.Invitation != "" {
		Must(t, HasText(options.Invitation, "peer-apiserver --standalone --join "))
		command.SetFlags("--join=" + TokenIn(options.Invitation))
		if options.Address == "" {
			command.RemoveFlag("--bind-address")
			command.RemoveFlag("--advertise-address")
		}
	}
	if s.etcd != nil {
		command.SetFlags("--etcd-servers=" + strings.Join(s.etcd.URLs(), ","))
	}
	if options.ProviderConfig != "" {
		const header = "apiVersion: config.peer-apiserver.io/v1alpha1\nkind: ProviderConfiguration\n"
		command.SetFlags("--provider-config=" + WriteFile(t, "providers.yaml", header+options.ProviderConfig))
	}
	command.SetFlags(options.Flags...)
	return command
}

func (s *Server) directConfig(t testing.TB) *rest.Config {
	t.Helper()
	var config *rest.Config
	if s.kube != nil {
		config = rest.CopyConfig(s.kube.Config)
		config.CAFile = s.PKI("serving-ca.crt")
	} else {
		kubeconfig := filepath.Join(s.DataDir, "admin.kubeconfig")
		s.Await(t, kubeconfig, func() error {
			_, err := os.Stat(kubeconfig)
			return err
		})
		config = LoadConfig(t, kubeconfig)
	}
	config.Host = s.URL()
	return config
}

// URL is where the server itself listens.
func (s *Server) URL() string { return "https://" + HostPort(s.Address, s.Port) }

// PKI returns the path of a file in the server's CA directory, such as "serving-ca.crt".
func (s *Server) PKI(name string) string { return filepath.Join(s.DataDir, "pki", name) }

// WaitReady waits until the server's /readyz passes. Call it after a restart.
func (s *Server) WaitReady(t testing.TB) {
	t.Helper()
	s.Await(t, s.Name+" to be ready", func() error {
		body, err := s.Direct.Raw(t.Context(), "/readyz")
		if err != nil {
			return fmt.Errorf("%w\n%s", err, body)
		}
		return nil
	})
}

// Issue runs "peer-apiserver issue" with the server's CAs, as in
// Issue(t, "peer", "db-1", "--namespace=db"), and returns the path of its output.
func (s *Server) Issue(t testing.TB, role, name string, flags ...string) string {
	t.Helper()
	output := filepath.Join(TempDir(t), name)
	command := Command{Path: s.Path, Args: []string{"issue", role, name, "--data-dir=" + s.DataDir, "--output=" + output}}
	if role != "balancer" {
		command.SetFlags("--server=" + s.URL())
	}
	command.SetFlags(flags...)
	_, err := Run(command, "")
	Must(t, err)
	return output
}

// Register points the host cluster's APIService at this replica and waits until it is Available.
func (s *Server) Register(t testing.TB) {
	t.Helper()
	s.kube.RegisterAPIService(t, APIService{
		GroupVersion: v1alpha1.SchemeGroupVersion, Address: s.Address, Port: s.Port, CAFile: s.PKI("serving-ca.crt"),
	})
}

// Leads reports whether the replica is the leader.
func (s *Server) Leads(t testing.TB) bool {
	t.Helper()
	return s.Metric(t, "peer_apiserver_leader") == 1
}

// Heartbeats returns how many heartbeats the replica has answered, including those for its own PeerEndpoint.
func (s *Server) Heartbeats(t testing.TB) float64 {
	t.Helper()
	return s.Metric(t, "apiserver_request_total", `subresource="lease"`, `verb="POST"`) + s.Metric(t, "peer_apiserver_lease_stream_renewals_total")
}

// Leader waits until exactly one of the replicas leads, and returns it.
func Leader(t testing.TB, replicas ...*Server) (leader *Server) {
	t.Helper()
	Eventually(t, "one leader", func() error {
		leaders := slices.DeleteFunc(slices.Clone(replicas), func(s *Server) bool { return !s.Leads(t) })
		if len(leaders) != 1 {
			return fmt.Errorf("%d replicas lead", len(leaders))
		}
		leader = leaders[0]
		return nil
	})
	return leader
}

// Metric sums the series of one of the server's metrics that have all the given
// labels, each written as name="value".
func (s *Server) Metric(t testing.TB, name string, labels ...string) float64 {
	t.Helper()
	text, err := s.Direct.Raw(t.Context(), "/metrics")
	Must(t, err)
	return sumSeries(t, text, name, labels)
}

func sumSeries(t testing.TB, text, name string, labels []string) float64 {
	t.Helper()
	var sum float64
series:
	for line := range strings.Lines(text) {
		if !strings.HasPrefix(line, name+" ") && !strings.HasPrefix(line, name+"{") {
			continue
		}
		for _, label := range labels {
			if !strings.Contains(line, "{"+label) && !strings.Contains(line, ","+label) {
				continue series
			}
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndex(line, " "):]), 64)
		Must(t, err)
		sum += value
	}
	return sum
}
