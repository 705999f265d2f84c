package rule

// This file simulates hosts, their kernels, a segment and its clients, in steps of a millisecond.

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"
)

type world struct {
	t      *testing.T
	random *rand.Rand
	now    time.Time

	machines  []*machine
	addresses []netip.Addr
	routed    bool

	loss     float64
	maxDelay time.Duration
	// filtered drops all heartbeats.
	filtered bool
	inFlight []packet
	// broadcasts counts the packets that every machine has had to look at.
	broadcasts int

	// clientCache is the machine to which the clients, who are on side 0, send each address's traffic.
	clientCache map[netip.Addr]*machine
	noClients   bool
	// countTakes is how long a host needs to count the clients of one address.
	countTakes time.Duration
	// doubleSince is when each address came to have two holders on one side, and longestDouble the longest that has lasted.
	doubleSince   map[netip.Addr]time.Time
	longestDouble time.Duration
	// excuseStopped does not count a holder whose process cannot yield. Its address lapses.
	excuseStopped bool
	// takes counts how often an address was added.
	takes int
}

type packet struct {
	at      time.Time
	deliver func()
}

type machine struct {
	name string
	mac  MAC
	// side is the part of the segment that it is on.
	side int
	off  bool
	// kernel has when each address lapses.
	kernel     map[netip.Addr]time.Time
	lastClient map[netip.Addr]time.Time

	// host is nil while no process runs. A frozen one finds its inbox when it thaws.
	host            *Host
	frozen          bool
	inbox           []func()
	wake, observeAt time.Time
	countedAt       time.Time
	lastHeartbeat   map[string]time.Time

	drained, unusable bool
	version           Version
}

func newWorld(t *testing.T, seed uint64, hosts, addresses int) *world {
	w := &world{
		t: t, random: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), maxDelay: 2 * time.Millisecond,
		clientCache: map[netip.Addr]*machine{}, doubleSince: map[netip.Addr]time.Time{},
	}
	for i := range addresses {
		w.addresses = append(w.addresses, netip.AddrFrom4([4]byte{192, 0, byte(2 + i/256), byte(i)}))
	}
	for i := range hosts {
		w.start(w.addMachine(fmt.Sprintf("lb%d-%d", i, seed)))
	}
	return w
}

func (w *world) addMachine(name string) *machine {
	m := &machine{
		name: name, mac: MAC{2, byte(len(w.machines)), byte(w.random.Uint32())},
		kernel: map[netip.Addr]time.Time{}, lastClient: map[netip.Addr]time.Time{},
	}
	w.machines = append(w.machines, m)
	return m
}

func (w *world) start(m *machine) {
	m.off, m.frozen, m.host, m.inbox, m.observeAt, m.lastHeartbeat = false, false, &Host{}, nil, w.now, map[string]time.Time{}
}

func (w *world) powerOff(m *machine) {
	m.off, m.host = true, nil
	clear(m.kernel)
	clear(m.lastClient)
}

func (w *world) exitCleanly(m *machine) {
	m.host.Exit()
	w.step(m)
	for ip := range m.kernel {
		m.kernel[ip] = w.now.Add(ExitLifetime)
	}
	m.host = nil
}

// send delivers a packet later, unless it is lost or the machines are apart.
func (w *world) send(from, to *machine, deliver func()) {
	if from != to && w.random.Float64() >= w.loss {
		w.inFlight = append(w.inFlight, packet{w.now.Add(time.Duration(w.random.Int64N(int64(w.maxDelay)))), func() {
			if from.side == to.side && !to.off {
				deliver()
			}
		}})
	}
}

func (m *machine) tell(event func()) {
	if m.host != nil {
		m.inbox = append(m.inbox, event)
	}
}

func (m *machine) has(ip netip.Addr) bool {
	_, ok := m.kernel[ip]
	return ok
}

func (w *world) run(d time.Duration) {
	for end := w.now.Add(d); w.now.Before(end); {
		w.tick()
	}
}

// until returns how long it took for something to become true.
func (w *world) until(what string, limit time.Duration, done func() bool) time.Duration {
	w.t.Helper()
	began := w.now
	for !done() {
		if w.tick(); w.now.Sub(began) > limit {
			w.t.Fatalf("not within %s: %s", limit, what)
		}
	}
	return w.now.Sub(began)
}

func (w *world) tick() {
	w.now = w.now.Add(time.Millisecond)
	waiting := w.inFlight
	w.inFlight = nil
	for _, p := range waiting {
		if p.at.After(w.now) {
			w.inFlight = append(w.inFlight, p)
		} else {
			p.deliver()
		}
	}
	for _, m := range w.machines {
		maps.DeleteFunc(m.kernel, func(_ netip.Addr, lapses time.Time) bool { return !w.now.Before(lapses) })
		if m.host != nil && !m.frozen && (len(m.inbox) > 0 || !w.now.Before(m.wake) || !w.now.Before(m.observeAt)) {
			w.step(m)
		}
	}
	for _, ip := range w.addresses {
		if m := w.clientCache[ip]; m != nil && m.side == 0 && m.has(ip) && !w.noClients {
			m.lastClient[ip] = w.now
		}
		holders := slices.DeleteFunc(w.holders(ip), func(m *machine) bool { return w.excuseStopped && (m.host == nil || m.frozen) })
		if !slices.ContainsFunc(holders, func(a *machine) bool {
			return slices.ContainsFunc(holders, func(b *machine) bool { return a != b && a.side == b.side })
		}) {
			delete(w.doubleSince, ip)
		} else if since, known := w.doubleSince[ip]; known {
			w.longestDouble = max(w.longestDouble, w.now.Sub(since))
		} else {
			w.doubleSince[ip], w.longestDouble = w.now, max(w.longestDouble, time.Millisecond)
		}
	}
}

