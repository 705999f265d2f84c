package membership

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestNodesAreExcludedAsUpstreamDoes(t *testing.T) {
	exclude := func(value string) func(*corev1.Node) {
		return func(n *corev1.Node) { n.Labels = map[string]string{corev1.LabelNodeExcludeBalancers: value} }
	}
	for name, test := range map[string]struct {
		change   func(*corev1.Node)
		excluded bool
	}{
		"not ready":      {func(n *corev1.Node) { n.Status.Conditions = []corev1.NodeCondition{{Type: "Ready", Status: "False"}} }, false},
		"cordoned":       {func(n *corev1.Node) { n.Spec.Unschedulable = true }, false},
		"labelled":       {exclude(""), true},
		"labelled true":  {exclude("true"), true},
		"labelled false": {exclude("false"), false},
		"scaling down":   {func(n *corev1.Node) { n.Spec.Taints = []corev1.Taint{{Key: scaleDownTaint}} }, true},
		"being deleted":  {func(n *corev1.Node) { n.DeletionTimestamp = new(metav1.Now()) }, true},
	} {
		node := &corev1.Node{Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
			{Type: corev1.NodeExternalIP, Address: "203.0.113.1"}, {Type: corev1.NodeHostName, Address: "n1"},
			{Type: corev1.NodeExternalIP, Address: "2001:db8::1"}, {Type: corev1.NodeInternalIP, Address: "192.0.2.1"},
		}}}
		test.change(node)
		if m := ForNode(node); m.excluded != test.excluded || fmt.Sprint(m.Backend.Addresses) != "[192.0.2.1 2001:db8::1]" {
			t.Errorf("%s: excluded is %v, and the addresses are %v", name, m.excluded, m.Backend.Addresses)
		}
	}
}
