package service

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// The keys of a binding's spec.parameters.
const (
	parameterName            = "serviceName"
	parameterClusterIP       = "clusterIP"
	parameterPublishNotReady = "publishNotReadyAddresses"
	parameterLegacyEndpoints = "legacyEndpoints"

	// These are followed by the key of a label or annotation for the Service. Each has a parameter
	// of its own, so that allow.parameters can limit the keys. They end in a dot because the key
	// may have a slash already, and a parameter can have only one.
	parameterLabelPrefix      = "label."
	parameterAnnotationPrefix = "annotation."
)

// settings are a binding's parameters, parsed.
type settings struct {
	// name is the Service's name. Empty means the binding's name.
	name string
	// clusterIP is as in a Service: None, an address, or empty to have one allocated.
	clusterIP       string
	publishNotReady bool
	legacyEndpoints bool
	// labels go on the Service and, as with Kubernetes' own controllers, on its slices and
	// Endpoints. annotations go on the Service alone.
	labels, annotations map[string]string
}

func parseSettings(spec provider.Spec) (settings, error) {
	s := settings{clusterIP: corev1.ClusterIPNone, legacyEndpoints: true, labels: map[string]string{}, annotations: map[string]string{}}
	// Sort the keys, so that a spec with two mistakes always gets the same message.
	for _, key := range slices.Sorted(maps.Keys(spec.Parameters)) {
		var err error
		switch value := spec.Parameters[key]; key {
		case parameterName:
			s.name = value
			if len(validation.IsDNS1035Label(value)) > 0 {
				err = badParameter(key, value, nameRule)
			}
		case parameterClusterIP:
			s.clusterIP, err = parseClusterIP(value)
		case parameterPublishNotReady:
			s.publishNotReady, err = parseBool(key, value)
		case parameterLegacyEndpoints:
			s.legacyEndpoints, err = parseBool(key, value)
		default:
			err = s.parseMetadata(key, value)
		}
		if err != nil {
			return settings{}, err
		}
	}
	return s, checkSupported(spec, s)
}

// parseMetadata takes a parameter that has none of the fixed keys.
func (s *settings) parseMetadata(parameter, value string) error {
	if key, ok := strings.CutPrefix(parameter, parameterLabelPrefix); ok {
		s.labels[key] = value
		return checkLabel(key, value)
	}
	if key, ok := strings.CutPrefix(parameter, parameterAnnotationPrefix); ok {
		s.annotations[key] = value
		return checkAnnotation(key)
	}
	return provider.Unsupported("parameters: the service provider does not know %q; it has %s, %s, %s, %s, %sKEY and %sKEY",
		parameter, parameterName, parameterClusterIP, parameterPublishNotReady, parameterLegacyEndpoints, parameterLabelPrefix, parameterAnnotationPrefix)
}

const nameRule = "at most 63 lower-case letters, digits and hyphens, starting with a letter and not ending with a hyphen"

func parseClusterIP(value string) (string, error) {
	switch strings.ToLower(value) {
	case "none":
		return corev1.ClusterIPNone, nil
	case "auto":
		return "", nil
	}
	address, err := netip.ParseAddr(value)
	if err != nil || !publishable(address) {
		return "", badParameter(parameterClusterIP, value, "None, Auto or an address in the cluster's Service range")
	}
	return address.Unmap().String(), nil
}

func parseBool(key, value string) (bool, error) {
	switch strings.ToLower(value) {
	case "true":
		return true, nil
	case "false":
		return false, nil
	}
	return false, badParameter(key, value, `"true" or "false"`)
}

func badParameter(key, value, allowed string) error {
	return provider.Unsupported("parameters: %s is %.64q, but must be %s", key, value, allowed)
}

func checkSupported(spec provider.Spec, s settings) error {
	unsupported := convert.TrafficSettings(&spec)
	switch {
	case spec.Service != nil:
		return provider.Unsupported("service: the service provider gives no external address, so it cannot serve a Service of type LoadBalancer")
	case len(unsupported) > 0:
		return provider.Unsupported("%s: the service provider publishes addresses and carries no traffic; remove this or use another provider", strings.Join(unsupported, ", "))
	case len(spec.Addresses) > 0:
		return provider.Unsupported("addresses: the service provider does not listen on any address; for a fixed address in the cluster, set the parameter %s", parameterClusterIP)
	case spec.SessionAffinity == v1alpha1.SessionAffinityClientIP && s.clusterIP == corev1.ClusterIPNone:
		return provider.Unsupported("sessionAffinity: clients of a headless Service choose a peer themselves; set the parameter %s to Auto", parameterClusterIP)
	}
	return nil
}
