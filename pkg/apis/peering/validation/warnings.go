package validation

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// WarningsForPeerEndpoint gives the canonical spelling of values in a valid peer that have another.
func WarningsForPeerEndpoint(peer *peering.PeerEndpoint) []string {
	path := field.NewPath("spec")
	return slices.Concat(
		spellings(peer.Spec.Addresses, path.Child("addresses"), parseIP),
		portSpelling(probePort(peer.Spec.Probe, path.Child("probe"))),
	)
}

// WarningsForLBBinding gives the canonical spelling of values in a valid binding that have another.
func WarningsForLBBinding(binding *peering.LBBinding) []string {
	path := field.NewPath("spec")
	warnings := slices.Concat(
		spellings(binding.Spec.Addresses, path.Child("addresses"), parseIP),
		spellings(binding.Spec.SourceRanges, path.Child("sourceRanges"), parseCIDR),
		portSpelling(probePort(binding.Spec.HealthCheck, path.Child("healthCheck"))),
	)
	for i, port := range binding.Spec.Ports {
		warnings = append(warnings, portSpelling(port.TargetPort, path.Child("ports").Index(i).Child("targetPort"))...)
	}
	return warnings
}

func spellings[T fmt.Stringer](values []string, path *field.Path, parse func(string, *field.Path) (T, *field.Error)) []string {
	var warnings []string
	for i, value := range values {
		if parsed, err := parse(value, path); err == nil && parsed.String() != value {
			warnings = append(warnings, fmt.Sprintf("%s: %q is read as %q", path.Index(i), value, parsed))
		}
	}
	return warnings
}

func portSpelling(port *intstr.IntOrString, path *field.Path) []string {
	if !isQuotedNumber(port) {
		return nil
	}
	return []string{fmt.Sprintf("%s: %q is read as the number %s", path, port.StrVal, port.StrVal)}
}
