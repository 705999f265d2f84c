package announce

// This file feeds the rule with what happens on the machine and the network.

import (
	"context"
	"maps"
	"net/netip"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/beat"
	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// idlePeriod is how often a host with no addresses looks at its networks.
	idlePeriod = 2 * time.Second
	// eventBuffer holds several answers for each address. Past that, events are dropped.
	eventBuffer = 8192
)

// loop is the state of Run.
type loop struct {
	*Announcer
	logger klog.Logger
	rule   rule.Host
	kernel kernel

	sightings  chan sighting
	heartbeats chan beat.Heartbeat
	wires      map[wireKey]*wire
	// exchange is nil while there are no other hosts, or the port cannot be opened.
	exchange *beat.Exchange

	// counted is nil unless the clients are being counted.
	counted <-chan clientCount

	// These are from the last survey of the kernel, which began at surveyedAt.
	current    *Config
	survey     *survey
	surveyedAt time.Time
	placements map[netip.Addr]placement
	networks   []netip.Prefix

	// held has the addresses that are on the machine.
	held map[netip.Addr]holding
	// failures keeps an address that could not be added or announced out of use for a while.
	failures map[netip.Addr]failure
	// complaints has the last error that was logged with each message.
	complaints map[string]string
	reportedAt time.Time
}

// Run announces until ctx ends.
func (a *Announcer) Run(ctx context.Context) {
	l := &loop{
		Announcer: a, logger: klog.FromContext(ctx),
		sightings: make(chan sighting, eventBuffer), heartbeats: make(chan beat.Heartbeat, eventBuffer),
		wires: map[wireKey]*wire{}, survey: &survey{},
		held: map[netip.Addr]holding{}, failures: map[netip.Addr]failure{}, complaints: map[string]string{},
	}
	defer l.close()
	timer := time.NewTimer(0)
	for nextSurvey := time.Now(); ; {
		select {
		case <-ctx.Done():
			l.leave()
			return
		case <-a.configChanged:
			nextSurvey = time.Now()
		case s := <-l.sightings:
			if !l.saw(s) {
				// Most of a segment's ARP is about other addresses.
				continue
			}
		case heartbeat := <-l.heartbeats:
			l.rule.Heard(time.Now(), heartbeat.From, heartbeat.Status)
		case count := <-l.counted:
			l.counted = nil
			l.complain("Cannot tell which addresses have clients", count.err)
			l.rule.ClientsSeen(count.began, count.last)
		case <-timer.C:
		}
		l.rule.SetVersion(time.Now(), *a.version.Load())
		if !time.Now().Before(nextSurvey) {
			l.observe(a.config.Load())
			if nextSurvey = l.surveyedAt.Add(rule.RenewPeriod); len(l.placements) == 0 {
				nextSurvey = l.surveyedAt.Add(idlePeriod)
			}
		}
		// An answer that has arrived must count before the rule concludes that there was none.
		l.takeWaitingEvents()
		actions := l.rule.Step(time.Now())
		l.execute(&actions)
		l.reportIfDue(len(actions.Take)+len(actions.Release) > 0)
		timer.Reset(min(time.Until(actions.Wake), time.Until(nextSurvey)))
	}
}

func (l *loop) takeWaitingEvents() {
	for range len(l.sightings) {
		l.saw(<-l.sightings)
	}
	for range len(l.heartbeats) {
		heartbeat := <-l.heartbeats
		l.rule.Heard(time.Now(), heartbeat.From, heartbeat.Status)
	}
}

func (l *loop) saw(s sighting) (relevant bool) {
	// A second interface on the same segment answers this host's own probes.
	if _, relevant = l.placements[s.address]; !relevant || l.survey.isOwnMAC(s.from) {
		return false
	}
	if s.probe {
		l.rule.Probed(time.Now(), s.address, s.from)
	} else {
		l.rule.Answered(time.Now(), s.address, s.from)
	}
	return true
}

// offer drops an event rather than block the goroutine that reads a socket.
func offer[T any](events chan<- T) func(T) {
	return func(event T) {
		select {
		case events <- event:
		default:
		}
	}
}

