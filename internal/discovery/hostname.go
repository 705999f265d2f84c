package discovery

import (
	"net/netip"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// ShortHostname returns the first label of a machine's name, which is all that
// spec.hostname can hold, or nothing if that is not a DNS label.
func ShortHostname(name string) string {
	if _, err := netip.ParseAddr(name); err == nil {
		return ""
	}
	label, _, _ := strings.Cut(strings.ToLower(name), ".")
	if len(validation.IsDNS1123Label(label)) > 0 {
		return ""
	}
	return label
}
