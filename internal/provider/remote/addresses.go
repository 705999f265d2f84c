package remote

// This file follows which addresses each joined host holds, and which its balancers listen on.

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// listPatience is how many ping periods a host has to list its balancers, before addresses are given out without it.
	listPatience = 5
	// relistPeriods is the number of ping periods between lists. They find what a call that timed out has done.
	relistPeriods = 10
)

// addressState is what a host has told of its addresses in this term. balancerHost.mu guards all but the channels.
type addressState struct {
	// announceAgain and listAgain are signalled when the host comes back or restarts.
	announceAgain, listAgain chan struct{}

	// balancers has those that name addresses, by ID. changedMeanwhile has the IDs of those that calls have
	// changed since the last list was asked for, which that list may not show. It is nil before the first.
	balancers        map[string]pool.Balancer
	changedMeanwhile map[string]bool
	// listed and polled mean that each call has been answered, and overdue that listPatience has run out.
	listed, polled, overdue bool

	report protocol.AddressesReply
	// current means that the last poll was answered.
	current bool
	seenAt  time.Time
	// announceErr is the host's own answer to the last Announce, if that was an error.
	announceErr error
}

func newAddressState() addressState {
	return addressState{announceAgain: make(chan struct{}, 1), listAgain: make(chan struct{}, 1), balancers: map[string]pool.Balancer{}}
}

// OnAddressChange sets a function to call when HostAddresses may have changed, apart from SeenAt. It must not block.
// After a change of a balancer, it is called before that Ensure or Delete returns.
func (p *Provider) OnAddressChange(changed func()) { p.addressWatcher.Store(&changed) }

func (p *Provider) addressesChanged() {
	if changed := p.addressWatcher.Load(); changed != nil {
		(*changed)()
	}
}

// HostAddresses returns what is known of each host that is not revoked, in order of name.
func (p *Provider) HostAddresses() (all []pool.Host) {
	hosts, _ := p.currentHosts() // An error means that there are none.
	for _, h := range hosts {
		all = append(all, h.addressSnapshot())
	}
	return all
}

func (h *balancerHost) addressSnapshot() pool.Host {
	h.mu.Lock()
	defer h.mu.Unlock()
	a := &h.addresses
	host := pool.Host{
		Name: h.name, Drained: h.drained.Load(), Listed: a.listed && a.polled,
		Report: a.report, Answers: a.current, SeenAt: a.seenAt,
	}
	host.Awaited = !host.Listed && !a.overdue
	for _, id := range slices.Sorted(maps.Keys(a.balancers)) {
		host.Balancers = append(host.Balancers, a.balancers[id])
	}
	if lacksCall(a.announceErr) {
		host.Unable = "it does not implement " + protocol.PathAnnounce
	} else if a.announceErr != nil {
		host.Unable = "it refuses its settings: " + a.announceErr.Error()
	}
	return host
}

// WatchAddresses keeps the hosts told how to announce addresses, and HostAddresses up to date, until ctx ends.
// It relies on the pings of Watch to learn that a host is lost or has restarted.
func (p *Provider) WatchAddresses(ctx context.Context) {
	p.followHosts(ctx, func(ctx context.Context, h *balancerHost) {
		overdue := time.AfterFunc(listPatience*h.period, func() { p.updateAddresses(h, func(a *addressState) { a.overdue = true }) })
		defer overdue.Stop()
		var running sync.WaitGroup
		running.Go(func() { p.keepAnnounced(ctx, h) })
		running.Go(func() { p.keepListed(ctx, h) })
		p.pollAddresses(ctx, h)
		running.Wait()
	}, p.addressesChanged)
}

func (p *Provider) updateAddresses(h *balancerHost, update func(*addressState)) {
	h.mu.Lock()
	update(&h.addresses)
	h.mu.Unlock()
	p.addressesChanged()
}

// recordPing takes the start of a ping that has ended, and whether it found the host lost, back or restarted.
func (h *balancerHost) recordPing(started time.Time, answered, stateChanged bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	a := &h.addresses
	if answered {
		a.seenAt = started
	}
	if answered && stateChanged {
		a.sendAgain()
	}
}

func (a *addressState) sendAgain() {
	for _, again := range []chan struct{}{a.announceAgain, a.listAgain} {
		select {
		case again <- struct{}{}:
		default:
		}
	}
}

