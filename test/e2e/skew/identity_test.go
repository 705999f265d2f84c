//go:build e2e

package skew

// HAProxy knows a backend by a server name and a number on its hash ring. Sessions go by
// the name and ClientIP affinity by the number, so both versions must agree on them.

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	shortDrainSeconds = 1
	// pastTheDrain is long enough for a drain that began by mistake to cut its sessions.
	pastTheDrain = shortDrainSeconds*time.Second + 1500*time.Millisecond
)

var checkedPeers = []string{"a", "b", "c"}

// addCheckedPeers registers peers with the traffic port "http", and the ports "health" and "admin" for health checks.
func addCheckedPeers(t *testing.T, server *framework.Server) {
	t.Helper()
	for _, name := range checkedPeers {
		backend := framework.StartBackend(t, name, framework.NewAddress(t))
		peer := backend.Peer("web")
		for _, port := range []string{"health", "admin"} {
			listener := framework.StartBackend(t, name+"-"+port, backend.Address)
			peer.Spec.Ports = append(peer.Spec.Ports, v1alpha1.PeerPort{Name: port, Port: int32(listener.Port)})
		}
		_, err := server.Direct.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
		framework.Must(t, err)
	}
}

// addAffinityBinding creates a ClientIP binding with a short drain timeout, and returns its port
// once it has all the peers. With an empty checkPort it has no health check.
func addAffinityBinding(t *testing.T, server *framework.Server, name, checkPort string) int {
	t.Helper()
	binding := framework.NewBinding(name, "web")
	binding.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
	binding.Spec.DrainTimeoutSeconds = new(int32(shortDrainSeconds))
	if checkPort != "" {
		binding.Spec.HealthCheck = &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Port: new(intstr.FromString(checkPort))}}
	}
	create(t, server, binding)
	awaitApplied(t, server, name)
	return int(binding.Spec.Ports[0].Port)
}

// awaitApplied waits until the binding's status shows its latest spec and all the peers. With several
// balancer hosts, a slow one may still be behind.
func awaitApplied(t *testing.T, server *framework.Server, name string) {
	t.Helper()
	framework.Eventually(t, name+" to be applied", func() error {
		binding, err := server.Direct.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if status := binding.Status; status.ObservedGeneration != binding.Generation ||
			!meta.IsStatusConditionTrue(status.Conditions, v1alpha1.ConditionProgrammed) ||
			meta.IsStatusConditionTrue(status.Conditions, v1alpha1.ConditionDegraded) {
			return fmt.Errorf("its conditions at generation %d are %+v", binding.Generation, status.Conditions)
		}
		return server.Direct.HasReadyBackends(t.Context(), namespace, name, len(checkedPeers))
	})
}

func patchBinding(t *testing.T, server *framework.Server, name, spec string) {
	t.Helper()
	_, err := server.Direct.Peering.LBBindings(namespace).Patch(t.Context(), name, types.MergePatchType, []byte(`{"spec":`+spec+`}`), metav1.PatchOptions{})
	framework.Must(t, err)
	awaitApplied(t, server, name)
}

// serversOn waits until HAProxy has a server for each peer behind a port, and returns their names and addresses.
func serversOn(t *testing.T, haproxy framework.HAProxy, port int) (servers []string) {
	t.Helper()
	framework.Within(t, 30*time.Second, "a server for each peer", func() error {
		servers = slices.DeleteFunc(haproxy.Servers(t), func(server string) bool { return !strings.Contains(server, fmt.Sprintf(":%d/", port)) })
		if len(servers) != len(checkedPeers) {
			return fmt.Errorf("the servers behind port %d are %q", port, servers)
		}
		return nil
	})
	return servers
}

// backendsByClient also makes sure that the clients are spread, or any two hashes would look alike.
func backendsByClient(t *testing.T, address string) map[string]string {
	t.Helper()
	clients := framework.BackendsByClient(t, address)
	if len(slices.Compact(slices.Sorted(maps.Values(clients)))) < 2 {
		t.Fatalf("%s sends every client to one backend: %v", address, clients)
	}
	return clients
}

