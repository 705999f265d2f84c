package gate

import (
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// feature is something that a user can choose, and that a replica below its level would drop or misread.
type feature struct {
	level apilevel.Level
	// path is the field to name in a refusal.
	path string
	// usedBy is called for every write, with an object of any kind or nil.
	usedBy func(runtime.Object) bool
}

type (
	bindingSpec = peering.LBBindingSpec
	exchange    = peering.TCPSocketAction
)

var features = []feature{
	{2, "spec.onLivenessLoss", inBinding(func(s *bindingSpec) bool { return s.OnLivenessLoss == peering.LivenessLossTrustHealthCheck })},
	{2, "spec.healthCheck.tcpSocket.send", inExchange(func(e *exchange) bool { return e.Send != "" })},
	{2, "spec.healthCheck.tcpSocket.sendHex", inExchange(func(e *exchange) bool { return e.SendHex != "" })},
	{2, "spec.healthCheck.tcpSocket.expect", inExchange(func(e *exchange) bool { return e.Expect != "" })},
	{2, "spec.service.defaultHealthCheck", inBinding(func(s *bindingSpec) bool { return s.Service != nil && s.Service.DefaultHealthCheck })},
	{2, "spec.backupSelector", inBinding(func(s *bindingSpec) bool { return s.BackupSelector != nil })},
	{2, "spec.maxConnectionsPerBackend", inBinding(func(s *bindingSpec) bool { return s.MaxConnectionsPerBackend != nil })},
	{2, "spec.parameters", inBinding(setsServiceMetadata)},
	{2, "kind", isJoinedProvider},
	// Credentials pass freely. Only the server makes one, from an Invitation that has passed or to renew
	// a certificate, and a replica that is rolled back must not stop renewals.
	{2, "kind", isKind[*peering.Invitation]},
	{2, "kind", isKind[*peering.Revocation]},
}

// setsServiceMetadata looks for the service provider's parameters for labels and annotations. A leader
// of the first release would refuse them, and the Service's endpoints would stop following the peers.
func setsServiceMetadata(spec *bindingSpec) bool {
	for key := range spec.Parameters {
		// The parameters of a LoadBalancer Service's binding are that Service's annotations.
		if spec.Service == nil && (strings.HasPrefix(key, "label.") || strings.HasPrefix(key, "annotation.")) {
			return true
		}
	}
	return false
}

func isKind[T runtime.Object](object runtime.Object) bool {
	_, ok := object.(T)
	return ok
}

// isJoinedProvider leaves out mirrors, which the leader makes unasked.
func isJoinedProvider(object runtime.Object) bool {
	provider, ok := object.(*peering.LBProvider)
	return ok && !metav1.HasLabel(provider.ObjectMeta, v1alpha1.LabelMirror)
}

// inBinding also looks at status.appliedSpec, because a balancer can be run from that copy alone.
func inBinding(uses func(*bindingSpec) bool) func(runtime.Object) bool {
	return func(object runtime.Object) bool {
		binding, ok := object.(*peering.LBBinding)
		return ok && (uses(&binding.Spec) || binding.Status.AppliedSpec != nil && uses(binding.Status.AppliedSpec))
	}
}

func inExchange(uses func(*exchange) bool) func(runtime.Object) bool {
	return inBinding(func(s *bindingSpec) bool {
		return s.HealthCheck != nil && s.HealthCheck.TCPSocket != nil && uses(s.HealthCheck.TCPSocket)
	})
}

// newlyUsed returns the features that object uses and old does not. old is nil for a new object.
func newlyUsed(object, old runtime.Object) (chosen []feature) {
	for _, f := range features {
		if f.usedBy(object) && !f.usedBy(old) {
			chosen = append(chosen, f)
		}
	}
	return chosen
}
