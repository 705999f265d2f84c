package rule

// This file has what a holder does: it announces, watches for a second holder, and settles which of them stays.

import (
	"maps"
	"net/netip"
	"slices"
	"time"
)

const (
	// A holder probes each address every quietPeriod, or every watchPeriod while it may have a rival that it
	// does not hear. With many addresses it takes longer, since it leaves routineGap between broadcasts.
	quietPeriod = time.Second
	watchPeriod = 200 * time.Millisecond
	routineGap  = 25 * time.Millisecond

	// For settleWithin after another machine has answered, a holder probes every contestPeriod.
	contestPeriod = 10 * time.Millisecond
	settleWithin  = 300 * time.Millisecond
	// settledAfter is how long the other machine must be silent before the holder announces again.
	settledAfter = 100 * time.Millisecond
	// defendPeriod is how often a holder announces against a stranger, as in RFC 5227.
	defendPeriod = 10 * time.Second
	// A holder repeats its announcement every refreshPeriod, since it may have been cut off when it took
	// the address. It leaves refreshGap between addresses, because switches limit the rate of ARP.
	refreshPeriod = 30 * time.Second
	refreshGap    = 200 * time.Millisecond

	// activeFor is how long a client counts as active, and how long a count of clients is used.
	activeFor = time.Second
	// A machine counts as one of our hosts for proberMemory after it has probed.
	proberMemory = 3 * time.Second
	maxProbers   = 64
)

// announcePauses separate the announcements of an address, any of which may be lost.
var announcePauses = []time.Duration{100 * time.Millisecond, time.Second, 2 * time.Second}

// holderState is the state of an address that this host holds.
type holderState struct {
	renew bool
	// suspect asks for a probe at once, because there may be a second holder.
	suspect bool

	// announceAt is when the next announcement is due, or zero. announced counts those before it.
	announceAt time.Time
	announced  int
	// refreshAt is when to begin again, once announceAt is zero.
	refreshAt time.Time

	// contestedSince is when another machine began to answer, or zero. answers counts its answers.
	contestedSince, answeredAt time.Time
	answers                    int
	// rivalProbes counts its probes since then, which show that its process runs.
	rivalProbes int
	defendedAt  time.Time
	yield       bool
}

func (s *step) take(a *address) {
	s.setClaim(a, Holding)
	s.Take = append(s.Take, a.ip)
	a.probedAt = s.now
	s.announce(a)
}

func (s *step) announce(a *address) {
	s.Announce, a.announceAt, a.refreshAt = append(s.Announce, a.ip), time.Time{}, s.now.Add(refreshPeriod)
	if a.announced < len(announcePauses) {
		a.announceAt = s.now.Add(announcePauses[a.announced])
		s.due(a.announceAt)
	}
	a.announced++
}

// announceAfterProbe waits for a probe's answer first. A holder that is about to yield
// must not announce: it would draw the other's clients, and reset their connections.
func (a *address) announceAfterProbe(now time.Time) {
	a.suspect, a.announceAt, a.announced = true, now, 0
}

func (s *step) hold(a *address) {
	if a.yield || s.drained && s.hasSuccessor(a, Standby, Seeking) {
		s.release(a, Standby)
		// The next step may have to seek it again.
		s.due(s.now.Add(burstPeriod))
		return
	}
	contested := !a.contestedSince.IsZero()
	if contested && a.unanswered >= probeCount && s.due(a.answeredAt.Add(settledAfter)) {
		a.holderState, a.answeredBy, contested = holderState{renew: a.renew, announceAt: s.now}, MAC{}, false
	}
	if a.announceAt.IsZero() && !contested && s.due(a.refreshAt) && s.due(s.refreshedAt.Add(refreshGap)) {
		a.announceAfterProbe(s.now)
		a.announced, s.refreshedAt = len(announcePauses), s.now
	}
	if a.suspect || contested && s.now.Sub(a.contestedSince) < settleWithin {
		if s.probeAfter(a, contestPeriod, MAC{}) {
			if a.suspect = false; !a.announceAt.IsZero() {
				a.announceAt = s.now.Add(probePeriod)
			}
			s.due(s.now.Add(contestPeriod))
		}
	}
	countLasts := activeFor
	if a.contestedByStranger() {
		countLasts = defendPeriod
	}
	switch {
	case contested && s.now.Sub(s.clientsCountedAt) > countLasts:
		s.CountClients = true
	case a.contestedByStranger() && s.maySend(a.defendedAt.Add(defendPeriod)):
		s.Announce, a.defendedAt = append(s.Announce, a.ip), s.now
	case !contested && !a.suspect && !a.announceAt.IsZero() && s.maySend(a.announceAt):
		s.announce(a)
	}
}