func (p *Provider) recordAnnounce(h *balancerHost, err error) {
	if _, answered := errors.AsType[*protocol.Error](err); err == nil || answered || lacksCall(err) {
		p.updateAddresses(h, func(a *addressState) { a.announceErr = err })
	}
}

// recordBalancer notes a change that a host has accepted. A deleted balancer has no addresses.
func (p *Provider) recordBalancer(h *balancerHost, ref provider.Ref, addresses []netip.Addr) {
	h.mu.Lock()
	a := &h.addresses
	changed := !slices.Equal(a.balancers[ref.ID].Addresses, addresses)
	if a.changedMeanwhile != nil {
		a.changedMeanwhile[ref.ID] = true
	}
	if a.balancers[ref.ID] = (pool.Balancer{Owner: keyOf(ref), Addresses: addresses}); len(addresses) == 0 {
		delete(a.balancers, ref.ID)
	}
	h.mu.Unlock()
	if changed {
		p.addressesChanged()
	}
}

func (p *Provider) keepListed(ctx context.Context, h *balancerHost) {
	for {
		h.mu.Lock()
		h.addresses.changedMeanwhile = map[string]bool{}
		h.mu.Unlock()
		reply, err := postUntil[protocol.ListReply](ctx, h, protocol.PathList, struct{}{})
		next := h.period / 4
		if err == nil || lacksCall(err) {
			next = relistPeriods * h.period
			p.updateAddresses(h, func(a *addressState) { a.recordList(reply, err == nil) })
		}
		select {
		case <-ctx.Done():
			return
		case <-h.addresses.listAgain:
		case <-time.After(next):
		}
	}
}

// recordList takes a host's list. Of a host that cannot list, only the calls of this term tell.
func (a *addressState) recordList(reply protocol.ListReply, canList bool) {
	if a.listed = true; !canList {
		return
	}
	maps.DeleteFunc(a.balancers, func(id string, _ pool.Balancer) bool { return !a.changedMeanwhile[id] })
	for _, ref := range reply.Balancers {
		if addresses := reply.Addresses[ref.ID]; len(addresses) > 0 && !a.changedMeanwhile[ref.ID] {
			a.balancers[ref.ID] = pool.Balancer{Owner: keyOf(ref), Addresses: addresses}
		}
	}
}

// pollAddresses keeps one long poll open.
func (p *Provider) pollAddresses(ctx context.Context, h *balancerHost) {
	var cursor string
	failed := false
	for {
		started := time.Now()
		reply, err := postUntil[protocol.AddressesReply](ctx, h, protocol.PathAddresses, protocol.Addresses{Cursor: cursor})
		if ctx.Err() != nil {
			return
		}
		interval, valid := minPollInterval, err == nil && reply.Cursor != "" && len(reply.Cursor) <= maxCursorLength
		switch {
		case valid:
			cursor = reply.Cursor
			sanitizeAddresses(&reply)
			p.updateAddresses(h, func(a *addressState) {
				if a.report, a.current, a.polled = reply, true, true; failed {
					// It may have restarted, which the next ping would be slower to tell.
					a.sendAgain()
				}
			})
		case lacksCall(err):
			cursor, interval = "", h.period
			p.updateAddresses(h, func(a *addressState) { a.report, a.current, a.polled = protocol.AddressesReply{}, true, true })
		default:
			// With no cursor, the next poll is answered at once if the host is back.
			if cursor, interval = "", h.period/4; !failed {
				p.updateAddresses(h, func(a *addressState) { a.current = false })
			}
		}
		failed = !valid && !lacksCall(err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Until(started.Add(interval))):
		}
	}
}

var hostReasons = []string{
	"", v1alpha1.ReasonAddressInUse, v1alpha1.ReasonNotOnSubnet, v1alpha1.ReasonMissingCapability, v1alpha1.ReasonLinkDown, v1alpha1.ReasonDataPlaneDown,
}

// sanitizeAddresses makes a reply safe to put in status.
func sanitizeAddresses(reply *protocol.AddressesReply) {
	reply.Networks = slices.DeleteFunc(reply.Networks, func(network netip.Prefix) bool { return !network.IsValid() })
	for i := range reply.Addresses {
		report := &reply.Addresses[i]
		if report.Message = sanitize(report.Message); !slices.Contains(hostReasons, report.Reason) {
			report.Reason = v1alpha1.ReasonCannotAnnounce
		}
		if _, err := net.ParseMAC(report.AnsweredBy); err != nil && report.AnsweredBy != "" {
			report.AnsweredBy = "(unreadable)"
		}
	}
}
