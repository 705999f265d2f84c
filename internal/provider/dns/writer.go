package dns

import (
	"context"

	"github.com/miekg/dns"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// writer carries out one call of Ensure.
type writer struct {
	*connection
	publisher
	request provider.Request
	// taken has the members' names that this call has found to be someone else's.
	taken map[relativeName]string
}

func (w *writer) run(ctx context.Context) (publication, error) {
	for attempt := range maxAttempts {
		pause(ctx, attempt)
		want, err := w.publish(w.request.Balancer, w.taken)
		if err != nil {
			return publication{}, err
		}
		have, err := w.readOwnership(ctx, w.domain, w.request.ID)
		switch {
		case err != nil:
			return publication{}, err
		case have.exists() && w.request.PreserveBackends:
			return publication{}, nil
		case !have.exists() && have.otherID != "":
			return publication{}, provider.Conflict("%s belongs to a binding of another installation, with the ID %.64s", withoutDot(w.domain.name), have.otherID)
		}
		if done, err := w.attempt(ctx, have, want.records); done || err != nil {
			return want, err
		}
	}
	return publication{}, keepsChanging(w.domain)
}

// attempt returns false and no error if another attempt may succeed.
func (w *writer) attempt(ctx context.Context, have ownership, want records) (done bool, err error) {
	if w.request.Resync {
		if err := w.noteDrift(ctx, have, want); err != nil {
			return false, err
		}
	}
	u := writeUpdate(w.domain, have, want, w.marker(w.request.ID, want))
	// An update with no changes is sent too. Its prerequisites show that the marker which was read is the current one.
	if done, err := w.send(ctx, u.prerequisites(), u.changes); done || err != nil {
		return done, err
	}
	return false, w.findConflicts(ctx, have, u)
}

// noteDrift blanks the digest of each name whose records someone has changed, so that it is written again.
func (w *writer) noteDrift(ctx context.Context, have ownership, want records) error {
	for _, name := range want.names() {
		if have.digests[name] != digest(want[name]) {
			// It is about to be written anyway.
			continue
		}
		drifted, err := w.hasDrifted(ctx, w.domain, name, have.digests[name])
		if err != nil {
			return err
		}
		if drifted {
			have.digests[name] = ""
		}
	}
	return nil
}

// findConflicts learns why an update failed. A conflict over a member's name only leaves that member out:
// refusing the whole request would keep dead members published for as long as the conflict lasts.
func (w *writer) findConflicts(ctx context.Context, have ownership, failed *update) error {
	violated, err := w.violated(ctx, failed.absences)
	if err != nil {
		return err
	}
	// If the marker has changed, the records in the way may be our own, as from a late update of the last leader.
	if current, err := w.isCurrent(ctx, w.domain, w.request.ID, have); !current {
		return err
	}
	for _, a := range violated {
		if a.member == "" && !have.exists() && a.rrtype == dns.TypeANY {
			return provider.Conflict("%s; remove that, or give the binding another name. If someone has deleted the TXT record at %s, the binding's own records count as someone else's",
				a.violation(), withoutDot(w.domain.absolute(markerName)))
		}
		if a.member == "" {
			return provider.Conflict("%s; remove that, or give the binding another name", a.violation())
		}
		w.taken[a.member] = a.violation()
	}
	return nil
}
