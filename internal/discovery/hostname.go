package discovery

import (
	"net/netip"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// ShortHostname returns the first label of a machine's name, since spec.hostname must be a single
// DNS label. It returns "" for an IP address or an invalid label.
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
