package dns

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/miekg/dns"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	maxLabelLength = validation.DNS1123LabelMaxLength
	// maxNameLength does not count the final dot.
	maxNameLength = validation.DNS1123SubdomainMaxLength
)

// relativeName is a name within a domain: the apex, a member's label, or the name of a port's SRV records.
type relativeName string

const (
	// apex is the domain's own name, which has the addresses of all members.
	apex relativeName = "@"
	// markerName has the marker. Its underscore keeps it apart from the members' names.
	markerName relativeName = "_peer-apiserver"
)

func srvName(listener provider.Listener) relativeName {
	return relativeName("_" + listener.Name + "._" + strings.ToLower(string(listener.Protocol)))
}

func (n relativeName) isSRV() bool    { return strings.Contains(string(n), "._") }
func (n relativeName) isMember() bool { return isLabel(string(n)) }

// types returns the types of record that the provider keeps at the name. It never touches any other.
func (n relativeName) types() []uint16 {
	if n.isSRV() {
		return []uint16{dns.TypeSRV}
	}
	return []uint16{dns.TypeA, dns.TypeAAAA}
}

// hashedLabel makes a label from the name of a backend that cannot use a plain one. The hash keeps apart
// names that differ only in their dots, or beyond what fits in a label.
func hashedLabel(backend string) relativeName {
	suffix := fmt.Sprintf("-%.4x", sha256.Sum256([]byte(backend)))
	stem := strings.ReplaceAll(backend, ".", "-")
	return relativeName(stem[:min(len(stem), maxLabelLength-len(suffix))] + suffix)
}

// domain is the part of a zone that one balancer uses: NAME.NAMESPACE.zone and the names below it.
type domain struct {
	// name and zone are in lower case, and end in a dot.
	name, zone string
}

// domainOf refuses a binding whose name cannot be published.
func domainOf(ref provider.Ref, zone string) (domain, error) {
	d := domain{name: ref.Name + "." + ref.Namespace + "." + zone, zone: zone}
	switch {
	case !isLabel(ref.Name):
		// With dots, the binding a.b would have the name of member a of the binding b.
		return domain{}, provider.Unsupported("metadata.name: the dns provider needs a name with no dots and at most %d characters", maxLabelLength)
	case !d.fits(markerName):
		return domain{}, provider.Unsupported("metadata.name: %s", d.tooLong(markerName))
	}
	return d, nil
}

func (d domain) absolute(name relativeName) string {
	if name == apex {
		return d.name
	}
	return string(name) + "." + d.name
}

func (d domain) fits(name relativeName) bool {
	return len(withoutDot(d.absolute(name))) <= maxNameLength
}

func (d domain) tooLong(name relativeName) string {
	return fmt.Sprintf("%s is longer than the %d characters that DNS allows", withoutDot(d.absolute(name)), maxNameLength)
}

// parents returns the names above a name and below the zone's own.
func (d domain) parents(name relativeName) []string {
	var parents []string
	absolute := d.absolute(name)
	for _, start := range dns.Split(absolute)[1:] {
		if parent := absolute[start:]; len(parent) > len(d.zone) {
			parents = append(parents, parent)
		}
	}
	return parents
}

func isLabel(name string) bool { return len(validation.IsDNS1123Label(name)) == 0 }

func withoutDot(name string) string { return strings.TrimSuffix(name, ".") }
