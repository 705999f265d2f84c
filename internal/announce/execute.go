package announce

// This file carries out what the rule decides.

import (
	"errors"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// forever is the lifetime of a lone host's addresses.
	forever time.Duration = 0
	// lapseMargin is less than any other host takes to find an address free.
	lapseMargin = 100 * time.Millisecond
	// retryPeriod is how long a host leaves an address to the others after an error.
	retryPeriod = time.Second
)

// holding is an address on the machine.
type holding struct {
	link int
	// endless means that this process has given it no lifetime. Otherwise it is there until lastsUntil at least.
	endless    bool
	lastsUntil time.Time
}

func newHolding(link int, lifetime time.Duration) holding {
	return holding{link: link, endless: lifetime == forever, lastsUntil: time.Now().Add(lifetime)}
}

// clientCount is the result of lastClients.
type clientCount struct {
	began time.Time
	last  map[netip.Addr]time.Time
	err   error
}

type failure struct {
	problem
	until time.Time
}

func problemOf(action string, err error) problem {
	if errors.Is(err, fs.ErrPermission) {
		return newProblem(v1alpha1.ReasonMissingCapability, "cannot %s: %v; peer-balancer needs CAP_NET_ADMIN and CAP_NET_RAW", action, err)
	}
	return newProblem(v1alpha1.ReasonCannotAnnounce, "cannot %s: %v", action, err)
}

func (l *loop) execute(actions *rule.Actions) {
	l.release(actions.Release)
	lifetime := rule.Lifetime
	if l.current.Lone {
		lifetime = forever
	}
	var taken []netip.Addr
	for _, ip := range actions.Take {
		// After a probe that could not be sent, the silence means nothing.
		if _, failed := l.failures[ip]; failed {
			continue
		}
		h := newHolding(l.placements[ip].link.Index, lifetime)
		if l.check(ip, "add the address", l.kernel.add(ip, h.link, lifetime)) {
			l.held[ip], taken = h, append(taken, ip)
		}
	}
	for _, ip := range actions.Announce {
		if _, held := l.held[ip]; held {
			// The rule repeats announcements, so one that fails is like one that is lost.
			l.complain("Cannot announce an address", l.wireOf(ip).announce(ip))
		}
	}
	for _, probe := range actions.Probes {
		err := l.wireOf(probe.Address).probe(probe)
		if _, held := l.held[probe.Address]; !held {
			l.check(probe.Address, "probe for the address", err)
		}
	}
	if l.exchange != nil && len(actions.Heartbeat) > 0 {
		l.exchange.Send(l.rule.Status(time.Now()), actions.Heartbeat)
	}
	l.renew(actions.Renew, lifetime)
	if actions.CountClients && l.counted == nil {
		l.counted = l.countClients()
	}
	if len(taken) > 0 {
		l.Takeovers.Add(uint64(len(taken)))
		l.logger.Info("Took addresses", "addresses", taken)
	}
}

func (l *loop) wireOf(ip netip.Addr) *wire {
	p := l.placements[ip]
	return l.wires[wireFor(ip, &p)]
}

// countClients works in the background, because a busy host has too many sockets to read between two heartbeats.
func (l *loop) countClients() <-chan clientCount {
	counted, s := make(chan clientCount, 1), l.survey
	go func() {
		count := clientCount{began: time.Now()}
		count.last, count.err = lastClients(count.began, s.isLocal)
		counted <- count
	}()
	return counted
}

// check notes an error, after which the next survey leaves the address to the other hosts.
func (l *loop) check(ip netip.Addr, action string, err error) (ok bool) {
	if err != nil {
		l.failures[ip] = failure{problemOf(action, err), time.Now().Add(retryPeriod)}
		l.complain("Cannot "+action, err)
	}
	return err == nil
}

func (l *loop) release(addresses []netip.Addr) {
	var released []netip.Addr
	for _, ip := range addresses {
		if h, held := l.held[ip]; held && l.check(ip, "remove the address", l.kernel.remove(ip, h.link)) {
			delete(l.held, ip)
			released = append(released, ip)
		}
	}
	if len(released) > 0 {
		l.logger.Info("Gave up addresses", "addresses", released, "drained", l.current.Drained)
	}
}

func (l *loop) renew(addresses []netip.Addr, lifetime time.Duration) {
	for _, ip := range addresses {
		h, held := l.held[ip]
		if !held || h.endless && lifetime == forever {
			continue
		}
		// If this process has just been paused, the address may have lapsed and gone to another host.
		if !h.endless && time.Since(h.lastsUntil) > lapseMargin {
			continue
		}
		h = newHolding(h.link, lifetime)
		if l.check(ip, "renew the address", l.kernel.renew(ip, h.link, lifetime)) {
			l.held[ip] = h
		}
	}
}

// leave ends Run. It hands the addresses over, or keeps them for long enough that a restart moves nothing.
func (l *loop) leave() {
	config := *l.config.Load()
	if !l.options.DataPlaneOutlives {
		config.Addresses = nil
	}
	l.observe(&config)
	l.rule.Exit()
	actions := l.rule.Step(time.Now())
	l.release(actions.Release)
	if !config.Lone {
		l.renew(slices.Collect(maps.Keys(l.held)), rule.ExitLifetime)
	}
	if l.exchange != nil {
		status := l.rule.Status(time.Now())
		for _, ip := range actions.Take {
			delete(status.Claims, ip)
		}
		l.exchange.Send(status, actions.Heartbeat)
	}
}
