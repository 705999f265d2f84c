package dns

import (
	"fmt"
	"regexp"

	"github.com/miekg/dns"
)

// A marker is the TXT record at markerName that says which names of a domain belong to a balancer:
//
//	"peer-apiserver/v1" "BALANCER-ID" "@=DIGEST" "_pg._tcp=DIGEST" "db-1=DIGEST"
//
// The names let any replica delete the balancer without a zone transfer, and the digests tell it which
// names must change without reading them. Markers outlive releases, so this format must stay readable.
const (
	markerFormat = "peer-apiserver/v1"
	digestBytes  = 6
)

var markerEntry = regexp.MustCompile(`^(@|[a-z0-9-]{1,63}|_[a-z0-9-]{1,62}\._[a-z]{1,62})=([0-9a-f]+)$`)

func (p publisher) marker(id string, r records) *dns.TXT {
	marker := &dns.TXT{Hdr: p.header(markerName, dns.TypeTXT), Txt: []string{markerFormat, id}}
	for _, name := range r.names() {
		marker.Txt = append(marker.Txt, string(name)+"="+digest(r[name]))
	}
	return marker
}

// ownership is what the TXT records at markerName say to one balancer.
type ownership struct {
	// all has every one of those records, and markers those with the balancer's ID. There is at
	// most one marker, unless someone has copied it.
	all, markers []dns.RR
	// digests has an entry for each name that the balancer owns.
	digests map[relativeName]string
	// otherID is set if there is a marker of another balancer.
	otherID string
}

func (o ownership) exists() bool { return len(o.markers) > 0 }

// parseOwnership ignores records that are not TXT, such as the CNAME of a wildcard.
func parseOwnership(id string, answer []dns.RR) (ownership, error) {
	o := ownership{digests: map[relativeName]string{}}
	for _, record := range answer {
		txt, ok := record.(*dns.TXT)
		if !ok {
			continue
		}
		o.all = append(o.all, txt)
		if len(txt.Txt) < 2 || txt.Txt[0] != markerFormat {
			continue
		}
		if txt.Txt[1] != id {
			o.otherID = txt.Txt[1]
			continue
		}
		o.markers = append(o.markers, txt)
		for _, entry := range txt.Txt[2:] {
			parts := markerEntry.FindStringSubmatch(entry)
			if parts == nil {
				return ownership{}, fmt.Errorf("the TXT record at %s has been edited: %.80q is not NAME=DIGEST; remove that string", withoutDot(txt.Hdr.Name), entry)
			}
			o.digests[relativeName(parts[1])] = parts[2]
		}
	}
	return o, nil
}
