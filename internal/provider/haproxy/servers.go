package haproxy

// This file decides which commands turn HAProxy's servers into a balancer's. It sends none.

import (
	"fmt"
	"net/netip"
	"reflect"
	"strconv"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// step is commands that are sent in one line, so that HAProxy carries them out with no wait in between.
type step []string

// stepSuccesses are the replies to a step that is not silent. A server that still
// has connections cannot be deleted, and restartCheck then leaves it down.
var stepSuccesses = []string{"New server registered", "changed from", "Server deleted", "still has connections"}

func set(key serverKey, what string) string { return fmt.Sprintf("set server %s %s", key, what) }

// serverSteps returns the steps that turn the live servers into the
// balancer's. Those that give traffic come before those that take it away.
func serverSteps(b *balancer, live liveServers) []step {
	var give, take []step
	found := 0
	// update brings an existing server up to date. checks are the steps for its check, if it has one.
	update := func(key serverKey, s *hostlb.Server, checks []step) {
		found++
		l, weight := live[key], s.EffectiveWeight()
		if s.Standby && !l.backup {
			// It must gain no traffic before the reload that makes it a backup.
			weight = min(weight, l.weight)
		}
		if address, _ := netip.ParseAddr(l.address); address != s.Target.Addr() || l.port != strconv.Itoa(int(s.Target.Port())) {
			give = append(give, step{set(key, fmt.Sprintf("addr %s port %d", s.Target.Addr(), s.Target.Port()))})
		}
		give = append(give, checks...)
		if weight > l.weight {
			give = append(give, step{set(key, fmt.Sprint("weight ", weight))})
		} else if weight < l.weight {
			take = append(take, step{set(key, fmt.Sprint("weight ", weight))})
		}
		if l.disabled && s.State != hostlb.Unlisted {
			give = append(give, step{set(key, "state ready")})
		}
	}
	failsOpen := b.Spec.FailsOpen()
	for _, s := range b.slots {
		if live[s.key].exists {
			update(s.key, s.Server, b.healthSteps(s, live))
		} else if s.State != hostlb.Unlisted {
			give = append(give, b.add(s.key, s.Server))
		}
		if !failsOpen {
			continue
		}
		if twin := live[s.key.twin()]; twin.exists {
			update(twin.key, s.Server, uncheckedSteps(twin))
		} else if s.State != hostlb.Unlisted {
			give = append(give, b.addTwin(s))
		}
	}
	if found < len(live) {
		take = append(take, straySteps(b, live)...)
	}
	return append(give, take...)
}

// healthSteps returns the steps that keep an existing server's health as it should be.
func (b *balancer) healthSteps(s slot, live liveServers) []step {
	l := live[s.key]
	if b.Spec.HealthCheck == nil {
		return uncheckedSteps(l)
	}
	steps := checkTargetSteps(l, s.Server)
	if standIn := live[s.standIn]; standIn.exists {
		steps = append(steps, checkTargetSteps(standIn, s.Server)...)
	}
	return append(steps, b.checkSteps(s, live)...)
}

// uncheckedSteps brings up a server that was set down by hand, and has no check to do that.
func uncheckedSteps(l liveServer) []step {
	if l.down && !l.disabled {
		return []step{{set(l.key, "health up")}}
	}
	return nil
}

// straySteps takes traffic from the servers that are not in the state. They were
// added by hand, or just before a crash. The next reload drops them.
func straySteps(b *balancer, live liveServers) (steps []step) {
	known := make(map[serverKey]bool, len(b.slots))
	for _, s := range b.slots {
		for _, key := range b.withTwin(s.key) {
			known[key] = true
		}
	}
	for key, l := range live {
		if !known[key] && l.weight > 0 {
			steps = append(steps, step{set(key, "weight 0")})
		}
	}
	return steps
}

// withdrawalSteps returns the steps of a change that only takes servers out of service, and none for any other.
// They can be sent before HAProxy has listed its servers, which takes long for a large balancer.
func withdrawalSteps(old, next *balancer) (steps []step) {
	if len(old.slots) != len(next.slots) || !reflect.DeepEqual(&old.Spec, &next.Spec) {
		return nil
	}
	for i, s := range next.slots {
		switch was, is := old.slots[i].EffectiveWeight(), s.EffectiveWeight(); {
		case old.slots[i].key != s.key, old.slots[i].Standby != s.Standby, is != was && is > 0:
			return nil
		case is != was:
			for _, key := range next.withTwin(s.key) {
				steps = append(steps, step{set(key, "weight 0")})
			}
		}
	}
	return steps
}

// add creates a server. With a health check it is down until it passes.
func (b *balancer) add(key serverKey, s *hostlb.Server) step {
	create := step{fmt.Sprintf("add server %s %s", key, b.serverWords(s))}
	if b.connectionLimit() > 0 {
		// Old workers may have connections to it. applyLimit raises this.
		create = append(create, setLimit(key, lowestLimit))
	}
	if b.Spec.HealthCheck == nil {
		return append(create, set(key, "state ready"))
	}
	// A new server is in maintenance, where its health cannot be set, and it
	// leaves maintenance as up. Drain mode keeps connections away in between.
	return append(create, "enable health "+key.String(), set(key, "state drain"), set(key, "health down"), set(key, "state ready"))
}

func deletion(key serverKey) step { return step{set(key, "state maint"), "del server " + key.String()} }

// restartCheck has a server checked at once, and keeps it down until it passes.
// HAProxy has no command for that, but it does check a new server at once.
func (b *balancer) restartCheck(key serverKey, s *hostlb.Server) step {
	return append(deletion(key), b.add(key, s)...)
}

// checkSteps returns the steps that keep the check of an existing server running, and its verdict up to date.
//
// HAProxy cuts a server's connections when its check fails, so the check of a draining server is switched off.
// A stand-in, a second server with the same address and weight 0, is checked in its place.
func (b *balancer) checkSteps(s slot, live liveServers) (steps []step) {
	l, standIn := live[s.key], live[s.standIn]
	needsStandIn := false
	switch {
	case s.State != hostlb.Unlisted && l.disabled && (l.down || l.result == noResult):
		// Whether it passes is unknown, and to leave maintenance would put it up.
		steps = append(steps, b.restartCheck(s.key, s.Server))
	case !s.CutsOnFailedCheck():
		needsStandIn = s.State == provider.BackendDraining
		if l.checking {
			steps = append(steps, step{"disable health " + s.key.String()})
		}
	case l.outOfDate() && standIn.up():
		steps = append(steps, step{set(s.key, "health up"), "enable health " + s.key.String()})
	case l.outOfDate() && (l.down || standIn.result == failed):
		steps = append(steps, b.restartCheck(s.key, s.Server))
	case l.outOfDate():
		// It may have connections, so it is neither set down nor created again. A stopping server
		// keeps them, and gets no new ones until it passes. The stand-in is there to be checked at once.
		needsStandIn = true
		if !l.stopping || !l.checking {
			steps = append(steps, step{set(s.key, "health stopping"), "enable health " + s.key.String()})
		}
	case !l.checking:
		steps = append(steps, step{"enable health " + s.key.String()})
	case l.missedFirstCheck(), l.down && l.result == failed && l.weight == 0 && s.EffectiveWeight() > 0:
		// A failing backend that turns Ready has probably restarted, and the next one may leave before a period is over.
		steps = append(steps, b.restartCheck(s.key, s.Server))
	}

	switch {
	case needsStandIn && !standIn.exists:
		add := b.add(s.standIn, standInFor(s.Server))
		if l.up() && !l.outOfDate() {
			add = append(add, set(s.standIn, "health up"))
		}
		steps = append(steps, add)
	case needsStandIn && (standIn.missedFirstCheck() || standIn.disabled || !standIn.checking):
		steps = append(steps, b.restartCheck(s.standIn, standInFor(s.Server)))
	case !needsStandIn && standIn.exists:
		steps = append(steps, deletion(s.standIn))
	}
	return steps
}

func standInFor(s *hostlb.Server) *hostlb.Server {
	standIn := *s
	standIn.Weight, standIn.Number, standIn.Standby = 0, s.Number+ringSize, false
	return &standIn
}

func (l liveServer) up() bool { return l.exists && !l.down && !l.stopping }

// outOfDate reports whether the server's state may no longer be the truth, since it has been draining or unlisted.
func (l liveServer) outOfDate() bool {
	return l.hasCheck && (l.stopping || !l.checking && l.weight == 0)
}

// missedFirstCheck reports whether a server is down with no failure to show for it. That happens when
// its first check falls due in the midst of the step that adds it. The next is a whole period later.
func (l liveServer) missedFirstCheck() bool {
	return l.down && l.health == 0 && l.result != failed && !l.inProgress && l.ageSeconds > maxSpreadMillis/1000
}
