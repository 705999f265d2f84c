// Package rule decides which balancer host holds a floating address. It is pure: it does no I/O and
// reads no clock. The caller tells a Host what happens, and carries out the Actions that Step returns.
//
// The network segment is the arbiter. A host takes only an address that nobody answers for
// (seek.go), and goes on probing while it holds one (hold.go). Heartbeats (peers.go) choose the
// host that tries, and make that quick. Without them there is still one holder.
package rule

import (
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"
)

const (
	// Lifetime is how long the kernel keeps an address that is not renewed. It takes whole seconds.
	Lifetime = time.Second
	// RenewPeriod is how often the caller must call Observe.
	RenewPeriod = 250 * time.Millisecond

	// burstSize probes and announcements are sent in each burstPeriod at most, so that no receive buffer overflows.
	burstSize   = 64
	burstPeriod = 2 * time.Millisecond
)

// MAC identifies a machine on a segment.
type MAC [6]byte

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// View is what a host knows of itself.
type View struct {
	Name string
	// Others names the hosts with which it exchanges heartbeats.
	Others  []string
	Drained bool
	// Addresses has all that it may have to hold or to remove.
	Addresses map[netip.Addr]Local
}

// Local is one address as a host's own kernel shows it.
type Local struct {
	// Routed means that all hosts hold it at once.
	Routed bool
	// Usable means that the host could serve it now.
	Usable bool
	// Present means that the host has added it, perhaps in an earlier process, and that it is still there.
	Present bool
	// MAC is that of the interface on the address's subnet.
	MAC MAC
}

// Probe asks who has an address.
type Probe struct {
	Address netip.Addr
	// To is zero for a broadcast, which other hosts must pass to Probed. Otherwise only that machine need see it.
	To MAC
}

// Actions are what a host is to do now, in the order of the fields.
type Actions struct {
	Release, Take, Announce []netip.Addr
	Probes                  []Probe
	// Renew has the addresses that the last Observe found present, once.
	Renew []netip.Addr
	// Heartbeat names the hosts that are to be sent Status.
	Heartbeat []string
	// CountClients asks for a call of ClientsSeen.
	CountClients bool
	// Wake is when to call Step again, if nothing happens before.
	Wake time.Time
}

// Host is the state of one balancer host. Its zero value is ready for use, by one goroutine.
type Host struct {
	name    string
	drained bool
	exiting bool
	started time.Time

	version   Version
	updatedAt time.Time

	// addresses is in order, so that the same events give the same actions.
	addresses []*address
	byIP      map[netip.Addr]*address
	// peers is in order of name. peerLostAt is when one last fell silent.
	peers      []*peer
	peerLostAt time.Time
	// statusChanged makes the next step send heartbeats at once.
	statusChanged bool

	// probers has when each machine last probed for one of the addresses, as our hosts do and strangers do not.
	probers map[MAC]time.Time
	// lastClient is the last call of ClientsSeen, which was at clientsCountedAt.
	lastClient       map[netip.Addr]time.Time
	clientsCountedAt time.Time

	burstStart time.Time
	burstSent  int
	// routineProbeAt is when the last of the holder's routine probes was sent.
	routineProbeAt time.Time
	// refreshedAt is when it last repeated an announcement as a routine.
	refreshedAt time.Time
}

// address is a host's state for one address.
type address struct {
	ip netip.Addr
	Local
	claim Claim
	// listed is false once the View no longer has it.
	listed bool

	// probedAt is when the last probe was sent. unanswered counts the probes since the last answer.
	probedAt   time.Time
	unanswered int
	// answeredBy is the other machine that last answered for it.
	answeredBy MAC

	search
	holderState
}

// Observe tells the host what its kernel shows now.
func (h *Host) Observe(now time.Time, view View) {
	if h.byIP == nil {
		h.started, h.byIP, h.probers = now, map[netip.Addr]*address{}, map[MAC]time.Time{}
	}
	h.statusChanged = h.statusChanged || h.drained != view.Drained
	h.name, h.drained = view.Name, view.Drained
	h.setPeers(view.Others)
	for _, a := range h.addresses {
		if _, a.listed = view.Addresses[a.ip]; !a.listed {
			a.Usable = false
		}
	}
	for ip, local := range view.Addresses {
		a := h.byIP[ip]
		if a == nil {
			a = &address{ip: ip, listed: true}
			h.byIP[ip] = a
		}
		a.Local = local
		switch {
		case local.Present && a.claim != Holding:
			// The kernel has answered for it all along, as through a restart, so nobody else has taken it.
			h.setClaim(a, Holding)
			a.announceAfterProbe(now)
		case !local.Present && a.claim == Holding:
			// It has lapsed while this process was paused. To renew it would add it again, without a probe.
			h.setClaim(a, Standby)
		}
		a.renew = local.Present
	}
	if len(h.addresses) != len(h.byIP) {
		h.addresses = slices.SortedFunc(maps.Values(h.byIP), func(a, b *address) int { return a.ip.Compare(b.ip) })
	}
}

