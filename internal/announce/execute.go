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
	// renewedAt is zero until this process has set the lifetime.
	renewedAt time.Time
	lifetime  time.Duration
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
		h := holding{link: l.placements[ip].link.Index, renewedAt: time.Now(), lifetime: lifetime}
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
	if actions.CountClients {
		last, err := l.kernel.lastClients(time.Now(), l.isLocal)
		l.complain("Cannot tell which addresses have clients", err)
		l.rule.ClientsSeen(time.Now(), last)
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

func (l *loop) isLocal(ip netip.Addr) bool {
	_, own := l.survey.others[ip]
	_, held := l.held[ip]
	return own || held
}

// check notes an error, after which the next look leaves the address to the other hosts.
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
		endless := h.lifetime == forever && !h.renewedAt.IsZero()
		if !held || endless && lifetime == forever {
			continue
		}
		// If this process has just stood still, the address may have lapsed and gone to another host.
		if !endless && time.Since(h.renewedAt) > h.lifetime-lapseMargin && time.Since(l.surveyedAt) > lapseMargin {
			continue
		}
		h.renewedAt, h.lifetime = time.Now(), lifetime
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
	l.look(&config)
	actions := l.rule.Step(time.Now())
	l.release(actions.Release)
	if !config.Lone {
		l.renew(slices.Collect(maps.Keys(l.held)), rule.ExitLifetime)
	}
	if l.exchange != nil && len(actions.Take) == 0 {
		l.exchange.Send(l.rule.Status(time.Now()), actions.Heartbeat)
	}
}
