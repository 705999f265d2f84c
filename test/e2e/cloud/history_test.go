//go:build e2e

package cloud_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	historyServices = 5
	historyNodes    = 6
	autoscalerTaint = `{"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}}`
)

// history generates random steps that can be applied to any cluster, and tracks the Services
// and Nodes that should exist afterwards.
type history struct {
	random   *rand.Rand
	services map[string]bool
	nodes    map[string]*nodeState
}

type nodeState struct{ excluded, tainted, hasProviderID bool }

type step func(*testing.T, cluster)

func (h *history) eligibleNodes() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(h.nodes)), func(name string) bool { return h.nodes[name].excluded || h.nodes[name].tainted })
}

func (h *history) next() step {
	if h.random.IntN(5) < 2 {
		return h.nodeStep(1 + h.random.IntN(historyNodes))
	}
	return h.serviceStep(fmt.Sprint("svc-", h.random.IntN(historyServices)))
}

func (h *history) nodeStep(n int) step {
	node := newNode(n)
	patch := func(patch string, subresources ...string) step {
		return func(t *testing.T, c cluster) { c.patchNode(t, node.Name, patch, subresources...) }
	}
	switch state, choice := h.nodes[node.Name], h.random.IntN(6); {
	case state == nil:
		h.nodes[node.Name] = &nodeState{hasProviderID: choice > 1}
		if choice <= 1 {
			node.Spec.ProviderID = ""
		}
		return func(t *testing.T, c cluster) { c.createNode(t, node) }
	case choice == 0:
		delete(h.nodes, node.Name)
		return func(t *testing.T, c cluster) { c.deleteNode(t, node.Name) }
	case choice <= 2:
		value := []string{`""`, `"true"`, `"false"`, `"0"`, "null"}[h.random.IntN(5)]
		state.excluded = value == `""` || value == `"true"`
		return patch(fmt.Sprintf(`{"metadata": {"labels": {%q: %s}}}`, corev1.LabelNodeExcludeBalancers, value))
	case choice == 3:
		if state.tainted = !state.tainted; state.tainted {
			return patch(autoscalerTaint)
		}
		return patch(`{"spec": {"taints": null}}`)
	case !state.hasProviderID:
		state.hasProviderID = true
		return patch(fmt.Sprintf(`{"spec": {"providerID": %q}}`, node.Spec.ProviderID))
	default:
		return patch(fmt.Sprintf(`{"status": {"conditions": [{"type": "Ready", "status": %q}]}}`, []string{"True", "False"}[choice%2]), "status")
	}
}

// serviceStep lets each cluster allocate its own node ports. If an update asks for a specific
// one and then loses a race, kube-apiserver leaks the port and refuses the retry.
func (h *history) serviceStep(name string) step {
	n := h.random.IntN(4)
	if !h.services[name] {
		h.services[name] = true
		service := newService(name)
		return func(t *testing.T, c cluster) {
			c.awaitNoService(t, name)
			c.createService(t, service)
		}
	}
	if h.random.IntN(8) == 0 {
		delete(h.services, name)
		return func(t *testing.T, c cluster) { c.deleteService(t, name) }
	}
	edits := []func(*corev1.ServiceSpec, *metav1.ObjectMeta){
		func(spec *corev1.ServiceSpec, _ *metav1.ObjectMeta) {
			spec.Ports = spec.Ports[:1]
			if spec.Ports[0].Port = int32(80 + n); n > 1 {
				spec.Ports = append(spec.Ports, corev1.ServicePort{Name: "b", Port: 53, Protocol: corev1.ProtocolUDP})
			}
		},
		func(spec *corev1.ServiceSpec, _ *metav1.ObjectMeta) {
			spec.LoadBalancerSourceRanges = []string{"198.51.100.0/24", "192.0.2.0/24", "2001:db8::/32"}[:n]
		},
		func(spec *corev1.ServiceSpec, _ *metav1.ObjectMeta) {
			spec.SessionAffinity, spec.SessionAffinityConfig = corev1.ServiceAffinityNone, nil
			if n > 0 {
				spec.SessionAffinity = corev1.ServiceAffinityClientIP
				spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: new(int32(60 * n))}}
			}
		},
		func(_ *corev1.ServiceSpec, meta *metav1.ObjectMeta) {
			metav1.SetMetaDataAnnotation(meta, "example.com/tier", fmt.Sprint(n))
		},
		func(spec *corev1.ServiceSpec, _ *metav1.ObjectMeta) {
			spec.LoadBalancerIP = []string{"", "203.0.113.1", "203.0.113.2", "2001:db8::1"}[n]
		},
		func(spec *corev1.ServiceSpec, _ *metav1.ObjectMeta) {
			if spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
				spec.ExternalTrafficPolicy, spec.HealthCheckNodePort = corev1.ServiceExternalTrafficPolicyCluster, 0
			} else {
				spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
			}
		},
		func(spec *corev1.ServiceSpec, _ *metav1.ObjectMeta) {
			spec.Type, spec.LoadBalancerSourceRanges = corev1.ServiceTypeNodePort, nil
		},
	}
	edit := edits[h.random.IntN(len(edits))]
	return func(t *testing.T, c cluster) {
		c.editService(t, name, func(service *corev1.Service) {
			if spec := &service.Spec; spec.Type == corev1.ServiceTypeLoadBalancer {
				edit(spec, &service.ObjectMeta)
			} else {
				spec.Type = corev1.ServiceTypeLoadBalancer
			}
		})
	}
}

// clear returns the step that removes all that is left.
func (h *history) clear() step {
	services, nodes := h.services, h.nodes
	h.services, h.nodes = map[string]bool{}, map[string]*nodeState{}
	return func(t *testing.T, c cluster) {
		for name := range services {
			c.deleteService(t, name)
		}
		for name := range nodes {
			c.deleteNode(t, name)
		}
	}
}