// setClaim starts a new part in an address's life, and forgets the last.
func (h *Host) setClaim(a *address, claim Claim) {
	if a.claim == claim {
		return
	}
	if claim == Holding || claim == Unable {
		a.search = search{}
	}
	a.claim, a.holderState, h.statusChanged = claim, holderState{}, true
	a.probedAt, a.unanswered, a.answeredBy = time.Time{}, 0, MAC{}
}

// step is one call of Step.
type step struct {
	*Host
	now time.Time
	Actions
}

// Step returns what to do now. Call it after each batch of events, and at Actions.Wake.
func (h *Host) Step(now time.Time) Actions {
	s := &step{Host: h, now: now, Actions: Actions{Wake: now.Add(RenewPeriod)}}
	s.expirePeers()
	for _, a := range h.addresses {
		switch {
		case !a.Usable:
			s.release(a, Unable)
		case a.Routed:
			s.route(a)
		case a.claim == Holding:
			s.hold(a)
		default:
			s.seek(a)
		}
		if a.renew {
			s.Renew, a.renew = append(s.Renew, a.ip), false
		}
		if !a.listed {
			delete(h.byIP, a.ip)
		}
	}
	h.addresses = slices.DeleteFunc(h.addresses, func(a *address) bool { return !a.listed })
	s.probeOldest()
	s.sendHeartbeats()
	return s.Actions
}

// route holds an address along with all other hosts. A drained host does so only if no other does.
func (s *step) route(a *address) {
	switch {
	case s.drained && s.hasSuccessor(a, Holding):
		s.release(a, Standby)
	case a.claim == Holding:
	case s.drained && slices.ContainsFunc(s.peers, func(p *peer) bool { return p.leftBehind[a.ip] == Holding && !s.due(p.heardAt.Add(ExitLifetime)) }):
		// That host is restarting, and its machine still has the address.
	case !s.drained || s.due(s.started.Add(silentAfter)):
		s.Take = append(s.Take, a.ip)
		s.setClaim(a, Holding)
	}
}

// release gives an address up, if the host has it.
func (s *step) release(a *address, claim Claim) {
	if a.claim == Holding {
		s.Release = append(s.Release, a.ip)
	}
	s.setClaim(a, claim)
}

// due tells whether a time has come. If not, the host wakes up then.
func (s *step) due(t time.Time) bool {
	if !t.After(s.now) {
		return true
	}
	if t.Before(s.Wake) {
		s.Wake = t
	}
	return false
}

// maySend tells whether a packet is due, and fits into a burst. If so, the caller must send it.
func (s *step) maySend(t time.Time) bool {
	if !s.due(t) {
		return false
	}
	if !s.now.Before(s.burstStart.Add(burstPeriod)) {
		s.burstStart, s.burstSent = s.now, 0
	}
	if s.burstSent == burstSize {
		return s.due(s.burstStart.Add(burstPeriod))
	}
	s.burstSent++
	return true
}

// probeAfter sends a probe if the last one is at least this old.
func (s *step) probeAfter(a *address, pause time.Duration, to MAC) (sent bool) {
	if !s.maySend(a.probedAt.Add(pause)) {
		return false
	}
	s.Probes = append(s.Probes, Probe{Address: a.ip, To: to})
	a.probedAt = s.now
	a.unanswered++
	return true
}

// Finding tells who else has an address, apart from a live host.
type Finding struct {
	// HeldBy is a host that has fallen silent, and whose machine still answers.
	HeldBy string
	// Stranger is some other machine that answers, or zero.
	Stranger MAC
}

// Finding returns what the host's probes show.
func (h *Host) Finding(now time.Time, ip netip.Addr) Finding {
	switch a := h.byIP[ip]; {
	case a == nil, a.claim == Holding && !a.contestedByStranger():
		return Finding{}
	case a.answeredBy != MAC{} && a.lastHolder != "" && (now.Sub(a.freeSince) < 2*ExitLifetime || h.isProber(now, a.answeredBy)):
		return Finding{HeldBy: a.lastHolder}
	default:
		return Finding{Stranger: a.answeredBy}
	}
}
