package validation

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// WarningsForPeerEndpoint warns of values in a valid peer that are not in canonical form, such as
// 2001:DB8::1, and says how each is read.
func WarningsForPeerEndpoint(peer *peering.PeerEndpoint) []string {
	path := field.NewPath("spec")
	return slices.Concat(
		spellingWarnings(peer.Spec.Addresses, path.Child("addresses"), parseIP),
		portSpellingWarning(probePort(peer.Spec.Probe, path.Child("probe"))),
	)
}

// WarningsForLBBinding warns of values in a valid binding that are not in canonical form, such as
// 192.0.2.7/24, and says how each is read.
func WarningsForLBBinding(binding *peering.LBBinding) []string {
	path := field.NewPath("spec")
	warnings := slices.Concat(
		spellingWarnings(binding.Spec.Addresses, path.Child("addresses"), parseIP),
		spellingWarnings(binding.Spec.SourceRanges, path.Child("sourceRanges"), parseCIDR),
		portSpellingWarning(probePort(binding.Spec.HealthCheck, path.Child("healthCheck"))),
	)
	for i, port := range binding.Spec.Ports {
		warnings = append(warnings, portSpellingWarning(port.TargetPort, path.Child("ports").Index(i).Child("targetPort"))...)
	}
	return warnings
}

func spellingWarnings[T fmt.Stringer](values []string, path *field.Path, parse func(string, *field.Path) (T, *field.Error)) []string {
	var warnings []string
	for i, value := range values {
		if parsed, err := parse(value, path); err == nil && parsed.String() != value {
			warnings = append(warnings, fmt.Sprintf("%s: %q is read as %q", path.Index(i), value, parsed))
		}
	}
	return warnings
}

func portSpellingWarning(port *intstr.IntOrString, path *field.Path) []string {
	if !isQuotedNumber(port) {
		return nil
	}
	return []string{fmt.Sprintf("%s: %q is read as the number %s", path, port.StrVal, port.StrVal)}
}
