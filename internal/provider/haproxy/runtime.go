package haproxy

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// sync makes the current worker's frontends, servers and source ranges those of the balancer.
// It compares with what HAProxy reports, never with what was sent before, so every
// call also repairs drift and whatever an earlier call left half done.
func (p *process) sync(b *balancer) error {
	if b.Parked != nil {
		return nil
	}
	for _, list := range b.sourceRanges() {
		if err := p.syncRanges(list); err != nil {
			return err
		}
	}
	live, err := p.servers(b)
	if err != nil {
		return err
	}
	if err := checkHeadersMatch(b, live); err != nil {
		return err
	}
	for _, command := range serverCommands(b, live) {
		if err := p.runtime.do(command, "New server registered", "changed from"); err != nil {
			return err
		}
	}
	// Reopen last, so that no client is sent to an outdated backend.
	return p.reopenFrontends(b)
}

// The kinds of row that "show stat" can be asked for.
const (
	statFrontends = 1
	statServers   = 4
)

// stats returns the balancer's rows in the current worker's statistics.
func (p *process) stats(b *balancer, kinds int) ([]statRow, error) {
	return askEachSection(p.runtime, b, "show stat %s "+strconv.Itoa(kinds)+" -1", parseStats)
}

// servers returns the balancer's servers in the current worker.
func (p *process) servers(b *balancer) ([]liveServer, error) {
	return askEachSection(p.runtime, b, "show servers state %s", parseServers)
}

// askEachSection sends a command for each listener, with its section's name for %s, and joins the rows of the replies.
func askEachSection[Row any](runtime socket, b *balancer, command string, parse func(string) ([]Row, error)) ([]Row, error) {
	var all []Row
	for _, listener := range b.Spec.Listeners {
		reply, err := runtime.ask(fmt.Sprintf(command, b.proxyName(listener.Port)))
		if err != nil {
			return nil, err
		}
		rows, err := parse(reply)
		if err != nil {
			return nil, err
		}
		all = append(all, rows...)
	}
	return all, nil
}

// checkHeadersMatch returns errRefused, which leads to a reload, if a check is to move onto or off a traffic port
// that takes the PROXY protocol. The check must then start or stop sending the header, and no command does that.
func checkHeadersMatch(b *balancer, live []liveServer) error {
	if b.Spec.HealthCheck == nil || !b.sendsProxyHeader() {
		return nil
	}
	wantsHeader := make(map[serverKey]bool, len(b.Servers))
	for i := range b.Servers {
		s := &b.Servers[i]
		wantsHeader[b.key(s)] = s.CheckPort == s.Target.Port()
	}
	for _, l := range live {
		if wanted, known := wantsHeader[l.key]; known && wanted != (l.checkPort == "0") {
			return fmt.Errorf("%w to change whether the check of %s sends a PROXY header", errRefused, l.key)
		}
	}
	return nil
}

// serverCommands returns the commands that turn the live servers into the
// balancer's. Those that give traffic come before those that take it away.
func serverCommands(b *balancer, live []liveServer) []string {
	strays := make(map[serverKey]liveServer, len(live))
	for _, l := range live {
		strays[l.key] = l
	}
	var give, take []string
	for i := range b.Servers {
		s := &b.Servers[i]
		key, weight := b.key(s), s.EffectiveWeight()
		l, exists := strays[key]
		delete(strays, key)
		if !exists {
			if s.State == hostlb.Unlisted {
				continue
			}
			give = append(give, fmt.Sprintf("add server %s %s", key, b.serverWords(s)))
			l = liveServer{weight: weight, disabled: true}
		} else if address, _ := netip.ParseAddr(l.address); address != s.Target.Addr() || l.port != strconv.Itoa(int(s.Target.Port())) {
			give = append(give, fmt.Sprintf("set server %s addr %s port %d", key, s.Target.Addr(), s.Target.Port()))
		}
		if exists && b.Spec.HealthCheck != nil {
			give = append(give, checkTargetCommands(l, s)...)
		}

		switch checking := b.Spec.HealthCheck != nil && s.CutsOnFailedCheck(); {
		case checking && !l.checking:
			give = append(give, "enable health "+key.String())
		case !checking && l.checking:
			give = append(give, "disable health "+key.String())
		}
		if l.down && !l.disabled && (l.weight == 0 && weight > 0 || b.Spec.HealthCheck == nil) {
			// Force it up by passing through maintenance, after which a server is up until one check fails.
			// Either it is back from a restart, and in a rolling restart the next backend may leave
			// before its next check. Or it was set down by hand, and has no check to bring it up.
			give = append(give, fmt.Sprintf("set server %s state maint", key))
			l.disabled = true
		}
		if setWeight := fmt.Sprintf("set server %s weight %d", key, weight); weight > l.weight {
			give = append(give, setWeight)
		} else if weight < l.weight {
			take = append(take, setWeight)
		}
		if l.disabled && s.State != hostlb.Unlisted {
			give = append(give, fmt.Sprintf("set server %s state ready", key))
		}
	}
	// A server that is not in the state was added by hand, or just before a crash. The next reload drops it.
	for _, l := range live {
		if _, stray := strays[l.key]; stray && l.weight > 0 {
			take = append(take, fmt.Sprintf("set server %s weight 0", l.key))
		}
	}
	return append(give, take...)
}

// syncRanges replaces a list in one step, so that no client is matched against half of it.
func (p *process) syncRanges(list rangeList) error {
	reply, err := p.runtime.ask("show acl " + list.file)
	if err != nil || slices.Equal(parsePatterns(reply), list.prefixes) {
		return err
	}
	if reply, err = p.runtime.ask("prepare acl " + list.file); err != nil {
		return err
	}
	version, ok := parseListVersion(reply)
	if !ok {
		return fmt.Errorf("%w to replace %s: %.200q", errRefused, list.file, reply)
	}
	for _, prefix := range list.prefixes {
		if err := p.runtime.do(fmt.Sprintf("add acl @%d %s %s", version, list.file, prefix)); err != nil {
			return err
		}
	}
	return p.runtime.do(fmt.Sprintf("commit acl @%d %s", version, list.file))
}

// noHealth is a health file with no verdicts.
const noHealth = "1\n"

// health returns the verdicts of the current worker's checks as a file for the
// next worker, which would otherwise send to failed servers until it has checked them.
func (p *process) health(next balancers) []byte {
	out := []byte(noHealth)
	for _, b := range next {
		if b.Spec.HealthCheck == nil {
			continue
		}
		// A balancer that the worker does not have yet has no verdicts.
		servers, _ := p.servers(b)
		for _, l := range servers {
			if l.checking && !l.disabled {
				// HAProxy would let the old worker's weight and check port override the new configuration.
				l.fields[columnWeight], l.fields[columnCheckPort] = l.fields[columnInitialWeight], "0"
				out = fmt.Appendln(out, strings.Join(l.fields, " "))
			}
		}
	}
	return out
}

// proxies returns the names of the current worker's sections.
func (p *process) proxies() (map[string]bool, error) {
	reply, err := p.runtime.ask("show backend")
	names := map[string]bool{}
	for line := range strings.Lines(reply) {
		names[strings.TrimSpace(line)] = true
	}
	return names, err
}