// contestedByStranger tells whether another machine has answered for longer than two of our hosts take to settle.
func (a *address) contestedByStranger() bool {
	return a.answeredAt.Sub(a.contestedSince) > settleWithin
}

// probeOldest sends a holder's routine probe, for the address that has waited longest.
func (s *step) probeOldest() {
	var oldest *address
	for _, a := range s.addresses {
		if a.claim == Holding && !a.Routed && (oldest == nil || a.probedAt.Before(oldest.probedAt)) {
			oldest = a
		}
	}
	period := quietPeriod
	if len(s.peers) == 0 || slices.ContainsFunc(s.peers, func(p *peer) bool { return !p.live }) {
		period = watchPeriod
	}
	if oldest != nil && s.due(s.routineProbeAt.Add(routineGap)) && s.probeAfter(oldest, period, MAC{}) {
		s.routineProbeAt = s.now
		s.due(s.now.Add(routineGap))
	}
}

// contest takes another machine's answer for an address that this host holds. Two holders may have no
// way to talk but probes. So each waits for a time that grows with its rank, and yields if the other still answers then.
func (h *Host) contest(now time.Time, a *address) {
	if a.contestedSince.IsZero() {
		a.contestedSince = now
		if !slices.ContainsFunc(h.addresses, func(other *address) bool { return other != a && !other.contestedSince.IsZero() }) {
			// After a partition, the other addresses have two holders too.
			for _, other := range h.addresses {
				other.suspect = other.claim == Holding
			}
		}
	}
	a.answeredAt = now
	a.answers++
	if h.clientsCountedAt.Before(a.contestedSince.Add(-activeFor)) {
		// The clients have yet to be counted, which takes longest on the host that has the most to lose.
		return
	}
	use := h.use(a)
	rank, winsTie := 2*int(use), winsTie(a.ip, a.MAC[:], a.answeredBy[:])
	if winsTie {
		rank++
	}
	// A stranger will not yield, but to give in would cut this host's clients off.
	if use == active && winsTie || use != unused && !h.isProber(now, a.answeredBy) {
		return
	}
	// Answers count as well as time, so that a host which was kept waiting for a CPU does not yield to one that has gone.
	patience := 2 * (rank + 1)
	// The other's kernel answers even while its process waits for a CPU, and so has not yet had its turn to yield.
	if use == active && a.rivalProbes <= patience {
		return
	}
	a.yield = a.answers > patience && now.Sub(a.contestedSince) >= time.Duration(patience)*contestPeriod
}

// usage is how much would be lost if a holder yielded.
type usage int

const (
	unused usage = iota
	// idle means that it has connections. They may be dead, if this is the host that was cut off.
	idle
	// usedSinceLoss means that a client was heard from after another host fell silent.
	usedSinceLoss
	active
)

func (h *Host) use(a *address) usage {
	switch last, ok := h.lastClient[a.ip]; {
	case !ok:
		return unused
	case last.Before(h.peerLostAt):
		return idle
	case h.clientsCountedAt.Sub(last) < activeFor:
		return active
	case h.peerLostAt.IsZero():
		return idle
	}
	return usedSinceLoss
}

// ClientsSeen tells the host when it last heard from a client on another machine, for each address that has any.
func (h *Host) ClientsSeen(now time.Time, last map[netip.Addr]time.Time) {
	h.lastClient, h.clientsCountedAt = last, now
}

func (h *Host) addProber(now time.Time, mac MAC) {
	if len(h.probers) == maxProbers {
		maps.DeleteFunc(h.probers, func(mac MAC, _ time.Time) bool { return !h.isProber(now, mac) })
	}
	if _, known := h.probers[mac]; known || len(h.probers) < maxProbers {
		h.probers[mac] = now
	}
}

func (h *Host) isProber(now time.Time, mac MAC) bool {
	return now.Before(h.probers[mac].Add(proberMemory))
}