func (w *world) step(m *machine) {
	m.host.SetVersion(w.now, m.version)
	if !w.now.Before(m.observeAt) {
		m.observeAt = w.now.Add(RenewPeriod)
		view := View{Name: m.name, Drained: m.drained, Addresses: map[netip.Addr]Local{}}
		for _, other := range w.machines {
			if other != m && other.name != "" {
				view.Others = append(view.Others, other.name)
			}
		}
		for _, ip := range w.addresses {
			view.Addresses[ip] = Local{Routed: w.routed, Usable: !m.unusable, Present: m.has(ip), MAC: m.mac}
		}
		m.host.Observe(w.now, view)
	}
	for _, event := range m.inbox {
		event()
	}
	m.inbox = nil
	actions := m.host.Step(w.now)
	if m.wake = actions.Wake; !m.wake.After(w.now) {
		w.t.Fatalf("%s would spin: it asks to wake %s ago", m.name, w.now.Sub(m.wake))
	}
	w.execute(m, &actions)
}

func (w *world) execute(m *machine, actions *Actions) {
	for _, ip := range actions.Release {
		delete(m.kernel, ip)
	}
	w.takes += len(actions.Take)
	for _, ip := range slices.Concat(actions.Take, actions.Renew) {
		if !m.has(ip) && !slices.Contains(actions.Take, ip) {
			w.t.Fatalf("%s renews %s, which it does not have", m.name, ip)
		}
		// Linux looks for lapsed addresses only now and then.
		m.kernel[ip] = w.now.Add(Lifetime + time.Duration(w.random.IntN(270)-20)*time.Millisecond)
	}
	for _, ip := range actions.Announce {
		w.broadcasts++
		if m.side == 0 && w.random.Float64() >= w.loss {
			w.clientCache[ip] = m
		}
		for _, to := range w.machines {
			w.send(m, to, func() { to.tell(func() { to.host.Answered(w.now, ip, m.mac) }) })
		}
	}
	for _, probe := range actions.Probes {
		w.probe(m, probe)
	}
	if len(actions.Heartbeat) > 0 && !w.filtered {
		status, sent := m.host.Status(w.now), w.now
		for _, to := range w.machines {
			if slices.Contains(actions.Heartbeat, to.name) {
				w.send(m, to, func() { to.tell(func() { w.hear(to, m.name, sent, status) }) })
			}
		}
	}
	if began, last, host := w.now, maps.Clone(m.lastClient), m.host; actions.CountClients && !m.countedAt.After(w.now) {
		// Only a host with clients has many sockets to read.
		m.countedAt = w.now.Add(time.Duration(len(last)) * w.countTakes)
		w.inFlight = append(w.inFlight, packet{m.countedAt, func() { m.tell(func() { host.ClientsSeen(began, last) }) }})
	}
}

// hear drops what package beat would.
func (w *world) hear(m *machine, from string, sent time.Time, status Status) {
	if sent.After(m.lastHeartbeat[from]) && w.now.Sub(sent) < time.Second {
		m.lastHeartbeat[from] = sent
		m.host.Heard(w.now, from, status)
	}
}

func (w *world) probe(from *machine, probe Probe) {
	broadcast := probe.To == MAC{}
	if broadcast {
		w.broadcasts++
	}
	for _, to := range w.machines {
		if !broadcast && probe.To != to.mac {
			continue
		}
		w.send(from, to, func() {
			if broadcast {
				to.tell(func() { to.host.Probed(w.now, probe.Address, from.mac) })
			}
			if to.has(probe.Address) {
				w.send(to, from, func() { from.tell(func() { from.host.Answered(w.now, probe.Address, to.mac) }) })
			}
		})
	}
}

func (w *world) holders(ip netip.Addr) (holders []*machine) {
	for _, m := range w.machines {
		if m.has(ip) {
			holders = append(holders, m)
		}
	}
	return holders
}

// served tells whether clients reach every address.
func (w *world) served() bool {
	return !slices.ContainsFunc(w.addresses, func(ip netip.Addr) bool {
		m := w.clientCache[ip]
		return m == nil || m.side != 0 || !m.has(ip)
	})
}

// settle waits until each address has one holder that clients reach and all announcements are over. It returns the first address's holder.
func (w *world) settle() *machine {
	w.t.Helper()
	w.run(4*time.Second + time.Duration(w.random.IntN(1000))*time.Millisecond)
	for _, ip := range w.addresses {
		if holders := w.holders(ip); len(holders) != 1 || !w.served() {
			w.t.Fatalf("%s has %d holders, and clients reach all addresses: %t", ip, len(holders), w.served())
		}
	}
	return w.holders(w.addresses[0])[0]
}

func (w *world) other(m *machine) *machine {
	return w.machines[(slices.Index(w.machines, m)+1)%len(w.machines)]
}
