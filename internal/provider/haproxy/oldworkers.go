package haproxy

import (
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

const (
	// maxOldWorkers bounds the memory that long connections can pin. A bound on age
	// would cut every watch and database session some time after each reload.
	maxOldWorkers = 32

	// listingLifetime is how long a listing is trusted. It expires because a session
	// that was still being retried when it was listed may end up on another server.
	listingLifetime = 10 * time.Second
	// countLifetime is how long a listing is used for counting, so that a report on every balancer takes one listing.
	countLifetime = 250 * time.Millisecond
)

// oldWorkers reaches the connections that reloads have left behind. An old worker
// refuses every command about a server, but still lists and ends single sessions.
type oldWorkers struct {
	process  *process
	listings map[int]listing
}

// listing is the sessions that a worker had. An old worker accepts no new ones,
// so it need not be asked again about a server that is absent here.
type listing struct {
	sessions map[serverKey][]string
	taken    time.Time
}

// visit calls found for each matching server that has sessions in a worker.
func (o *oldWorkers) visit(match func(pid int, key serverKey) bool, found func(pid int, key serverKey, sessions []string) error) error {
	procs, err := o.process.processes()
	if err != nil {
		return err
	}
	listings := make(map[int]listing, len(procs.old))
	for _, pid := range procs.old {
		l := o.listings[pid]
		matches := func(key serverKey) bool { return match(pid, key) }
		if time.Since(l.taken) > listingLifetime || slices.ContainsFunc(slices.Collect(maps.Keys(l.sessions)), matches) {
			reply, err := o.process.askWorker(pid, "show sess")
			if err != nil {
				return err
			}
			l = listing{sessions: parseSessions(reply), taken: time.Now()}
			if reply == "" {
				// A reply lists at least the session of the command itself, so the worker did not get it. It is probably exiting.
				l.taken = time.Time{}
			}
		}
		listings[pid] = l
		for key, sessions := range l.sessions {
			if matches(key) {
				if err := found(pid, key, sessions); err != nil {
					return err
				}
			}
		}
	}
	o.listings = listings
	return nil
}

// refresh makes count right for the balancer's servers.
func (o *oldWorkers) refresh(b *balancer) error {
	procs := o.process.lastListed.Load()
	if procs != nil && len(procs.old) == len(o.listings) && !slices.ContainsFunc(procs.old, func(pid int) bool {
		l := o.listings[pid]
		age := time.Since(l.taken)
		return age > listingLifetime || age > countLifetime && slices.ContainsFunc(b.slots, func(s slot) bool { return l.sessions[s.key] != nil })
	}) {
		return nil
	}
	servers := sets.New[serverKey]()
	for _, s := range b.slots {
		servers.Insert(s.key)
	}
	return o.visit(func(_ int, key serverKey) bool { return servers.Has(key) }, func(int, serverKey, []string) error { return nil })
}

// count returns the number of a server's connections in the latest listings.
func (o *oldWorkers) count(key serverKey) (open int32) {
	for _, l := range o.listings {
		open += int32(len(l.sessions[key]))
	}
	return open
}

// cut ends the connections of the servers.
func (o *oldWorkers) cut(servers sets.Set[serverKey]) error {
	if len(servers) == 0 {
		return nil
	}
	return o.visit(func(_ int, key serverKey) bool { return servers.Has(key) }, o.end)
}

func (o *oldWorkers) end(pid int, _ serverKey, sessions []string) error {
	for _, session := range sessions {
		// Any reply means that the session or the worker has gone by itself.
		if _, err := o.process.askWorker(pid, "shutdown session "+session); err != nil {
			return err
		}
	}
	return nil
}

// tidy ends the connections of deleted balancers, and all those of the oldest
// workers beyond the bound. A worker exits with its last connection.
func (o *oldWorkers) tidy(all balancers) error {
	procs, err := o.process.processes()
	if err != nil || len(procs.old) == 0 {
		return err
	}
	surplus := procs.old[:max(0, len(procs.old)-maxOldWorkers)]
	exists := make(map[string]bool, len(all))
	for id := range all {
		exists[escapeName(id)] = true
	}
	return o.visit(func(pid int, key serverKey) bool {
		id, _, _ := strings.Cut(key.proxy, ":")
		return !exists[id] || slices.Contains(surplus, pid)
	}, o.end)
}
