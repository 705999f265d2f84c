package dns

// This file has the ways to read and write the zone.

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var errUpdateRefused = errors.New("refused the update (REFUSED)")

// lookup returns the records at a name. It returns none only if the zone itself says that there are none,
// and a Conflict if the name is out of the zone's reach.
func (c *connection) lookup(ctx context.Context, name string, rrtype uint16) ([]dns.RR, error) {
	query := new(dns.Msg).SetQuestion(name, rrtype)
	query.RecursionDesired = false
	reply, err := c.exchange(ctx, query)
	if err != nil {
		return nil, err
	}
	if obstacle, ok := findObstacle(reply, name, c.zone); ok {
		return nil, provider.Conflict("%s", obstacle.violation())
	}
	switch {
	case reply.Rcode == dns.RcodeRefused:
		return nil, c.errorf("refused a query (REFUSED); it must serve the zone %s, and let the key %s query it", withoutDot(c.zone), c.key)
	case reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError:
		return nil, c.errorf("failed a query (%s); its log may say that the zone %s is not loaded", rcodeName(reply.Rcode), withoutDot(c.zone))
	case !reply.Authoritative:
		return nil, c.notAuthoritative(reply)
	case reply.Truncated:
		return nil, c.errorf("truncated its answer for %s", withoutDot(name))
	}
	// After a CNAME, the answer goes on with the records of its target.
	return slices.DeleteFunc(reply.Answer, func(record dns.RR) bool { return !strings.EqualFold(record.Header().Name, name) }), nil
}

// findObstacle looks in a reply for a delegation or a DNAME within the zone that hides the name.
func findObstacle(reply *dns.Msg, name, zone string) (absence, bool) {
	for _, record := range slices.Concat(reply.Answer, reply.Ns) {
		owner, rrtype := dns.CanonicalName(record.Header().Name), record.Header().Rrtype
		switch {
		case !dns.IsSubDomain(zone, owner) || !dns.IsSubDomain(owner, name):
		case rrtype == dns.TypeDNAME:
			return absence{name: owner, rrtype: dns.TypeDNAME}, true
		case owner != zone && (rrtype == dns.TypeNS || rrtype == dns.TypeSOA):
			// A server that also has the child zone answers from that, with its SOA record.
			return absence{name: owner, rrtype: dns.TypeNS}, true
		}
	}
	return absence{}, false
}

func (c *connection) readOwnership(ctx context.Context, d domain, id string) (ownership, error) {
	answer, err := c.lookup(ctx, d.absolute(markerName), dns.TypeTXT)
	if err != nil {
		return ownership{}, err
	}
	return parseOwnership(id, answer)
}

// isCurrent tells whether the marker is still as it was read. It asks by a prerequisite where it can, because
// answers can lag behind updates, as in a zone that BIND signs inline.
func (c *connection) isCurrent(ctx context.Context, d domain, id string, have ownership) (bool, error) {
	switch {
	case have.exists():
		return c.send(ctx, inClass(dns.ClassINET, have.all), nil)
	case len(have.all) == 0:
		return c.send(ctx, []dns.RR{absence{name: d.absolute(markerName), rrtype: dns.TypeTXT}.record()}, nil)
	}
	// These records may have come from a wildcard, which no prerequisite sees.
	now, err := c.readOwnership(ctx, d, id)
	return err == nil && digest(now.all) == digest(have.all), err
}

// hasDrifted tells whether a name's records differ from those that were written.
func (c *connection) hasDrifted(ctx context.Context, d domain, name relativeName, written string) (bool, error) {
	var found []dns.RR
	for _, rrtype := range name.types() {
		answer, err := c.lookup(ctx, d.absolute(name), rrtype)
		if _, hidden := errors.AsType[*provider.RefusedError](err); hidden {
			// The prerequisites of the repair will find what hides it.
			return true, nil
		} else if err != nil {
			return false, err
		}
		found = append(found, answer...)
	}
	return digest(found) != written, nil
}

// send sends an update. It returns false if a prerequisite does not hold, so that nothing has changed.
func (c *connection) send(ctx context.Context, prerequisites, changes []dns.RR) (bool, error) {
	reply, err := c.exchange(ctx, updateMessage(c.zone, prerequisites, changes))
	if err != nil {
		return false, err
	}
	switch reply.Rcode {
	case dns.RcodeSuccess:
		return true, nil
	case dns.RcodeNameError, dns.RcodeYXDomain, dns.RcodeNXRrset, dns.RcodeYXRrset:
		return false, nil
	case dns.RcodeRefused:
		return false, c.errorf("%w; it must be the primary of %s, and let the key %s update A, AAAA, SRV and TXT records there", errUpdateRefused, withoutDot(c.zone), c.key)
	case dns.RcodeServerFailure:
		return false, c.errorf("failed the update (SERVFAIL); its log has the cause, such as a journal that it cannot write or a limit on records")
	}
	return false, c.errorf("rejected the update (%s)", rcodeName(reply.Rcode))
}

// violated returns the prerequisites that do not hold. A failed update does not say which, so each is sent alone, with no changes.
func (c *connection) violated(ctx context.Context, absences []absence) ([]absence, error) {
	var violated []absence
	for _, a := range absences {
		holds, err := c.send(ctx, []dns.RR{a.record()}, nil)
		if err != nil {
			return nil, err
		}
		if !holds {
			violated = append(violated, a)
		}
	}
	return violated, nil
}
