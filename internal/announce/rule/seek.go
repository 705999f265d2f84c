package rule

// This file decides when a host takes an address.

import (
	"bytes"
	"crypto/sha256"
	"net/netip"
	"time"
)

const (
	// An address is free after probeCount probes with no answer, probePeriod apart.
	probeCount  = 3
	probePeriod = 50 * time.Millisecond
	// handOverWait follows the one probe for an address that its holder has just given up.
	handOverWait = 10 * time.Millisecond
	// A step that is more than lateAfter late may not have seen all answers, and probes again. After maxProbes
	// it goes ahead, or a host that is always late would never take an address.
	lateAfter = 100 * time.Millisecond
	maxProbes = 10

	// While another machine answers, it is asked every pollPeriod. For lapseWindow after the holder has
	// fallen silent, it is asked every probePeriod, because the address of a dead process lapses then.
	pollPeriod  = 200 * time.Millisecond
	lapseWindow = 3 * Lifetime

	// deferFor is how long to wait for a better host to start seeking. It may see things differently, and never do so.
	deferFor = 500 * time.Millisecond

	// ExitLifetime is what a clean exit leaves on an address, so that a restart moves nothing.
	ExitLifetime = 15 * time.Second
)

// search is the state of an address that this host could take.
type search struct {
	// freeSince is zero while a live host holds it.
	freeSince time.Time
	// lastHolder is the host that last said it holds it, unless it has since said otherwise.
	lastHolder string
	handedOver bool
}

func (s *step) seek(a *address) {
	for _, p := range s.peers {
		if p.Claims[a.ip] == Holding {
			s.setClaim(a, Standby)
			a.search = search{lastHolder: p.name}
			return
		}
	}
	if a.freeSince.IsZero() {
		a.freeSince = s.now
	}
	if s.defers(a) {
		s.setClaim(a, Standby)
		a.handedOver = false
		return
	}
	s.setClaim(a, Seeking)

	probes, wait := probeCount, probePeriod
	if a.handedOver {
		probes, wait = 1, handOverWait
	}
	switch {
	case a.unanswered == 0:
		s.probeAfter(a, s.pollPause(a), a.answeredBy)
	case a.unanswered < probes, a.unanswered < maxProbes && s.now.After(a.probedAt.Add(wait+lateAfter)):
		s.probeAfter(a, wait, MAC{})
	case s.maySend(a.probedAt.Add(wait)):
		s.take(a)
		return
	}
	if a.unanswered > 0 {
		s.due(a.probedAt.Add(wait))
	}
}

func (s *step) pollPause(a *address) time.Duration {
	if a.lastHolder != "" && s.now.Sub(a.freeSince) < lapseWindow {
		return probePeriod
	}
	// At most a thousand polls a second, since this can last.
	return max(pollPeriod, time.Duration(len(s.addresses))*time.Millisecond)
}

// defers tells whether to leave a free address to a better host.
func (s *step) defers(a *address) bool {
	overdue := s.due(a.freeSince.Add(deferFor))
	if overdue && a.claim == Seeking {
		// Two hosts that each find the other better must not go on giving way.
		return false
	}
	own := s.standing(s.now)
	for _, p := range s.peers {
		if claim := p.Claims[a.ip]; (claim == Seeking || claim == Standby && !overdue) && better(a.ip, p.name, &p.Status, s.name, &own) {
			return true
		}
	}
	return false
}

// better tells whether host x should take a free address rather than host y.
func better(ip netip.Addr, x string, xStatus *Status, y string, yStatus *Status) bool {
	staleBeside := func(a, b *Status) bool { return a.Version.Before(b.Version) && !a.Updating }
	switch {
	case xStatus.Drained != yStatus.Drained:
		return yStatus.Drained
	case staleBeside(xStatus, yStatus):
		return false
	case staleBeside(yStatus, xStatus):
		return true
	}
	return winsTie(ip, []byte(x), []byte(y))
}

// winsTie orders two hosts, by name or by MAC, in a way that spreads addresses over them.
// Hosts of different releases must agree on it.
func winsTie(ip netip.Addr, x, y []byte) bool {
	xHash, yHash := sha256.Sum256(append(ip.AsSlice(), x...)), sha256.Sum256(append(ip.AsSlice(), y...))
	return bytes.Compare(xHash[:], yHash[:]) > 0
}

// Answered tells the host that another machine has answered for an address, or announced it.
func (h *Host) Answered(now time.Time, ip netip.Addr, from MAC) {
	a := h.byIP[ip]
	if a == nil || a.Routed || a.claim != Seeking && a.claim != Holding {
		return
	}
	a.answeredBy, a.unanswered, a.handedOver = from, 0, false
	if a.claim == Holding {
		h.contest(now, a)
	}
}

// Probed tells the host that another machine has broadcast a probe for an address.
func (h *Host) Probed(now time.Time, ip netip.Addr, from MAC) {
	a := h.byIP[ip]
	if a == nil || a.Routed {
		return
	}
	h.addProber(now, from)
	switch {
	case a.claim == Holding:
		a.suspect = true
		if !a.contestedSince.IsZero() && from == a.answeredBy {
			a.rivalProbes++
		}
	case a.claim == Seeking && winsTie(ip, from[:], a.MAC[:]):
		// Hosts that do not hear each other's heartbeats would otherwise take it at the same moment.
		a.unanswered, a.handedOver = 0, false
	}
}
