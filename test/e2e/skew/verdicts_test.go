//go:build e2e

package skew

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startChecked makes the binding "web" with a health check, over the peer "dead", which is Ready and
// refuses connections, and the peer "live", which has a current agent.
func startChecked(t *testing.T, server *framework.Server, agentFlags ...string) (address string, live *framework.Backend, agent *framework.Process) {
	t.Helper()
	dead := &framework.Backend{Name: "dead", Address: framework.Loopback, Port: framework.FreePort()}
	_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), dead.Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	live = framework.StartBackend(t, "live", framework.NewAddress(t))
	agent = live.StartAgent(t, "web", []*framework.Server{server}, agentFlags...)
	binding := framework.NewBinding("web", "web")
	binding.Spec.HealthCheck = &v1alpha1.Probe{PeriodSeconds: 1, FailureThreshold: 1}
	address = create(t, server, binding)
	awaitAnswers(t, address, []string{"live"})
	return address, live, agent
}

func patchSpec(t *testing.T, via *framework.Server, fields string) {
	t.Helper()
	via.Kubectl(t, "patch", "lbbinding", "web", "--type=merge", `--patch={"spec": {`+fields+`}}`)
}

// plugin runs this version's kubectl-peering.
func (v version) plugin(t *testing.T, via *framework.Server, args ...string) (string, error) {
	t.Helper()
	return framework.Run(framework.Command{Path: v.program(t, "kubectl-peering"), Args: append(args, "--kubeconfig="+via.Direct.Kubeconfig)}, "")
}

func (v version) expectStatus(t *testing.T, via *framework.Server, parts ...string) {
	t.Helper()
	if out, err := v.plugin(t, via, "status", "web"); err != nil || !containsAll(out, parts...) {
		t.Errorf("the %s plug-in shows no %q: %v\n%s", v, parts, err, out)
	}
}

// bindingsWithFeatures runs the manual's command for finding what stands in the way of a rollback.
func bindingsWithFeatures(t *testing.T, via *framework.Server) string {
	t.Helper()
	command := framework.CodeUnder(t, "docs/upgrading.md", "Rolling back", "sh")[0]
	kubectl := via.KubectlCommand(t)
	path := "PATH=" + filepath.Dir(kubectl.Path) + ":" + os.Getenv("PATH")
	out, err := framework.Run(framework.Command{Path: "sh", Args: []string{"-c", command}, Env: append(kubectl.Env, path)}, "")
	framework.Must(t, err)
	return out
}

func TestSkewAReleasedHostGivesNoVerdicts(t *testing.T) {
	t.Parallel()
	server, balancer := startWithBalancerHost(t, current)
	address, _, agent := startChecked(t, server)

	t.Log("no report means unknown, not failing")
	awaitCounts(t, server, "web", v1alpha1.BackendCounts{Total: 2, Ready: 2})
	binding := awaitBinding(t, server, "web", v1alpha1.ConditionReady, v1alpha1.ReasonReady)
	if degraded := meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionDegraded); degraded != nil {
		t.Errorf("the binding is %+v", degraded)
	}
	view, err := server.Peering.LBBindings(namespace).GetBackends(t.Context(), "web", metav1.GetOptions{})
	framework.Must(t, err)
	if len(view.Backends) != 2 {
		t.Errorf("the backends are %+v", view.Backends)
	}
	for _, backend := range view.Backends {
		if !backend.Ready || backend.Check != "" {
			t.Errorf("want a ready backend with no verdict, got %+v", backend)
		}
	}

	t.Log("TrustHealthCheck keeps a lost peer, and says that it cannot tell")
	patchSpec(t, server, `"onLivenessLoss": "TrustHealthCheck"`)
	agent.Kill(t)
	awaitBinding(t, server, "web", v1alpha1.ConditionDegraded, v1alpha1.ReasonChecksUnknown)
	framework.Must(t, framework.Reaches("http://"+address, "live"))

	t.Log("an exchange is refused, not ignored")
	patchSpec(t, server, `"healthCheck": {"tcpSocket": {"send": "GET / HTTP/1.0\r\n\r\n", "expect": "live"}}`)
	awaitBinding(t, server, "web", v1alpha1.ConditionAccepted, v1alpha1.ReasonUnsupported, "healthCheck.tcpSocket", "upgrade it")
	framework.Must(t, framework.Reaches("http://"+address, "live"))

	t.Log("the host is upgraded")
	current.restartBalancer(t, balancer)
	awaitBinding(t, server, "web", v1alpha1.ConditionAccepted, v1alpha1.ReasonAccepted)
	awaitCounts(t, server, "web", v1alpha1.BackendCounts{Total: 2, Ready: 1, Failing: 1})
	awaitAnswers(t, address, []string{"live"})
}

