//go:build e2e

package skew

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const namespace = "default"

// site is the binding "web" on loopback, with one agent of each version behind it
// and steady traffic through it.
type site struct {
	// address is where clients reach the balancer.
	address string
	// steady maps the two peers that run for the whole test to the time when they became Ready.
	steady  map[string]metav1.Time
	traffic *framework.Load
	joined  int
}

func startSite(t *testing.T, replicas ...*framework.Server) *site {
	t.Helper()
	s := &site{steady: map[string]metav1.Time{}}
	binding := framework.NewBinding("web", "web")
	binding.Spec.HealthCheck = &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Port: binding.Spec.Ports[0].TargetPort}}
	s.address = create(t, replicas[0], binding)
	for _, v := range []version{released, current} {
		name := "steady-" + string(v)
		startPeer(t, v, name, replicas)
		s.steady[name] = metav1.Time{}
	}
	s.awaitBackends(t, replicas[0])
	for name := range s.steady {
		s.steady[name] = ready(t, replicas[0], name).LastTransitionTime
	}
	s.traffic = framework.StartHTTPLoad(t, 20, "http://"+s.address)
	return s
}

// create returns the address of the binding's balancer.
func create(t *testing.T, via *framework.Server, binding *v1alpha1.LBBinding) string {
	t.Helper()
	_, err := via.Direct.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	return framework.HostPort(framework.Loopback, int(binding.Spec.Ports[0].Port))
}

func startPeer(t *testing.T, v version, name string, replicas []*framework.Server) (*framework.Backend, *framework.Process) {
	t.Helper()
	backend := framework.StartBackend(t, name, framework.NewAddress(t))
	// The lease outlasts a restart of the only server on a busy machine.
	command := backend.AgentCommand(t, "web", replicas, "--lease-duration=15s")
	command.Path = v.program(t, "peer-agent")
	return backend, framework.Start(t, command)
}

func ready(t *testing.T, via *framework.Server, name string) *metav1.Condition {
	t.Helper()
	peer, err := via.Direct.Peering.PeerEndpoints(namespace).Get(t.Context(), name, metav1.GetOptions{})
	framework.Must(t, err)
	return meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady)
}

// awaitBackends waits until status and traffic both show just the steady peers and these.
func (s *site) awaitBackends(t *testing.T, via *framework.Server, more ...string) {
	t.Helper()
	want := slices.AppendSeq(more, maps.Keys(s.steady))
	framework.Eventually(t, "the count in status", func() error {
		return via.Direct.HasReadyBackends(t.Context(), namespace, "web", len(want))
	})
	awaitAnswers(t, s.address, want)
}

func awaitAnswers(t *testing.T, address string, want []string) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint("answers from ", want), func() error { return framework.Reaches("http://"+address, want...) })
}

// operate runs routine operations through one replica, with the agent and kubectl plug-in of each version: a
// peer joins, is drained with the plug-in and leaves, and a binding is created and deleted.
func (s *site) operate(t *testing.T, via *framework.Server) {
	t.Helper()
	for _, v := range []version{released, current} {
		s.joined++
		name := fmt.Sprintf("%s-%d", v, s.joined)
		backend, agent := startPeer(t, v, name, []*framework.Server{via})
		s.awaitBackends(t, via, name)

		_, err := framework.Run(framework.Command{
			Path: v.program(t, "kubectl-peering"), Args: []string{"drain", name, "--kubeconfig=" + via.Direct.Kubeconfig},
		}, "")
		framework.Must(t, err)
		if code := agent.Stop(t); code != 0 {
			t.Errorf("the agent of %s exited with %d", name, code)
		}
		// If the balancer still used it, requests would now fail.
		backend.Close()
		if got := ready(t, via, name).Reason; got != v1alpha1.ReasonReleased {
			t.Errorf("%s is %s after its agent stopped", name, got)
		}
	}
	s.awaitBackends(t, via)

	address := create(t, via, framework.NewBinding("brief", "web"))
	awaitAnswers(t, address, slices.Collect(maps.Keys(s.steady)))
	via.Direct.Kubectl(t, "delete", "lbbinding", "brief")
	framework.Eventually(t, "the deleted binding's port to close", func() error {
		if framework.Dial(address) == nil {
			return fmt.Errorf("%s is open", address)
		}
		return nil
	})
}

// finish checks that no request failed, that the steady peers stayed Ready, and that the binding is healthy.
func (s *site) finish(t *testing.T, via *framework.Server) {
	t.Helper()
	t.Logf("%d requests succeeded", s.traffic.StopClean(t).Succeeded)
	for name, since := range s.steady {
		if got := ready(t, via, name); got.Status != metav1.ConditionTrue || !got.LastTransitionTime.Equal(&since) {
			t.Errorf("%s did not stay Ready since %v: %+v", name, since, got)
		}
	}
	framework.Eventually(t, "the binding to be Ready and not Degraded", func() error {
		binding, err := via.Direct.Peering.LBBindings(namespace).Get(t.Context(), "web", metav1.GetOptions{})
		if err != nil {
			return err
		}
		if conditions := binding.Status.Conditions; !meta.IsStatusConditionTrue(conditions, v1alpha1.ConditionReady) ||
			meta.FindStatusCondition(conditions, v1alpha1.ConditionDegraded) != nil {
			return fmt.Errorf("its conditions are %+v", conditions)
		}
		return nil
	})
}