// One balancer host is upgraded, has health checks edited, and is rolled back. Sessions
// opened before each step must outlast the drain timeout after it.
func TestSkewSessionsOutlastTheDrainTimeout(t *testing.T) {
	t.Parallel()
	server, balancer := startWithBalancerHost(t, current)
	addCheckedPeers(t, server)
	bindings := []struct {
		name, checkPort string
		// newCheckPort, if set, is where the check goes after the upgrade.
		newCheckPort string

		port     int
		sessions []*framework.Session
		// servers and clients are as the released balancer host first had them.
		servers []string
		clients map[string]string
	}{
		{name: "unchecked"},
		{name: "checked", checkPort: "health"},
		{name: "check-added", newCheckPort: "health"},
		{name: "check-moved", checkPort: "health", newCheckPort: "admin"},
	}
	for i := range bindings {
		b := &bindings[i]
		b.port = addAffinityBinding(t, server, b.name, b.checkPort)
		b.servers, b.clients = serversOn(t, balancer.HAProxy, b.port), backendsByClient(t, balancer.At(b.port))
	}

	// Editing the idle timeout makes the server apply each binding to the restarted
	// balancer host, which must then write HAProxy's configuration and reload it.
	restart := func(v version, idleSeconds int) {
		v.restartBalancer(t, balancer)
		for _, b := range bindings {
			patchBinding(t, server, b.name, fmt.Sprintf(`{"idleTimeoutSeconds":%d}`, idleSeconds))
		}
	}
	for _, step := range []struct {
		name string
		do   func()
		// renamesEdited is true for the release, which derives a server's name from its present check port.
		renamesEdited bool
	}{
		{name: "the upgrade", do: func() { restart(current, 3600) }},
		{name: "the edit of the health checks", do: func() {
			for _, b := range bindings {
				if b.newCheckPort != "" {
					patchBinding(t, server, b.name, fmt.Sprintf(`{"healthCheck":{"httpGet":{"port":%q}}}`, b.newCheckPort))
				}
			}
		}},
		{name: "the rollback", do: func() { restart(released, 3601) }, renamesEdited: true},
	} {
		for i := range bindings {
			b := &bindings[i]
			b.sessions = append(b.sessions, framework.OpenSession(t, balancer.At(b.port)))
		}
		step.do()
		for _, b := range bindings {
			if diff := cmp.Diff(b.servers, serversOn(t, balancer.HAProxy, b.port)); diff != "" && (b.newCheckPort == "" || !step.renamesEdited) {
				t.Errorf("%s changed the HAProxy servers of %s (-released +got):\n%s", step.name, b.name, diff)
			}
			if !maps.Equal(b.clients, backendsByClient(t, balancer.At(b.port))) {
				t.Errorf("%s moved clients of %s to other backends", step.name, b.name)
			}
		}
		framework.Consistently(t, pastTheDrain, "the sessions to stay open after "+step.name, func() (failures error) {
			for _, b := range bindings {
				for i, session := range b.sessions {
					if err := session.Check(); err != nil {
						failures = errors.Join(failures, fmt.Errorf("session %d of %s: %w", i, b.name, err))
					}
				}
			}
			return failures
		})
	}
}

// The release replaces a server whose check moves, and drains the old one. If the
// upgrade comes during that drain, the sessions must stay until their backend fails.
func TestSkewUpgradeCallsOffTheDrainOfAMovedCheck(t *testing.T) {
	t.Parallel()
	server, balancer := startWithBalancerHost(t, current)
	addCheckedPeers(t, server)
	address := balancer.At(addAffinityBinding(t, server, "db", ""))
	var sessions []*framework.Session
	// Adding a check takes a reload and moving it does not, so only the second session is in the current worker.
	for _, port := range []string{"health", "admin"} {
		sessions = append(sessions, framework.OpenSession(t, address))
		patchBinding(t, server, "db", fmt.Sprintf(`{"drainTimeoutSeconds":3600,"healthCheck":{"periodSeconds":1,"tcpSocket":{"port":%q}}}`, port))
	}

	current.restartBalancer(t, balancer)
	patchBinding(t, server, "db", fmt.Sprintf(`{"drainTimeoutSeconds":%d}`, shortDrainSeconds))
	framework.Consistently(t, pastTheDrain, "the sessions to stay open", func() error {
		return errors.Join(sessions[0].Check(), sessions[1].Check())
	})

	patchBinding(t, server, "db", fmt.Sprintf(`{"healthCheck":{"tcpSocket":{"port":%d}}}`, framework.FreePort()))
	for _, session := range sessions {
		session.AwaitCut(t)
	}
}

// During an upgrade, a client may reach a balancer host of either version.
func TestSkewHostsHashClientsAlike(t *testing.T) {
	t.Parallel()
	old, upgraded := framework.NewBalancerAt(t, "127.0.0.2"), framework.NewBalancerAt(t, "127.0.0.3")
	old.Program = released.program(t, "peer-balancer")
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(old, upgraded)})
	old.Run(t, server)
	upgraded.Run(t, server)
	addCheckedPeers(t, server)

	for name, checkPort := range map[string]string{"unchecked": "", "checked": "health"} {
		port := addAffinityBinding(t, server, name, checkPort)
		if diff := cmp.Diff(serversOn(t, old.HAProxy, port), serversOn(t, upgraded.HAProxy, port)); diff != "" {
			t.Errorf("the balancer hosts name the servers of %s differently (-released +current):\n%s", name, diff)
		}
		// A server that was added at run time is listed just before it is enabled.
		framework.Within(t, 30*time.Second, "both balancer hosts to hash the clients of "+name+" alike", func() error {
			if diff := cmp.Diff(backendsByClient(t, old.At(port)), backendsByClient(t, upgraded.At(port))); diff != "" {
				return fmt.Errorf("-released +current:\n%s", diff)
			}
			return nil
		})
	}
}
