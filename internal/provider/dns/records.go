package dns

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// records has the records of a domain by name. A name with none is still claimed for the balancer.
type records map[relativeName][]dns.RR

// publication is what a balancer's domain should hold.
type publication struct {
	records records
	skipped []v1alpha1.SkippedBackend
	// degraded is set if a backend is skipped for a cause that is not its own.
	degraded string
}

// publisher turns balancers into records. It does no I/O.
type publisher struct {
	domain   domain
	ttl      uint32
	settings settings
}

// publish leaves out the members whose names are in taken, which says what is in the way of each.
func (p publisher) publish(balancer provider.Balancer, taken map[relativeName]string) (publication, error) {
	all, err := p.bindingNames(balancer.Spec.Listeners)
	if err != nil {
		return publication{}, err
	}
	members, skipped := chooseMembers(p.domain, balancer, p.settings)
	result := publication{records: all, skipped: skipped}
	size, published := all.writeSize(), 0
	for i, m := range members {
		// A member whose name is taken uses up room too. Otherwise each would let in another, whose name may also be taken.
		own := p.recordsOf(m, balancer.Spec.Listeners)
		size += own.recordsSize() + nameSize(m.label)
		switch {
		case i >= maxMembers || size > maxWriteSize:
			result.skip(m, reasonTooManyBackends, "the binding has more backends than the dns provider can publish")
		case taken[m.label] != "":
			result.skip(m, v1alpha1.ReasonConflict, taken[m.label])
		default:
			published++
			for name, added := range own {
				all[name] = append(all[name], added...)
			}
		}
	}
	// Members on one machine share an address.
	all[apex] = dns.Dedup(all[apex], nil)
	if result.degraded != "" {
		result.degraded = fmt.Sprintf("%d of %d backends are published. %s", published, len(members), result.degraded)
	}
	slices.SortFunc(result.skipped, func(a, b v1alpha1.SkippedBackend) int { return strings.Compare(a.Name, b.Name) })
	return result, nil
}

func (p *publication) skip(m member, reason, message string) {
	p.skipped = append(p.skipped, v1alpha1.SkippedBackend{Name: m.Name, Reason: reason, Message: message})
	p.degraded = cmp.Or(p.degraded, m.Name+" is skipped: "+message)
}

// bindingNames returns the names that a balancer has even with no members.
func (p publisher) bindingNames(listeners []provider.Listener) (records, error) {
	names := records{apex: nil}
	for _, listener := range listeners {
		// As in Kubernetes, a port with no name has no SRV records.
		if listener.Name == "" {
			continue
		}
		if !p.domain.fits(srvName(listener)) {
			return nil, provider.Unsupported("ports: %s", p.domain.tooLong(srvName(listener)))
		}
		names[srvName(listener)] = nil
	}
	if names.writeSize() > maxWriteSize/2 {
		return nil, provider.Unsupported("ports: their names leave too little room for backends in one DNS update; use fewer ports or shorter names")
	}
	return names, nil
}

// recordsOf returns what one member adds to the domain.
func (p publisher) recordsOf(m member, listeners []provider.Listener) records {
	own := records{}
	for _, address := range m.Addresses {
		own[m.label] = append(own[m.label], p.addressRecord(m.label, address))
		// Even with publishNotReadyAddresses, a drain must send the clients of the binding's own name elsewhere.
		if m.State != provider.BackendDraining {
			own[apex] = append(own[apex], p.addressRecord(apex, address))
		}
	}
	for _, listener := range listeners {
		if port, ok := m.TargetPort(listener); ok && listener.Name != "" {
			name := srvName(listener)
			own[name] = append(own[name], &dns.SRV{
				Hdr: p.header(name, dns.TypeSRV), Priority: srvPriority(m.Backend), Weight: uint16(m.Weight), Port: port, Target: p.domain.absolute(m.label),
			})
		}
	}
	return own
}

func (p publisher) addressRecord(name relativeName, address netip.Addr) dns.RR {
	if address.Is4() {
		return &dns.A{Hdr: p.header(name, dns.TypeA), A: address.AsSlice()}
	}
	return &dns.AAAA{Hdr: p.header(name, dns.TypeAAAA), AAAA: address.AsSlice()}
}

func (p publisher) header(name relativeName, rrtype uint16) dns.RR_Header {
	return dns.RR_Header{Name: p.domain.absolute(name), Rrtype: rrtype, Class: dns.ClassINET, Ttl: p.ttl}
}

func (r records) names() []relativeName { return slices.Sorted(maps.Keys(r)) }

// digest is a short hash of some records and their TTLs. Order and case do not count, since a server may change both.
func digest(set []dns.RR) string {
	lines := make([]string, len(set))
	for i, record := range set {
		lines[i] = strings.ToLower(record.String())
	}
	slices.Sort(lines)
	return fmt.Sprintf("%.*x", digestBytes, sha256.Sum256([]byte(strings.Join(lines, "\n"))))
}
