package service

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
)

const (
	// kubeProxyHealthPort is the default of kube-proxy's --healthz-bind-address.
	kubeProxyHealthPort = 10256
	// maxUnknownNamed bounds the keys in one Event.
	maxUnknownNamed = 5
)

var knownAnnotations = []string{v1alpha1.AnnotationAddresses, v1alpha1.AnnotationHealthCheck, v1alpha1.AnnotationProvider, v1alpha1.AnnotationProxyProtocol}

func isOurs(key string) bool { return strings.HasPrefix(key, v1alpha1.GroupName+"/") }

func isLocal(service *corev1.Service) bool {
	return service.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
}

// applyAnnotations adds what our annotations ask for, other than the provider, to the rest of a Service's spec.
func applyAnnotations(service *corev1.Service, spec *v1alpha1.LBBindingSpec) error {
	var errs []error
	apply := func(key string, set func(value string, spec *v1alpha1.LBBindingSpec) error) {
		if value, ok := service.Annotations[key]; ok {
			if err := set(strings.TrimSpace(value), spec); err != nil {
				errs = append(errs, fmt.Errorf("annotation %s: %w", key, err))
			}
		}
	}
	apply(v1alpha1.AnnotationAddresses, setAddresses)
	apply(v1alpha1.AnnotationProxyProtocol, setProxyProtocol)
	if !isLocal(service) {
		apply(v1alpha1.AnnotationHealthCheck, setHealthCheck)
	}
	return errors.Join(errs...)
}

func setAddresses(value string, spec *v1alpha1.LBBindingSpec) error {
	var addresses []string
	var families []v1alpha1.IPFamily
	for text := range strings.SplitSeq(value, ",") {
		address, err := netip.ParseAddr(strings.TrimSpace(text))
		if err != nil || address.Zone() != "" {
			return fmt.Errorf("%.64q is not an IP address", text)
		}
		address = address.Unmap()
		family, err := ownFamily(address, spec.Service)
		if err != nil {
			return err
		}
		if slices.Contains(families, family) {
			return fmt.Errorf("it has two %s addresses; give at most one of each family", family)
		}
		addresses, families = append(addresses, address.String()), append(families, family)
	}
	if len(spec.Addresses) > 0 && !slices.Contains(addresses, spec.Addresses[0]) {
		return fmt.Errorf("it lacks spec.loadBalancerIP, %s; remove one of the two", spec.Addresses[0])
	}
	spec.Addresses = addresses
	return nil
}

// ownFamily returns an address's family, or an error if the Service does not have that.
func ownFamily(address netip.Addr, service *v1alpha1.ServiceOrigin) (v1alpha1.IPFamily, error) {
	family := cidr.FamilyOf(address)
	if !slices.Contains(service.IPFamilies, family) {
		return "", fmt.Errorf("%s is an %s address, and the Service's spec.ipFamilies are %v", address, family, service.IPFamilies)
	}
	return family, nil
}

func setProxyProtocol(value string, spec *v1alpha1.LBBindingSpec) error {
	if value != "true" && value != "false" {
		return fmt.Errorf(`%.64q must be "true" or "false"`, value)
	}
	spec.ProxyProtocol = new(value == "true")
	return nil
}

func setHealthCheck(value string, spec *v1alpha1.LBBindingSpec) error {
	if value == v1alpha1.HealthCheckNone {
		return nil
	}
	var check *v1alpha1.Probe
	err := yaml.UnmarshalStrict([]byte(value), &check)
	if err == nil && check == nil {
		err = errors.New("it is empty")
	}
	if err != nil {
		return fmt.Errorf("must be %s, or a check such as {httpGet: {port: %d, path: /healthz}}: %.256s", v1alpha1.HealthCheckNone, kubeProxyHealthPort, err.Error())
	}
	if err := validateHealthCheck(check); err != nil {
		return err
	}
	spec.HealthCheck = check
	return nil
}

// validateHealthCheck applies a binding's rules here, since the API server's error would not name the annotation.
func validateHealthCheck(check *v1alpha1.Probe) error {
	binding := &peering.LBBinding{Spec: peering.LBBindingSpec{HealthCheck: &peering.Probe{}}}
	if err := v1alpha1.Convert_v1alpha1_Probe_To_peering_Probe(check, binding.Spec.HealthCheck, nil); err != nil {
		return err
	}
	for _, err := range validation.ValidateLBBindingUpdate(binding, binding) {
		if strings.HasPrefix(err.Field, "spec.healthCheck") {
			return fmt.Errorf("%.512s", strings.TrimPrefix(err.Error(), "spec."))
		}
	}
	if port := probe.Port(check); port != nil && port.IntValue() == 0 {
		return fmt.Errorf("the port %q must be a number, because Nodes have no named ports", port)
	}
	// The right to write a Service must not be one to speak any protocol to any port of the Nodes.
	if tcp := check.TCPSocket; tcp != nil && tcp.Send+tcp.SendHex != "" {
		return errors.New("tcpSocket.send and sendHex work only in an LBBinding")
	}
	return nil
}

// annotationWarnings tells of our annotations that have no effect on a Service.
func annotationWarnings(service *corev1.Service) (warnings []event) {
	unknown := slices.DeleteFunc(slices.Sorted(maps.Keys(service.Annotations)), func(key string) bool {
		return !isOurs(key) || slices.Contains(knownAnnotations, key)
	})
	if len(unknown) > maxUnknownNamed {
		unknown = append(unknown[:maxUnknownNamed], fmt.Sprintf("and %d more", len(unknown)-maxUnknownNamed))
	}
	if len(unknown) > 0 {
		warnings = append(warnings, event{corev1.EventTypeWarning, eventUnknownAnnotation,
			fmt.Sprintf("Ignoring %s. The known annotations are %s", strings.Join(unknown, ", "), strings.Join(knownAnnotations, ", "))})
	}
	if isLocal(service) && metav1.HasAnnotation(service.ObjectMeta, v1alpha1.AnnotationHealthCheck) {
		warnings = append(warnings, event{corev1.EventTypeWarning, eventIgnoredAnnotation,
			"Ignoring " + v1alpha1.AnnotationHealthCheck + ". With externalTrafficPolicy: Local, Nodes are checked at spec.healthCheckNodePort"})
	}
	return warnings
}
