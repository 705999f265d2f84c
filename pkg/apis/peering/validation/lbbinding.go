package validation

import (
	"cmp"
	"fmt"
	"slices"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const (
	maxBindingPorts    = 100
	maxSelectorTerms   = 64
	maxSelectorValues  = 256
	maxParameters      = 256
	maxConnectionLimit = 1_000_000
)

// ValidateLBBinding checks a new binding, after its provider has been defaulted.
func ValidateLBBinding(binding *peering.LBBinding) field.ErrorList {
	return slices.Concat(
		apivalidation.ValidateObjectMeta(&binding.ObjectMeta, true, apivalidation.NameIsDNSSubdomain, field.NewPath("metadata")),
		bindingSpec(&binding.Spec, field.NewPath("spec")),
	)
}

// ValidateLBBindingUpdate checks a change to a binding's spec.
func ValidateLBBindingUpdate(binding, old *peering.LBBinding) field.ErrorList {
	path := field.NewPath("spec")
	errs := bindingSpec(&binding.Spec, path)
	if binding.Spec.Provider != old.Spec.Provider {
		errs = append(errs, field.Invalid(path.Child("provider"), fmt.Sprintf("%.64s", binding.Spec.Provider),
			fmt.Sprintf("field is immutable: the balancer is with provider %q; make a new binding to move it", old.Spec.Provider)))
	}
	return errs
}

func bindingSpec(spec *peering.LBBindingSpec, path *field.Path) field.ErrorList {
	errs := slices.Concat(
		labelValue(spec.Provider, path.Child("provider")),
		selector(spec.PeerSelector, path.Child("peerSelector")),
		selector(spec.NodeSelector, path.Child("nodeSelector")),
		selector(spec.BackupSelector, path.Child("backupSelector")),
		bindingPorts(spec.Ports, path.Child("ports")),
		listenAddresses(spec.Addresses, path.Child("addresses")),
		each(spec.SourceRanges, 256, path.Child("sourceRanges"), sourceRange),
		optionalOneOf(spec.SessionAffinity, path.Child("sessionAffinity"), peering.SessionAffinityNone, peering.SessionAffinityClientIP),
		optionalOneOf(spec.Algorithm, path.Child("algorithm"), peering.AlgorithmRoundRobin, peering.AlgorithmLeastConnections),
		healthCheck(spec.HealthCheck, path.Child("healthCheck")),
		optionalBetween(spec.IdleTimeoutSeconds, 1, 7*secondsPerDay, path.Child("idleTimeoutSeconds")),
		optionalBetween(spec.DrainTimeoutSeconds, 0, secondsPerDay, path.Child("drainTimeoutSeconds")),
		optionalBetween(spec.MaxConnectionsPerBackend, 1, maxConnectionLimit, path.Child("maxConnectionsPerBackend")),
		oneOf(spec.OnLivenessLoss, path.Child("onLivenessLoss"),
			peering.LivenessLossKeepBackends, peering.LivenessLossRemoveBackends, peering.LivenessLossTrustHealthCheck),
		oneOf(spec.DeletionPolicy, path.Child("deletionPolicy"), peering.DeletionPolicyDelete, peering.DeletionPolicyRetain),
		parameters(spec.Parameters, path.Child("parameters")),
		serviceOrigin(spec.Service, path.Child("service")),
	)
	if spec.Provider == "" {
		errs = append(errs, field.Required(path.Child("provider"), "the server has no default provider"))
	}
	if spec.OnLivenessLoss == peering.LivenessLossTrustHealthCheck && spec.HealthCheck == nil {
		errs = append(errs, field.Required(path.Child("healthCheck"), "onLivenessLoss is TrustHealthCheck, so there must be a check to trust"))
	}
	switch {
	case spec.PeerSelector == nil && spec.NodeSelector == nil:
		errs = append(errs, field.Required(path.Child("peerSelector"), "set peerSelector or nodeSelector; {} selects everything"))
	case spec.PeerSelector != nil && spec.NodeSelector != nil:
		errs = append(errs, field.Forbidden(path.Child("nodeSelector"), "may not be set together with peerSelector"))
	}
	return errs
}

func selector(s *metav1.LabelSelector, path *field.Path) field.ErrorList {
	if s == nil {
		return nil
	}
	if len(s.MatchLabels) > maxSelectorTerms {
		return field.ErrorList{field.TooMany(path.Child("matchLabels"), len(s.MatchLabels), maxSelectorTerms)}
	}
	return slices.Concat(
		metavalidation.ValidateLabels(s.MatchLabels, path.Child("matchLabels")),
		each(s.MatchExpressions, maxSelectorTerms, path.Child("matchExpressions"), selectorRequirement),
	)
}

func selectorRequirement(term metav1.LabelSelectorRequirement, path *field.Path) field.ErrorList {
	if len(term.Values) > maxSelectorValues {
		return field.ErrorList{field.TooMany(path.Child("values"), len(term.Values), maxSelectorValues)}
	}
	errs := metavalidation.ValidateLabelSelectorRequirement(term, metavalidation.LabelSelectorValidationOptions{}, path)
	// The first few errors show what is wrong. Thousands would make the response unreadable.
	return errs[:min(len(errs), 3)]
}

func bindingPorts(ports []peering.BindingPort, path *field.Path) field.ErrorList {
	if len(ports) == 0 {
		return field.ErrorList{field.Required(path, "give at least one port to listen on")}
	}
	name := distinctNames(len(ports), dnsLabel)
	listeners := sets.New[string]()
	return each(ports, maxBindingPorts, path, func(port peering.BindingPort, path *field.Path) field.ErrorList {
		errs := slices.Concat(
			name(port.Name, path.Child("name")),
			portNumber(port.Port, path.Child("port")),
			portReference(port.TargetPort, path.Child("targetPort")),
			protocol(cmp.Or(port.Protocol, peering.ProtocolTCP), path.Child("protocol")),
		)
		listener := fmt.Sprintf("%d/%.8s", port.Port, cmp.Or(port.Protocol, peering.ProtocolTCP))
		if listeners.Has(listener) {
			errs = append(errs, field.Duplicate(path.Child("port"), listener))
		}
		listeners.Insert(listener)
		return errs
	})
}

func parameters(values map[string]string, path *field.Path) field.ErrorList {
	if len(values) > maxParameters {
		return field.ErrorList{field.TooMany(path, len(values), maxParameters)}
	}
	if apivalidation.ValidateAnnotationsSize(values) != nil {
		return field.ErrorList{field.TooLong(path, "", apivalidation.TotalAnnotationSizeLimitB)}
	}
	return apivalidation.ValidateAnnotations(values, path)
}

func serviceOrigin(service *peering.ServiceOrigin, path *field.Path) field.ErrorList {
	if service == nil {
		return nil
	}
	return slices.Concat(
		required(dnsLabel, service.Name, path.Child("name")),
		required(printable(64), string(service.UID), path.Child("uid")),
		optionalOneOf(service.ExternalTrafficPolicy, path.Child("externalTrafficPolicy"),
			peering.ExternalTrafficPolicyCluster, peering.ExternalTrafficPolicyLocal),
		portNumber(cmp.Or(service.HealthCheckNodePort, 1), path.Child("healthCheckNodePort")),
		each(service.IPFamilies, 2, path.Child("ipFamilies"), func(family peering.IPFamily, path *field.Path) field.ErrorList {
			return oneOf(family, path, peering.IPFamilyIPv4, peering.IPFamilyIPv6)
		}),
		optionalBetween(service.SessionAffinityTimeoutSeconds, 0, secondsPerDay, path.Child("sessionAffinityTimeoutSeconds")),
		printable(64)(service.SpecHash, path.Child("specHash")),
	)
}
