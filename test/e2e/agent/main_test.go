//go:build e2e

// Package agent tests the ways of joining and leaving with real processes:
// peer-agent, probes, peer certificates and kubectl-peering.
package agent

import (
	"flag"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peering "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run at once than there are cores.
	if err := flag.Set("test.parallel", "4"); err != nil {
		panic(err)
	}
	framework.Main(m)
}

// fixture is a server, with helpers for the test's peers and bindings in the namespace "default".
type fixture struct {
	*testing.T
	server *framework.Server
	peers  peering.PeerEndpointInterface
}

func newFixture(t *testing.T, options framework.ServerOptions) *fixture {
	server := framework.StartServer(t, options)
	return &fixture{T: t, server: server, peers: server.Direct.Peering.PeerEndpoints("default")}
}

// web is a running instance of the webserver command.
type web struct {
	// Process is the agent if the webserver runs under one, and otherwise the webserver itself.
	*framework.Process
	name string
	port int
}

func (s *web) address() string { return framework.HostPort(framework.Loopback, s.port) }

func (s *web) get(t *testing.T, path string) (body string) {
	t.Helper()
	s.Await(t, path+" of "+s.name, func() (err error) {
		body, err = framework.Get(nil, "http://"+s.address()+path)
		return err
	})
	return body
}

func (s *web) pid(t *testing.T) int {
	t.Helper()
	pid, err := strconv.Atoi(s.get(t, "/pid"))
	framework.Must(t, err)
	return pid
}

func (f *fixture) webserver() string { return framework.Build(f, "./test/e2e/agent/webserver") }

// startPlain starts a webserver with no agent.
func (f *fixture) startPlain(name string) *web {
	s := &web{name: name, port: framework.FreePort()}
	s.Process = framework.Start(f, framework.Command{Name: name, Path: f.webserver(), Args: []string{name, s.address()}})
	return s
}

// agent starts an agent with a peer's certificate. Its name, its namespace and the
// label app=web come from the certificate.
func (f *fixture) agent(name string, args ...string) *framework.Process {
	return framework.Start(f, f.agentCommand(name, args...))
}

func (f *fixture) agentCommand(name string, args ...string) framework.Command {
	kubeconfig := f.server.Issue(f, "peer", name, "--namespace=default", "--labels=app=web")
	return framework.Command{
		Name: "agent-" + name, Hostname: "not-" + name, Path: framework.Binary(f, "peer-agent"),
		Args: append([]string{"--kubeconfig=" + kubeconfig}, args...),
	}
}

// startWrapped starts an agent with a webserver as its command.
func (f *fixture) startWrapped(name string, flags ...string) *web {
	s := &web{name: name, port: framework.FreePort()}
	s.Process = f.agent(name, append(flags, "--port="+strconv.Itoa(s.port), "--", f.webserver(), name, s.address())...)
	return s
}

// bind creates a binding that selects app=web, and returns its URL. spec is YAML to add to its spec.
func (f *fixture) bind(name, spec string) string {
	port := framework.FreePort()
	f.server.Apply(f, fmt.Sprintf(`
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: %s}
spec:
  peerSelector: {matchLabels: {app: web}}
  ports: [{port: %d}]
  %s`, name, port, spec))
	return "http://" + framework.HostPort(framework.Loopback, port)
}

// declare applies a PeerEndpoint for a webserver, as a GitOps tool would. spec is YAML to add to its spec.
func (f *fixture) declare(s *web, spec string) {
	f.server.Apply(f, fmt.Sprintf(`
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: %s, labels: {app: web}}
spec:
  addresses: [127.0.0.1]
  ports: [{name: http, port: %d}]
  %s`, s.name, s.port, spec), "--server-side", "--field-manager=git")
}

func (f *fixture) peer(name string) *v1alpha1.PeerEndpoint {
	f.Helper()
	peer, err := f.peers.Get(f.Context(), name, metav1.GetOptions{})
	framework.Must(f, err)
	return peer
}

// hasReason returns a check that one of a peer's conditions has this reason.
func (f *fixture) hasReason(name, condition, reason string) func() error {
	return func() error {
		peer, err := f.peers.Get(f.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if got := meta.FindStatusCondition(peer.Status.Conditions, condition); got == nil || got.Reason != reason {
			return fmt.Errorf("its conditions are %+v", peer.Status.Conditions)
		}
		return nil
	}
}

// expect waits until the peer's Ready condition has this reason.
func (f *fixture) expect(name, reason string) {
	f.Helper()
	framework.Eventually(f, name+" to be "+reason, f.hasReason(name, v1alpha1.ConditionReady, reason))
}

// expectAnswers waits until a run of requests is answered by all of these servers and no other.
func (f *fixture) expectAnswers(url string, names ...string) {
	f.Helper()
	framework.Eventually(f, fmt.Sprint("answers from ", names), func() error { return framework.Reaches(url, names...) })
}

// openResponse requests a response from s through a balancer. It stays open until finish is called. The
// channel receives nil if it ended intact, and an error if it was cut.
func (f *fixture) openResponse(url string, s *web) <-chan error {
	f.Helper()
	client := &http.Client{Timeout: framework.Timeout, Transport: &http.Transport{DisableKeepAlives: true}}
	ended := make(chan error, 1)
	framework.Eventually(f, "a connection to "+s.name, func() error {
		response, err := client.Get(url + "/long?of=" + s.name) //nolint:bodyclose // The goroutine closes it.
		if err != nil {
			return err
		}
		if got := response.Header.Get("Server"); got != s.name {
			_ = response.Body.Close()
			return fmt.Errorf("reached %s", got)
		}
		go func() {
			defer response.Body.Close()
			// A body that is cut short lacks its last chunk, which is an error.
			_, err := io.ReadAll(response.Body)
			ended <- err
		}()
		return nil
	})
	return ended
}

// finish lets responses from openResponse end, and fails the test if one was cut.
func (f *fixture) finish(s *web, pending ...<-chan error) {
	f.Helper()
	for range pending {
		s.get(f.T, "/finish")
	}
	for _, ended := range pending {
		if err := <-ended; err != nil {
			f.Errorf("a long response from %s was cut: %v", s.name, err)
		}
	}
}