// observe surveys the kernel, and tells the rule what this host can hold.
func (l *loop) observe(config *Config) {
	l.current, l.surveyedAt = config, time.Now()
	l.connect()
	s, err := l.kernel.survey()
	if len(config.Addresses) > 0 {
		l.complain("Cannot read this machine's network", err)
	}
	view := rule.View{Name: config.Name, Drained: config.Drained, Addresses: map[netip.Addr]rule.Local{}}
	for _, other := range config.Others {
		view.Others = append(view.Others, other.Name)
	}
	if err == nil {
		l.survey, l.networks = s, s.networks()
		l.findHeld(view.Addresses)
	}
	maps.DeleteFunc(l.failures, func(_ netip.Addr, f failure) bool { return l.surveyedAt.After(f.until) })

	l.placements = make(map[netip.Addr]placement, len(config.Addresses))
	wires := map[wireKey]bool{}
	for ip, mode := range config.Addresses {
		var p placement
		if err == nil {
			p = l.place(ip, mode, wires)
		} else {
			p = unusable(v1alpha1.ReasonCannotAnnounce, "cannot read the machine's network: %v", err)
		}
		l.placements[ip] = p
		h, present := l.held[ip]
		// One on the wrong interface, as after a change of mode, is released first.
		usable := p.usable && (!present || h.link == p.link.Index)
		view.Addresses[ip] = rule.Local{Routed: mode == v1alpha1.AnnounceRouted, Usable: usable, Present: present, MAC: p.mac()}
	}
	for key, w := range l.wires {
		if !wires[key] {
			// Closing a packet socket takes tens of milliseconds, which a hand-over cannot spare.
			go w.close()
			delete(l.wires, key)
		}
	}
	l.rule.Observe(time.Now(), view)
}

// findHeld brings held up to date with the survey, and adds to view the addresses that must go.
func (l *loop) findHeld(view map[netip.Addr]rule.Local) {
	for _, ip := range l.options.Leftovers {
		l.held[ip] = holding{}
	}
	l.options.Leftovers = nil
	for ip := range l.current.Addresses {
		if _, known := l.held[ip]; !known {
			l.held[ip] = holding{}
		}
	}
	for ip, h := range l.held {
		found, present := l.survey.ours[ip]
		if !present {
			if h.link != 0 {
				l.logger.Info("An address has lapsed, or another program has removed it", "address", ip)
			}
			delete(l.held, ip)
			continue
		}
		// The kernel rounds the time that is left up to a second.
		if h.link = found.link; h.lastsUntil.Before(time.Now()) {
			h.lastsUntil = l.surveyedAt.Add(max(found.left-time.Second, 0))
		}
		l.held[ip], view[ip] = h, rule.Local{Present: true}
	}
}

// place adds to survey.place what can go wrong in this process. It notes in wires the socket that the address needs.
func (l *loop) place(ip netip.Addr, mode v1alpha1.AnnounceMode, wires map[wireKey]bool) placement {
	p := l.survey.place(ip, mode)
	if !p.usable {
		return p
	}
	if key := wireFor(ip, &p); mode != v1alpha1.AnnounceRouted {
		if wires[key] = true; l.wires[key] == nil {
			w, err := openWire(p.link.Interface, ip.Is6(), offer(l.sightings))
			if err != nil {
				return placement{problem: problemOf("open a socket on "+p.link.Name, err)}
			}
			l.wires[key] = w
		}
	}
	if f, failed := l.failures[ip]; failed {
		return placement{problem: f.problem}
	}
	if l.current.DataPlaneDown {
		p.usable, p.problem = l.current.Lone, newProblem(v1alpha1.ReasonDataPlaneDown, "HAProxy does not answer")
	}
	return p
}

// connect keeps the heartbeats' port open while there are other hosts.
func (l *loop) connect() {
	var err error
	switch {
	case len(l.current.Others) == 0 && l.exchange != nil:
		l.exchange.Close()
		l.exchange = nil
	case len(l.current.Others) > 0 && l.exchange == nil:
		l.exchange, err = beat.Listen(l.options.Listen, offer(l.heartbeats), func() { l.Rejected.Add(1) })
	}
	if l.exchange != nil {
		err = l.exchange.SetPeers(l.current.Name, l.current.Others)
	}
	l.complain("Cannot exchange heartbeats with the other hosts; going by ARP alone", err)
}

// complain logs an error unless it is the same as the last with this message.
func (l *loop) complain(message string, err error) {
	if err == nil {
		delete(l.complaints, message)
	} else if l.complaints[message] != err.Error() {
		l.complaints[message] = err.Error()
		l.logger.Error(err, message)
	}
}

func (l *loop) close() {
	if l.exchange != nil {
		l.exchange.Close()
	}
	for _, w := range l.wires {
		w.close()
	}
	l.kernel.close()
}
