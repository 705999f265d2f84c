package binding

import (
	"cmp"
	"context"
	"slices"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/drain"
)

// drainPoll is how often a drain is checked while it waits.
const drainPoll = 200 * time.Millisecond

// drainWait is a balancer that a drain may have to wait for.
type drainWait struct {
	drain.Progress
	entry *entry
}

// syncDrain brings the Drained condition of a draining peer up to date. Package drain decides.
func (c *Controller) syncDrain(ctx context.Context, name cache.ObjectName) error {
	d, waits := c.unfinishedDrain(name)
	if d == nil {
		return nil
	}
	// Keep a message that is still true. A new leader briefly waits for every binding, and would otherwise name another.
	reported := d.ReportedServing()
	if i := slices.IndexFunc(waits, func(w drainWait) bool { return w.Serving && w.entry.key.Name == reported }); i >= 0 {
		waits = waits[i : i+1]
	}
	// Balancers that are still serving have no From, so they come first and save calls to
	// providers. A fixed order also keeps the message from changing between polls.
	slices.SortFunc(waits, func(a, b drainWait) int {
		return cmp.Or(a.From.Compare(b.From), cmp.Compare(a.entry.key.Name, b.entry.key.Name))
	})
	var waitingFor string
	for _, w := range waits {
		waitingFor = d.WaitingFor(w.entry.key.Name, w.Progress, func() ([]string, error) { return c.connected(ctx, w) })
		if waitingFor != "" {
			c.drains.AddAfter(name, drainPoll)
			break
		}
	}
	if waitingFor == "" && c.config.LBProviders != nil {
		// The peer may be a balancer host, whose clients must leave too.
		if waitingFor = c.config.LBProviders.DrainWaitsFor(ctx, name); waitingFor != "" {
			c.drains.AddAfter(name, drainPoll)
		}
	}
	if peer := d.Update(waitingFor, time.Now()); peer != nil {
		return write(ctx, c, "Cannot write the Drained condition", c.config.Client.PeeringV1alpha1().PeerEndpoints(name.Namespace).UpdateStatus, peer)
	}
	return nil
}

// unfinishedDrain returns a peer's drain, or nil, and the balancers whose part in it has not timed out.
func (c *Controller) unfinishedDrain(name cache.ObjectName) (d *drain.Drain, waits []drainWait) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d = c.draining[name]; d == nil {
		return nil, nil
	}
	for binding, p := range c.trackers.Unfinished(d, time.Now()) {
		waits = append(waits, drainWait{p, c.entries[binding]})
	}
	return d, waits
}

// connected asks the provider which peers have open connections. The drains of all peers share
// one answer, as long as it is recent and was asked for after the peer in question left service.
func (c *Controller) connected(ctx context.Context, w drainWait) ([]string, error) {
	e, now := w.entry, time.Now()
	if last := e.connected.Load(); last != nil && last.askedAt.After(w.From) && now.Sub(last.askedAt) < drainPoll {
		return last.peers, nil
	}
	peers, err := e.queue.caller.Connected(ctx, e.ref)
	if err == nil {
		e.connected.Store(&connectedPeers{peers, now})
	}
	return peers, err
}

type connectedPeers struct {
	peers   []string
	askedAt time.Time
}
