package haproxy

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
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
	if err := p.runtime.run(serverSteps(b, live)); err != nil {
		return err
	}
	// Reopen last, so that no client is sent to an outdated backend.
	if err := p.reopenFrontends(b); err != nil {
		return err
	}
	// This comes after the rest, which then takes effect even if the reload fails.
	return checkStandbysMatch(b, live)
}

// The kinds of row that "show stat" can be asked for.
const (
	statFrontends = 1
	statBackends  = 2
	statServers   = 4
)

// stats returns the balancer's rows in the current worker's statistics.
func (p *process) stats(b *balancer, kinds int) (all []statRow, _ error) {
	for _, listener := range b.Spec.Listeners {
		reply, err := p.runtime.ask(showStat(b.proxyName(listener.Port), kinds))
		if err != nil {
			return nil, err
		}
		rows, err := parseStats(reply)
		if err != nil {
			return nil, err
		}
		all = append(all, rows...)
	}
	return all, nil
}

func showStat(proxy string, kinds int) string { return fmt.Sprintf("show stat %s %d -1", proxy, kinds) }

// busyServers returns the balancer's servers that have connections in the current worker.
func (p *process) busyServers(b *balancer) (sets.Set[serverKey], error) {
	all := sets.New[serverKey]()
	if b.Parked != nil {
		return all, nil
	}
	for _, listener := range b.Spec.Listeners {
		err := p.runtime.exchange(commandTimeout, []string{showStat(b.proxyName(listener.Port), statServers)}, func(reply io.Reader) error {
			busy, err := parseBusy(reply)
			all.Insert(busy...)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return all, nil
}

// servers returns the balancers' servers in the current worker.
func (p *process) servers(some ...*balancer) (all liveServers, _ error) {
	for _, b := range some {
		for _, listener := range b.Spec.Listeners {
			live, err := p.askServers("show servers state " + b.proxyName(listener.Port))
			if err != nil {
				return nil, err
			}
			if all == nil {
				all = live
			} else {
				maps.Copy(all, live)
			}
		}
	}
	return all, nil
}

// allServers returns every server in the current worker.
func (p *process) allServers() (liveServers, error) { return p.askServers("show servers state") }

func (p *process) askServers(command string) (liveServers, error) {
	reply, err := p.runtime.ask(command)
	if err != nil {
		return nil, err
	}
	return parseServers(reply)
}

// checkHeadersMatch returns errRefused, which leads to a reload, if a check is to move onto or off a traffic port
// that takes the PROXY protocol. The check must then start or stop sending the header, and no command does that.
func checkHeadersMatch(b *balancer, live liveServers) error {
	if b.Spec.HealthCheck == nil || !b.sendsProxyHeader() {
		return nil
	}
	for _, s := range b.slots {
		if l := live[s.key]; l.exists && (s.CheckPort == s.Target.Port()) != (l.checkPort == "0") {
			return fmt.Errorf("%w to change whether the check of %s sends a PROXY header", errRefused, l.key)
		}
	}
	return nil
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

// proxies returns the names of the current worker's sections.
func (p *process) proxies() (map[string]bool, error) {
	reply, err := p.runtime.ask("show backend")
	names := map[string]bool{}
	for line := range strings.Lines(reply) {
		names[strings.TrimSpace(line)] = true
	}
	return names, err
}
