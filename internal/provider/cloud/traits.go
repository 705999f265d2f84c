package cloud

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// traits are a cloud's known limits, which the cloudprovider interface cannot report. With
// them an unsupported spec is refused, instead of being ignored or retried for ever.
type traits struct {
	needsProviderID bool
	check           func(provider.Spec) error
	checkChange     func(previous, next provider.Spec) error

	// servicesToDelete returns the Services to pass to EnsureLoadBalancerDeleted, so that
	// nothing of the balancer remains.
	servicesToDelete func(*corev1.Service) []*corev1.Service
}

func traitsOf(name string) traits {
	if name == "aws" {
		return traits{needsProviderID: true, check: checkAWS, checkChange: checkAWSChange, servicesToDelete: awsServicesToDelete}
	}
	return traits{
		check:            func(provider.Spec) error { return nil },
		checkChange:      func(_, _ provider.Spec) error { return nil },
		servicesToDelete: func(service *corev1.Service) []*corev1.Service { return []*corev1.Service{service} },
	}
}

const (
	awsTypeKey = "service.beta.kubernetes.io/aws-load-balancer-type"
	awsTypeNLB = "nlb"
)

// awsKind returns the kind of balancer that the type annotation selects: "network", "classic",
// or "" if another controller is to create it.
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
		return provider.Unsupported("spec.parameters[%s]: aws cannot change the type of a %s balancer; restore the value, or delete the binding and create it again", awsTypeKey, kind)
	}
	return nil
}

// awsServicesToDelete returns one Service for each kind of balancer. AWS deletes only the kind
// that the annotation names, and a failed call with an earlier value of the annotation may
// have created the other kind.
func awsServicesToDelete(service *corev1.Service) []*corev1.Service {
	network, classic := service.DeepCopy(), service.DeepCopy()
	metav1.SetMetaDataAnnotation(&network.ObjectMeta, awsTypeKey, awsTypeNLB)
	delete(classic.Annotations, awsTypeKey)
	return []*corev1.Service{network, classic}
}
