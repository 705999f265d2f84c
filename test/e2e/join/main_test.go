//go:build e2e

// Package join_test joins machines with the commands that "kubectl peering invite" prints. Each
// machine is a network namespace of its own.
package join_test

import (
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	// namespace has the peers and bindings, and systemNamespace the balancer hosts.
	namespace       = "default"
	systemNamespace = "peer-system"
	// servicePort is where the service of each peer listens.
	servicePort = 8080
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them fit than there are cores.
	_ = flag.Set("test.parallel", "4")
	framework.Main(m)
}

// site is an installation that other machines can reach. Its Client is an administrator's, at the
// first replica or through the host cluster.
type site struct {
	*framework.Client
	replicas []*framework.Server
	// kube is nil when standalone.
	kube *framework.KubeAPIServer
}

// startStandalone starts one replica with its embedded etcd, or several on an external one.
func startStandalone(t *testing.T, replicas int, flags ...string) *site {
	t.Helper()
	return startSite(t, replicas, framework.ServerOptions{Flags: flags})
}

// startAggregated starts a host cluster and one replica.
func startAggregated(t *testing.T, flags ...string) *site {
	t.Helper()
	return startSite(t, 1, framework.ServerOptions{Kube: framework.StartKubeAPIServer(t, framework.KubeOptions{}), Flags: flags})
}

// startSite starts replicas with the same options, each at an address of its own unless the options
// give one. It waits until each would put all of them into a token.
func startSite(t *testing.T, replicas int, options framework.ServerOptions) *site {
	t.Helper()
	s := &site{kube: options.Kube}
	if replicas > 1 && options.Etcd == nil {
		options.Etcd = framework.StartEtcd(t)
	}
	for range replicas {
		own := options
		if own.Address == "" && own.Host == nil {
			own.Address = framework.NewAddress(t)
		}
		s.replicas = append(s.replicas, framework.StartServer(t, own))
		options.Join = s.replicas[0]
	}
	s.Client = s.replicas[0].Client
	if replicas > 1 && !strings.Contains(strings.Join(options.Flags, " "), "--join-urls=") {
		for _, replica := range s.replicas {
			replica.Await(t, "the replicas to know each other", func() error { return listsURLs(t, replica, replicas) })
		}
	}
	return s
}

// listsURLs checks how many URLs a replica would put into a token.
func listsURLs(t *testing.T, replica *framework.Server, want int) error {
	invitation, err := replica.Direct.Peering.Invitations(namespace).Create(t.Context(), &v1alpha1.Invitation{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "dry-run-"},
		Spec:       v1alpha1.InvitationSpec{Role: v1alpha1.CredentialRolePeer, SecretHash: strings.Repeat("0", 64)},
	}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil && len(invitation.Status.ServerURLs) != want {
		err = fmt.Errorf("%s lists %q, want %d URLs", replica.Name, invitation.Status.ServerURLs, want)
	}
	return err
}

// invite runs "kubectl peering invite" with these arguments, and returns the line that it prints.
func (s *site) invite(t *testing.T, args ...string) string {
	t.Helper()
	return strings.TrimSpace(s.Kubectl(t, append([]string{"peering", "invite"}, args...)...))
}

// tokenIn returns the token in a command that invite has printed.
func tokenIn(command string) string { return command[strings.LastIndex(command, " ")+1:] }

// awaitReady waits until a machine's PeerEndpoint is Ready.
func (s *site) awaitReady(t *testing.T, machines ...*machine) {
	t.Helper()
	for _, m := range machines {
		m.Await(t, m.name+" to be Ready", func() error { return s.isReady(t, m) })
	}
}

func (s *site) isReady(t *testing.T, m *machine) error {
	peer, err := s.Peering.PeerEndpoints(m.namespace).Get(t.Context(), m.name, metav1.GetOptions{})
	if err == nil && !meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady) {
		err = fmt.Errorf("%s has the conditions %+v", m.name, peer.Status.Conditions)
	}
	return err
}

// machine is a peer or a balancer host.
type machine struct {
	// Process is nil until run.
	*framework.Process
	// name is the hostname, and so the name that it joins with.
	name string
	// namespace is where awaitReady looks. run sets it to the token's.
	namespace string
	host      *framework.Host
	stateDir  string
}

// newMachine makes a machine on which an HTTP service answers with its name, at servicePort.
func newMachine(t *testing.T, name string) *machine {
	t.Helper()
	m := &machine{name: name, host: framework.NewHost(t), stateDir: framework.TempDir(t)}
	var listener net.Listener
	framework.Must(t, m.host.Do(func() (err error) {
		listener, err = net.Listen("tcp", framework.HostPort("", servicePort))
		return err
	}))
	service := &http.Server{ReadHeaderTimeout: framework.Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, name)
	})}
	go func() { _ = service.Serve(listener) }()
	t.Cleanup(func() { _ = service.Close() })
	return m
}

// command turns a line that invite has printed into a command for this machine. It adds the state
// directory, an agent's --port, where HAProxy is, and then the flags, each as --name=value.
func (m *machine) command(t *testing.T, printed string, flags ...string) framework.Command {
	t.Helper()
	words := strings.Fields(printed)
	if len(words) != 3 || words[1] != "--join" {
		t.Fatalf("%q is not a command to join", printed)
	}
	command := framework.Command{
		Name: m.name, Hostname: m.name, Host: m.host, Path: framework.Binary(t, words[0]),
		Args: []string{"--join=" + words[2], "--state-dir=" + m.stateDir},
	}
	if words[0] == "peer-agent" {
		// The default lease of 2 s could lapse on a busy machine.
		command.SetFlags(fmt.Sprint("--port=http=", servicePort), "--lease-duration=10s")
	} else {
		command.Env = []string{"PATH=" + filepath.Dir(framework.Tool(t, "haproxy", ""))}
		framework.HAProxyIn(t, filepath.Join(m.stateDir, "haproxy"))
	}
	command.SetFlags(flags...)
	return command
}

// run starts what command returns, and does not wait for the machine to join.
func (m *machine) run(t *testing.T, printed string, flags ...string) *machine {
	t.Helper()
	m.Process = framework.Start(t, m.command(t, printed, flags...))
	// A token starts with pa1.ROLE.NAMESPACE, unless the test has damaged it.
	if parts := strings.Split(tokenIn(printed), "."); len(parts) > 2 {
		m.namespace = parts[2]
	}
	return m
}

// restartWith restarts the machine's program with the token in another printed command.
func (m *machine) restartWith(t *testing.T, printed string) {
	t.Helper()
	m.SetFlags("--join=" + tokenIn(printed))
	m.Restart(t)
}

// join runs the printed command on a new machine for each name, and waits until all are Ready.
func (s *site) join(t *testing.T, printed string, names ...string) (machines []*machine) {
	t.Helper()
	for _, name := range names {
		machines = append(machines, newMachine(t, name).run(t, printed))
	}
	s.awaitReady(t, machines...)
	return machines
}

// url is where clients reach a port of this machine.
func (m *machine) url(port int) string { return "http://" + framework.HostPort(m.host.Address, port) }

// awaitLog waits until the machine's program has logged all these parts. The program may have ended.
func (m *machine) awaitLog(t *testing.T, parts ...string) {
	t.Helper()
	framework.Eventually(t, "the log of "+m.name, func() error { return hasText(m.Log(), parts...) })
}

func hasText(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is missing from:\n%s", part, text)
		}
	}
	return nil
}
