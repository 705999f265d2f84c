package dns

import (
	"fmt"
	"maps"
	"slices"

	"github.com/miekg/dns"
	"k8s.io/apimachinery/pkg/util/sets"
)

// update is one RFC 2136 message. The server makes all of its changes at once if every prerequisite
// holds, and otherwise none.
type update struct {
	// unchanged is the prerequisite that the TXT records at markerName are still as they were read.
	unchanged []dns.RR
	absences  []absence
	changes   []dns.RR
}

// absence is the prerequisite that a name has no record of some type, or with dns.TypeANY none at all.
// Unlike a query, it is not fooled by a wildcard.
type absence struct {
	name   string
	rrtype uint16
	// member is set if only this member depends on it, and not the whole balancer.
	member relativeName
}

func (a absence) record() dns.RR {
	return &dns.ANY{Hdr: dns.RR_Header{Name: a.name, Rrtype: a.rrtype, Class: dns.ClassNONE}}
}

// violation describes the case that the prerequisite does not hold.
func (a absence) violation() string {
	switch name := withoutDot(a.name); a.rrtype {
	case dns.TypeANY, dns.TypeA, dns.TypeAAAA:
		return name + " has a record that does not belong to this binding"
	case dns.TypeNS:
		return name + " is delegated to another zone"
	default:
		return fmt.Sprintf("%s has a %s record, which does not belong to this binding", name, dns.TypeToString[a.rrtype])
	}
}

func (u *update) prerequisites() []dns.RR {
	all := slices.Clone(u.unchanged)
	for _, a := range u.absences {
		all = append(all, a.record())
	}
	return all
}

// writeUpdate returns the update that makes a domain hold want and its marker. It has no changes if it does already.
func writeUpdate(d domain, have ownership, want records, marker *dns.TXT) *update {
	u := &update{unchanged: inClass(dns.ClassINET, have.all)}
	if !have.exists() {
		// What was read may have come from a wildcard.
		u.unchanged, u.absences = nil, []absence{{name: marker.Hdr.Name, rrtype: dns.TypeANY}}
	}
	parents := sets.New[string]()
	for _, name := range want.names() {
		if have.digests[name] != digest(want[name]) {
			_, owned := have.digests[name]
			u.write(d, name, want[name], owned)
			parents.Insert(d.parents(name)...)
		}
	}
	// A server accepts records below a delegation or a DNAME, but never answers with them.
	for _, parent := range sets.List(parents) {
		u.absences = append(u.absences, absence{name: parent, rrtype: dns.TypeNS}, absence{name: parent, rrtype: dns.TypeDNAME})
	}
	u.clearUnwanted(d, have, want)
	if digest(have.markers) != digest([]dns.RR{marker}) {
		u.changes = slices.Concat(u.changes, inClass(dns.ClassNONE, have.markers), []dns.RR{marker})
	}
	return u
}

// deleteUpdate returns the update that removes all that a balancer owns.
func deleteUpdate(d domain, have ownership) *update {
	u := &update{unchanged: inClass(dns.ClassINET, have.all), changes: inClass(dns.ClassNONE, have.markers)}
	u.clearUnwanted(d, have, nil)
	return u
}

// write replaces the records of a name that the balancer owns, or else claims the name.
func (u *update) write(d domain, name relativeName, set []dns.RR, owned bool) {
	// Beside a CNAME, the server would drop the new records and still report success.
	forbidden := []uint16{dns.TypeCNAME, dns.TypeNS}
	switch {
	case owned:
		u.clear(d, name)
	case name.isMember():
		// A member gives up its name at each restart, and a record such as SSHFP must not keep it from coming back.
		forbidden = append(forbidden, name.types()...)
	default:
		forbidden = []uint16{dns.TypeANY}
	}
	for _, rrtype := range forbidden {
		a := absence{name: d.absolute(name), rrtype: rrtype}
		if name.isMember() {
			a.member = name
		}
		u.absences = append(u.absences, a)
	}
	u.changes = append(u.changes, set...)
}

func (u *update) clearUnwanted(d domain, have ownership, want records) {
	for _, name := range slices.Sorted(maps.Keys(have.digests)) {
		if _, wanted := want[name]; !wanted {
			u.clear(d, name)
		}
	}
}

func (u *update) clear(d domain, name relativeName) {
	for _, rrtype := range name.types() {
		u.changes = append(u.changes, &dns.ANY{Hdr: dns.RR_Header{Name: d.absolute(name), Rrtype: rrtype, Class: dns.ClassANY}})
	}
}

// inClass copies records into the form that refers to them in an update. As prerequisites, those of
// class INET must be exactly the name's records of that type. As changes, those of class NONE are deleted.
func inClass(class uint16, set []dns.RR) []dns.RR {
	copies := make([]dns.RR, len(set))
	for i, record := range set {
		copies[i] = dns.Copy(record)
		copies[i].Header().Class, copies[i].Header().Ttl = class, 0
	}
	return copies
}

func updateMessage(zone string, prerequisites, changes []dns.RR) *dns.Msg {
	message := new(dns.Msg).SetUpdate(zone)
	// An update has its prerequisites where a reply has answers, and its changes where that has authorities.
	message.Answer, message.Ns, message.Compress = prerequisites, changes, true
	return message
}
