package binding

// This file keeps the bindings' claims on their provider's pool. Package pool decides.

import (
	"context"
	"net/netip"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func (e *entry) owner() pool.Owner { return e.key.AsNamespacedName() }

// addresses returns what the binding's status.addresses should be. It needs Controller.mu.
func (e *entry) addresses() (texts []string) {
	for _, address := range e.queue.claims[e.owner()].Has {
		texts = append(texts, address.String())
	}
	return texts
}

// setClaim gives a binding these addresses, and no others. It needs Controller.mu.
func (c *Controller) setClaim(e *entry, has []netip.Addr) {
	q := e.queue
	had := q.claims[e.owner()].Has
	if e.binding == nil {
		delete(q.claims, e.owner())
	} else {
		q.claims[e.owner()] = pool.Claim{Has: has, Names: convert.Addresses(e.binding.Spec.Addresses)}
	}
	if slices.ContainsFunc(had, func(address netip.Addr) bool { return !slices.Contains(has, address) }) {
		c.reports.Add(e.key)
		q.wakeWaiting(e)
	}
}

// wakeWaiting has the bindings that lack an address ask again, apart from one. It needs Controller.mu.
func (q *providerQueue) wakeWaiting(except *entry) {
	for e := range q.waiting {
		if e != except {
			e.recheckNow()
		}
	}
}

// allocate carries out the call of that name.
func (c *Controller) allocate(ctx context.Context, e *entry, spec *v1alpha1.LBBindingSpec) ([]netip.Addr, error) {
	q := e.queue
	c.mu.Lock()
	// From here on, so that no change after the snapshot is missed.
	q.waiting.Insert(e)
	c.mu.Unlock()
	// It takes the hosts' locks, under which they call this controller.
	snapshot := q.pool.Pool()

	floating, err := c.claim(e, snapshot, spec)
	if err != nil {
		return nil, err
	}
	return floating, c.recordAddresses(ctx, e, floating)
}

// claim adds to a binding's claim the addresses for its spec, and drops those of earlier edits that were never applied.
func (c *Controller) claim(e *entry, snapshot *pool.Pool, spec *v1alpha1.LBBindingSpec) ([]netip.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	q, applied := e.queue, e.state.appliedFloating
	if e.binding == nil {
		q.waiting.Delete(e)
		return nil, apierrors.NewNotFound(v1alpha1.Resource("lbbindings"), e.key.Name)
	}
	// An address that it shares, and has never had a balancer on, would be chosen again and refused again.
	c.setClaim(e, slices.DeleteFunc(slices.Clone(q.claims[e.owner()].Has), func(address netip.Addr) bool {
		return !slices.Contains(applied, address) && !slices.Contains(convert.Addresses(spec.Addresses), address) && q.claims.Shared(e.owner(), address)
	}))
	floating, err := snapshot.Allocate(e.owner(), spec, q.claims)
	switch {
	case err == nil:
		q.waiting.Delete(e)
	case !isRefusal(err):
		return nil, err
	case slices.ContainsFunc(applied, func(address netip.Addr) bool { return snapshot.Lost(e.owner(), address, q.claims) }):
		return nil, &lostAddressError{err}
	}
	has := slices.Clone(applied)
	for _, address := range floating {
		if !slices.Contains(has, address) {
			has = append(has, address)
		}
	}
	c.setClaim(e, has)
	return floating, err
}

// confirmAddresses carries out the call of that name.
func (c *Controller) confirmAddresses(e *entry) error {
	snapshot := e.queue.pool.Pool()
	c.mu.Lock()
	defer c.mu.Unlock()
	return snapshot.Confirm(e.owner(), e.state.appliedFloating, e.queue.claims)
}

// recordAddresses writes the binding's claim to its status, unless that has these addresses already.
func (c *Controller) recordAddresses(ctx context.Context, e *entry, floating []netip.Addr) error {
	c.mu.Lock()
	cached, addresses := e.binding, e.addresses()
	c.mu.Unlock()
	if cached == nil {
		return apierrors.NewNotFound(v1alpha1.Resource("lbbindings"), e.key.Name)
	}
	if !slices.ContainsFunc(floating, func(address netip.Addr) bool { return !slices.Contains(cached.Status.Addresses, address.String()) }) {
		return nil
	}
	updated := *cached
	updated.Status.Addresses = addresses
	client := c.config.Client.PeeringV1alpha1().LBBindings(e.key.Namespace)
	written, err := writeAndGet(ctx, c, "Cannot record a binding's addresses, which must come before its balancer gets them", client.UpdateStatus, &updated)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.binding == cached {
		// Without this the next write, which follows at once, would conflict and wait for the informer.
		updated.ResourceVersion = written.ResourceVersion
		e.binding = &updated
	}
	return nil
}

// poolChanged is called by a provider's pool.Source.
func (c *Controller) poolChanged(q *providerQueue) {
	snapshot := q.pool.Pool()
	c.mu.Lock()
	defer c.mu.Unlock()
	if snapshot != q.lastPool {
		q.lastPool = snapshot
		q.wakeWaiting(nil)
	}
	for _, e := range c.entries {
		if e.queue == q && e.outcome != nil && e.outcome.reach != e.reachOf(e.outcome) {
			c.show(e, e.outcome)
		}
	}
}

func (e *entry) reachOf(o *outcome) pool.Reach {
	if e.queue.pool == nil || o.applied == nil || len(o.applied.Spec.Floating) == 0 {
		return pool.Reach{}
	}
	return e.queue.pool.Holdings().ReachOf(e.owner(), o.applied.Spec.Floating)
}
