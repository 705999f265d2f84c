package rule

// This file follows the other hosts by their heartbeats.

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"
)

const (
	heartbeatPeriod = 100 * time.Millisecond
	// helloPeriod is for a silent host, so that the end of a partition is noticed soon.
	helloPeriod = 50 * time.Millisecond
	// silentAfter allows for two lost heartbeats.
	silentAfter = 330 * time.Millisecond
	// updatingFor is how long after a change a host is taken to be getting the others too.
	updatingFor = time.Second
)

// Claim is a host's part in one address. Its values are sent in heartbeats.
type Claim uint8

// The claims.
const (
	// Unable means that the host cannot serve the address.
	Unable Claim = iota
	// Standby means that it could, and leaves that to another host.
	Standby
	// Seeking means that it takes the address as soon as nobody answers for it.
	Seeking
	// Holding means that it has the address.
	Holding
)

// Version is that of the last change of a balancer that a host has applied. The leader gives all hosts the same.
type Version struct {
	Term     int64 `json:"term"`
	Sequence int64 `json:"sequence"`
}

// Before tells whether v is of an earlier change than other.
func (v Version) Before(other Version) bool {
	return cmp.Or(cmp.Compare(v.Term, other.Term), cmp.Compare(v.Sequence, other.Sequence)) < 0
}

// Status is what a heartbeat says.
type Status struct {
	Drained bool
	Version Version
	// Updating means that Version has just changed. Hosts that follow the leader differ for moments, and are not stale.
	Updating bool
	// Exiting means that this is the process's last heartbeat, and that what it holds stays for ExitLifetime.
	Exiting bool
	// Claims leaves out the addresses that the host is Unable to serve.
	Claims map[netip.Addr]Claim
}

// peer is another host.
type peer struct {
	name string
	// Status is empty unless the host is live.
	Status
	live            bool
	heardAt, sentAt time.Time
	// leftBehind has the claims of its last heartbeat, if that was Exiting.
	leftBehind map[netip.Addr]Claim
}

func (h *Host) setPeers(names []string) {
	peers := make([]*peer, len(names))
	for i, name := range slices.Sorted(slices.Values(names)) {
		peers[i] = cmp.Or(h.peer(name), &peer{name: name})
	}
	h.peers = peers
}

func (h *Host) peer(name string) *peer {
	if i := slices.IndexFunc(h.peers, func(p *peer) bool { return p.name == name }); i >= 0 {
		return h.peers[i]
	}
	return nil
}

// SetVersion tells the host how current it is. The first call, before Observe, gives the version on disk.
func (h *Host) SetVersion(now time.Time, version Version) {
	if version != h.version && !h.started.IsZero() {
		h.updatedAt = now
	}
	h.version = version
}

// Status returns what the host's heartbeats say now.
func (h *Host) Status(now time.Time) Status {
	status := h.standing(now)
	status.Claims = make(map[netip.Addr]Claim, len(h.addresses))
	for _, a := range h.addresses {
		if a.claim != Unable {
			status.Claims[a.ip] = a.claim
		}
	}
	return status
}

// standing is Status without the claims.
func (h *Host) standing(now time.Time) Status {
	return Status{Drained: h.drained, Exiting: h.exiting, Version: h.version, Updating: now.Before(h.updatedAt.Add(updatingFor))}
}

// Heard tells the host of a heartbeat. The caller has checked that it is authentic and newer than the last.
func (h *Host) Heard(now time.Time, name string, status Status) {
	p := h.peer(name)
	if p == nil {
		return
	}
	if !p.live || !maps.Equal(p.Claims, status.Claims) {
		for _, a := range h.addresses {
			held, holds := p.Claims[a.ip] == Holding, status.Claims[a.ip] == Holding
			switch {
			case a.claim == Holding && (!p.live || held != holds):
				// Clients may have learned that host's MAC.
				a.announceAfterProbe(now)
			case a.claim != Holding && held && !holds:
				a.handedOver = true
			}
			if !holds && a.lastHolder == name {
				a.lastHolder = ""
			}
		}
	}
	if !p.live {
		p.sentAt = time.Time{}
	}
	if p.Status, p.live, p.heardAt, p.leftBehind = status, true, now, nil; status.Exiting && !status.Drained {
		p.leftBehind = status.Claims
	}
}

// Exit makes the next step send the last heartbeats.
func (h *Host) Exit() { h.exiting, h.statusChanged = true, true }

// Unheard names the other hosts that are silent.
func (h *Host) Unheard() (names []string) {
	for _, p := range h.peers {
		if !p.live {
			names = append(names, p.name)
		}
	}
	return names
}

func (s *step) expirePeers() {
	for _, p := range s.peers {
		if p.live && s.due(p.heardAt.Add(silentAfter)) {
			p.live, p.Status, s.peerLostAt = false, Status{}, s.now
		}
	}
}

func (s *step) sendHeartbeats() {
	for _, p := range s.peers {
		period := heartbeatPeriod
		if !p.live {
			period = helloPeriod
		}
		if s.statusChanged || s.due(p.sentAt.Add(period)) {
			s.Heartbeat, p.sentAt = append(s.Heartbeat, p.name), s.now
			s.due(s.now.Add(period))
		}
	}
	s.statusChanged = false
}

// hasSuccessor tells whether a live host that is not drained has one of these claims on an address.
func (h *Host) hasSuccessor(a *address, claims ...Claim) bool {
	return slices.ContainsFunc(h.peers, func(p *peer) bool { return !p.Drained && slices.Contains(claims, p.Claims[a.ip]) })
}
