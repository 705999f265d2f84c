package cloud

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// nameSuffix ends the name of the Service that is built for a binding. It contains a dot,
// which a real Service's name cannot. Some clouds write to the Service that they are given,
// and must not change a real Service with the binding's name.
const nameSuffix = ".lbbinding"

// SpecHash returns the ServiceOrigin.SpecHash of a Service. It covers the spec and all
// annotations except kubectl's last-applied-configuration.
func SpecHash(service *corev1.Service) string {
	hash := sha256.New()
	// The generated encoder is deterministic, and has no failing path for this type.
	spec, _ := service.Spec.Marshal()
	hash.Write(spec)
	for _, key := range slices.Sorted(maps.Keys(service.Annotations)) {
		if key != corev1.LastAppliedConfigAnnotation {
			fmt.Fprintf(hash, "%q%q", key, service.Annotations[key])
		}
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

// service returns the Service to pass to the cloud, as a copy that the cloud may change. ports
// has each listener's backend port, or is nil if those are unknown.
func (p *Provider) service(ctx context.Context, balancer provider.Balancer, ports []int32) (*corev1.Service, error) {
	if ports == nil {
		ports = portsWithoutBackends(balancer.Spec)
	}
	origin := balancer.Spec.Service
	if origin == nil {
		service := buildService(balancer.Spec, ports)
		service.Namespace, service.Name, service.UID = balancer.Namespace, balancer.Name+nameSuffix, types.UID(balancer.ID)
		return service, nil
	}

	matches := false
	actual, err := p.hostCluster.service(ctx, balancer.Namespace, origin.Name, func(s *corev1.Service) bool {
		matches = matchesOrigin(s, origin)
		return matches
	})
	if err != nil {
		return nil, err
	}
	if matches || actual != nil && matchesOrigin(actual, origin) {
		return actual.DeepCopy(), nil
	}
	// The Service was edited or deleted after the binding was made from it, so rebuild the
	// earlier version from the binding.
	service := buildService(balancer.Spec, ports)
	service.Namespace, service.Name, service.UID = balancer.Namespace, origin.Name, origin.UID
	if actual != nil && actual.UID == origin.UID {
		service.Labels = maps.Clone(actual.Labels)
		service.Status = *actual.Status.DeepCopy()
	}
	return service, nil
}

// matchesOrigin reports whether this is the version of the Service that the binding was made
// from.
func matchesOrigin(service *corev1.Service, origin *v1alpha1.ServiceOrigin) bool {
	return service.UID == origin.UID && SpecHash(service) == origin.SpecHash
}

// buildService builds a Service from a spec. It sets kube-apiserver's defaults, because clouds
// rely on them.
func buildService(spec provider.Spec, ports []int32) *corev1.Service {
	origin := ptr.Deref(spec.Service, v1alpha1.ServiceOrigin{})
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{}},
		Spec: corev1.ServiceSpec{
			Type:                          corev1.ServiceTypeLoadBalancer,
			SessionAffinity:               cmp.Or(corev1.ServiceAffinity(spec.SessionAffinity), corev1.ServiceAffinityNone),
			ExternalTrafficPolicy:         cmp.Or(corev1.ServiceExternalTrafficPolicy(origin.ExternalTrafficPolicy), corev1.ServiceExternalTrafficPolicyCluster),
			InternalTrafficPolicy:         ptr.To(corev1.ServiceInternalTrafficPolicyCluster),
			HealthCheckNodePort:           origin.HealthCheckNodePort,
			AllocateLoadBalancerNodePorts: ptr.To(!slices.Contains(ports, 0)),
			IPFamilies:                    []corev1.IPFamily{corev1.IPv4Protocol},
			IPFamilyPolicy:                ptr.To(corev1.IPFamilyPolicySingleStack),
		},
	}
	maps.Copy(service.Annotations, spec.Parameters)
	for i, listener := range spec.Listeners {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{
			Name:       listener.Name,
			Protocol:   corev1.Protocol(listener.Protocol),
			Port:       int32(listener.Port),
			TargetPort: intstr.FromInt32(cmp.Or(ports[i], int32(listener.Port))),
			NodePort:   ports[i],
		})
	}
	for _, prefix := range spec.SourceRanges {
		service.Spec.LoadBalancerSourceRanges = append(service.Spec.LoadBalancerSourceRanges, prefix.String())
	}
	if service.Spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		timeout := ptr.Deref(origin.SessionAffinityTimeoutSeconds, corev1.DefaultClientIPServiceAffinitySeconds)
		service.Spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: &timeout}}
	}
	if len(spec.Addresses) > 0 {
		service.Spec.LoadBalancerIP = spec.Addresses[0].String()
		if spec.Addresses[0].Is6() {
			service.Spec.IPFamilies[0] = corev1.IPv6Protocol
		}
	}
	if len(origin.IPFamilies) > 0 {
		service.Spec.IPFamilies = nil
		for _, family := range origin.IPFamilies {
			service.Spec.IPFamilies = append(service.Spec.IPFamilies, corev1.IPFamily(family))
		}
	}
	if len(service.Spec.IPFamilies) > 1 {
		service.Spec.IPFamilyPolicy = ptr.To(corev1.IPFamilyPolicyRequireDualStack)
	}
	return service
}

func ingressOf(status *corev1.LoadBalancerStatus) []v1alpha1.Ingress {
	if status == nil {
		return nil
	}
	var all []v1alpha1.Ingress
	for _, in := range status.Ingress {
		out := v1alpha1.Ingress{IP: in.IP, Hostname: in.Hostname, IPMode: v1alpha1.IPMode(ptr.Deref(in.IPMode, ""))}
		for _, port := range in.Ports {
			out.Ports = append(out.Ports, v1alpha1.IngressPort{
				Port: port.Port, Protocol: v1alpha1.Protocol(port.Protocol), Error: ptr.Deref(port.Error, ""),
			})
		}
		all = append(all, out)
	}
	return all
}
