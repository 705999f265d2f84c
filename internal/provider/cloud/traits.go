package cloud

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// traits are the limits of a cloud that its interface gives no way to ask about.
// Knowing one turns a silent loss, or an error retried for ever, into a refusal.
type traits struct {
	needsProviderID bool
	check           func(provider.Spec) error
	checkChange     func(previous, next provider.Spec) error

	// forms lists the Services that must be deleted for nothing of this one to be left.
	forms func(*corev1.Service) []*corev1.Service
}

func traitsOf(name string) traits {
	if name == "aws" {
		return traits{needsProviderID: true, check: checkAWS, checkChange: checkAWSChange, forms: awsForms}
	}
	return traits{
		check:       func(provider.Spec) error { return nil },
		checkChange: func(_, _ provider.Spec) error { return nil },
		forms:       func(service *corev1.Service) []*corev1.Service { return []*corev1.Service{service} },
	}
}

const (
	awsTypeKey = "service.beta.kubernetes.io/aws-load-balancer-type"
	awsTypeNLB = "nlb"
)

// awsKind names what the type annotation makes, or is empty if it leaves the
// balancer to another controller.
func awsKind(spec provider.Spec) string {
	switch spec.Parameters[awsTypeKey] {
	case awsTypeNLB:
		return "network"
	case "external", "nlb-ip":
		return ""
	}
	return "classic"
}

func checkAWS(spec provider.Spec) error {
	kind := awsKind(spec)
	switch {
	case kind == "":
		return nil
	case spec.SessionAffinity == v1alpha1.SessionAffinityClientIP:
		return provider.Unsupported("spec.sessionAffinity: aws has no ClientIP affinity")
	case len(spec.Addresses) > 0:
		return provider.Unsupported("spec.addresses: aws chooses the addresses; for fixed ones, set the parameter " +
			"service.beta.kubernetes.io/aws-load-balancer-eip-allocations")
	}
	for _, listener := range spec.Listeners {
		switch {
		case listener.Protocol == v1alpha1.ProtocolSCTP:
			return provider.Unsupported("spec.ports: aws does not balance SCTP")
		case spec.Service != nil && listener.TargetPort == nil:
			return provider.Unsupported("spec.ports: aws sends to node ports, and the Service's port %d has none", listener.Port)
		case listener.Protocol != spec.Listeners[0].Protocol:
			return provider.Unsupported("spec.ports: aws needs all ports to have one protocol")
		case listener.Protocol == v1alpha1.ProtocolUDP && kind == "classic":
			return provider.Unsupported("spec.ports: aws balances UDP only with the parameter %s: %s", awsTypeKey, awsTypeNLB)
		}
	}
	return nil
}

func checkAWSChange(previous, next provider.Spec) error {
	if kind := awsKind(previous); kind != awsKind(next) {
		return provider.Unsupported("spec.parameters[%s]: aws cannot change the type of a %s balancer; restore the value, or delete and create anew", awsTypeKey, kind)
	}
	return nil
}

// awsForms gives both kinds of balancer. AWS looks only for the kind that the
// annotation names, and a failed call under an earlier value may have made the other.
func awsForms(service *corev1.Service) []*corev1.Service {
	network, classic := service.DeepCopy(), service.DeepCopy()
	metav1.SetMetaDataAnnotation(&network.ObjectMeta, awsTypeKey, awsTypeNLB)
	delete(classic.Annotations, awsTypeKey)
	return []*corev1.Service{network, classic}
}