// The server is rolled back while the storage holds all that the programs write unasked, and after
// a feature was tried and taken out again. The balancer host and the agent stay current.
func TestSkewRollback(t *testing.T) {
	t.Parallel()
	balancer := framework.NewBalancer(t, nil)
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(balancer)})
	balancer.Run(t, server)
	healthy := framework.WriteFile(t, "healthy", "")
	address, live, agent := startChecked(t, server, "--lease-duration=15s", "--probe=exec", "--probe-command=cat "+healthy)

	patchSpec(t, server, `"onLivenessLoss": "TrustHealthCheck", "healthCheck": {"tcpSocket": {"send": "GET / HTTP/1.0\r\n\r\n", "expect": "live"}}`)
	awaitBinding(t, server, "web", v1alpha1.ConditionProgrammed, v1alpha1.ReasonProgrammed)
	if using := bindingsWithFeatures(t, server); using != "default/web\n" {
		t.Errorf("the manual's command lists %q", using)
	}
	patchSpec(t, server, `"onLivenessLoss": "KeepBackends", "healthCheck": {"tcpSocket": null}`)
	framework.Eventually(t, "the features to leave the applied spec", func() error {
		if using := bindingsWithFeatures(t, server); using != "" {
			return fmt.Errorf("they are in %q", using)
		}
		return nil
	})

	t.Log("a message, a failing backend, a new reason and Events are stored")
	framework.Must(t, os.Remove(healthy))
	awaitPeer(t, server, "live", v1alpha1.ReasonNotReady, healthy)
	awaitBinding(t, server, "web", v1alpha1.ConditionReady, v1alpha1.ReasonChecksFailing)
	awaitCounts(t, server, "web", v1alpha1.BackendCounts{Total: 2, Failing: 1})
	framework.Eventually(t, "an Event", func() error {
		if len(server.Events(t, "LBBinding", namespace, "web")) == 0 {
			return errors.New("the binding has none")
		}
		return nil
	})
	released.expectStatus(t, server, "dead", "live")

	t.Log("the released server takes over")
	released.restartServer(t, server)
	awaitBinding(t, server, "web", v1alpha1.ConditionReady, v1alpha1.ReasonReady)
	awaitCounts(t, server, "web", v1alpha1.BackendCounts{Total: 2, Ready: 1})
	for _, v := range []version{released, current} {
		v.expectStatus(t, server, "dead", "live")
	}
	framework.Must(t, os.WriteFile(healthy, nil, 0o600))
	awaitAnswers(t, address, []string{"live"})

	t.Log("it takes a heartbeat that has a message")
	framework.Must(t, os.Remove(healthy))
	awaitPeer(t, server, "live", v1alpha1.ReasonNotReady)

	t.Log("a released agent takes over a lease that has a message")
	current.restartServer(t, server)
	awaitPeer(t, server, "live", v1alpha1.ReasonNotReady, healthy)
	agent.Kill(t)
	command := live.AgentCommand(t, "web", []*framework.Server{server})
	command.Path = released.program(t, "peer-agent")
	framework.Start(t, command)
	if record := awaitPeer(t, server, "live", v1alpha1.ReasonReady).Status.Lease; record.Message != "" {
		t.Errorf("the message outlived its holder: %+v", record)
	}
	awaitCounts(t, server, "web", v1alpha1.BackendCounts{Total: 2, Ready: 1, Failing: 1})
}
