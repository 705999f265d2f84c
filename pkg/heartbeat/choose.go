package heartbeat

import (
	"slices"
	"time"
)

// maxLinksPerURL is how many connections to one URL are tried at once.
const maxLinksPerURL = 3

// routes is what decides when a further link is opened, and to which server.
type routes struct {
	// links are in the order in which they were opened. There are several only while all owe an answer.
	links   []*link
	servers []backoff
	// onlyReplica means that a new connection to the same URL cannot reach a better replica.
	onlyReplica bool

	duration   time.Duration // of the lease
	roundTrip  time.Duration // smoothed
	lastAnswer time.Time
}

// backoff spaces the attempts at one server.
type backoff struct {
	failures int
	retryAt  time.Time
}

// overdueAt returns when every link will be overdue, or false if one owes no answer.
func (r *routes) overdueAt() (at time.Time, owed bool) {
	for i, l := range r.links {
		if l.waitingSince.IsZero() {
			return at, false
		}
		allowed := overdueAfter(r.duration, r.roundTrip)
		if i > 0 && len(r.servers) > 1 {
			allowed = overdueAfter(r.duration, 0) // the lease is running out, so hurry
		}
		if due := l.waitingSince.Add(allowed); due.After(at) {
			at = due
		}
	}
	return at, true
}

// choose returns the server for a further link, if one should be opened now, and the link that must
// make room for it, if any. It goes through the servers in order, starting at current.
func (r *routes) choose(current int, now time.Time) (server int, replace *link, ok bool) {
	if at, owed := r.overdueAt(); !owed || now.Before(at) {
		return 0, nil, false
	}
	for i := range r.servers {
		candidate := (current + i) % len(r.servers)
		if !now.Before(r.servers[candidate].retryAt) && r.hasRoom(candidate) {
			return candidate, nil, true
		}
	}
	for i, l := range r.links {
		switch {
		case now.Before(r.servers[l.server].retryAt):
		case r.isHopeless(i, now):
			return l.server, l, true
		case r.pathSeemsDead(l.server) && r.linksTo(l.server) < maxLinksPerURL:
			return l.server, nil, true
		}
	}
	return 0, nil, false
}

// hasRoom says whether a further link to server may reach a replica that no link has reached.
func (r *routes) hasRoom(server int) bool {
	if len(r.servers) > 1 || r.onlyReplica {
		return r.linksTo(server) == 0
	}
	return len(r.links) < maxLinksPerURL
}

func (r *routes) linksTo(server int) (count int) {
	for _, l := range r.links {
		if l.server == server {
			count++
		}
	}
	return count
}

// onlyAwaitsHandshakes says whether every link is waiting in a server's queue of handshakes, and a
// new connection could only join that queue.
func (r *routes) onlyAwaitsHandshakes() bool {
	return r.onlyReplica && !slices.ContainsFunc(r.links, func(l *link) bool { return !l.dialed || l.conn != nil })
}

// pathSeemsDead says whether no link to server gets its bytes acknowledged, as when a NAT has
// forgotten them. A new connection may get through.
func (r *routes) pathSeemsDead(server int) bool {
	return !slices.ContainsFunc(r.links, func(l *link) bool { return l.server == server && !l.unacknowledged })
}

// isHopeless says whether a new connection has a better chance than links[i].
func (r *routes) isHopeless(i int, now time.Time) bool {
	l := r.links[i]
	switch waited := l.waited(now); {
	case waited < requestTimeout(r.duration):
		return false
	case !l.seemsAlive():
		return true
	case len(r.servers) > 1 || r.onlyReplica || i < maxLinksPerURL-1:
		return false
	default:
		// A balancer may have a working replica by now, or all may be overloaded. So only the last
		// link is replaced, each time after waiting as long as the silence had lasted before it.
		return waited >= l.waitingSince.Sub(r.lastAnswer)
	}
}
