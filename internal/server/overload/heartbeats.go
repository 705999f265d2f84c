package overload

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/peer-apiserver/peer-apiserver/pkg/registry/peerendpoint"
)

const (
	// maxLookupsOfAPeer bounds a peer's heartbeats in progress that are more than renewals. It leaves
	// room for a retry beside a write that is being finished, and for a successor.
	maxLookupsOfAPeer = 4
	// slowRenewal is far more than a renewal takes with CPU to spare, and far less than any timeout.
	slowRenewal = 100 * time.Millisecond

	// An agent of the first release closes its connection if it has no answer after a third of its lease,
	// or after 1.5 s when it releases the lease. So a plain heartbeat waits for at most half of that.
	patienceDivisor = 6
	minPatience     = time.Second / 3
	maxPatience     = 750 * time.Millisecond
	streamPatience  = 5 * time.Second
)

// Heartbeats is a lease store that also decides when heartbeats may use it. Renewals go straight through.
// All others take turns, the changes of live peers apart from returning and new peers.
type Heartbeats struct {
	peerendpoint.Leases
	shares   *Shares
	isServer func(context.Context) bool
	signal   *Signal

	renewalsAreSlow lingeringFlag
	live, returning writeQueue
}

// NewHeartbeats wraps leases. The requests for which isServer is true never wait.
func NewHeartbeats(leases peerendpoint.Leases, shares *Shares, isServer func(context.Context) bool, signal *Signal) *Heartbeats {
	h := &Heartbeats{Leases: leases, shares: shares, isServer: isServer, signal: signal}
	h.live = writeQueue{kind: kindLive, signal: signal, limit: func() int { return maxWriters }}
	h.returning = writeQueue{kind: kindReturning, signal: signal, limit: func() int {
		if h.renewalsAreSlow.isSet() {
			return maxWritersWhenSlow
		}
		return maxWriters
	}}
	return h
}

// Behind reports whether the peers that are connected already need all that this replica can do.
func (h *Heartbeats) Behind() bool { return h.renewalsAreSlow.isSet() || h.returning.isLong() }

// Renew holds a peer to its share of renewals, and notices when they are slow.
func (h *Heartbeats) Renew(ctx context.Context, peer types.UID, recordID string, ttl time.Duration) (bool, error) {
	if err := h.shares.of(callerOf(ctx)).take(useRenewal); err != nil {
		return false, err
	}
	began := time.Now()
	renewed, err := h.Leases.Renew(ctx, peer, recordID, ttl)
	// Only successes count, since even an idle etcd is slow to answer for a lease that has just lapsed.
	if took := time.Since(began); renewed && took > slowRenewal {
		h.renewalsAreSlow.set()
		if took > longWait {
			h.signal.Raise()
		}
	}
	return renewed, err
}

// AwaitTurn returns when a heartbeat may read its peer from etcd and write it. The caller then calls done.
// live means that it changes a lease which is held, and ttl is the peer's lease duration, if that is known.
func (h *Heartbeats) AwaitTurn(ctx context.Context, live, onStream bool, ttl time.Duration) (done func(), err error) {
	if h.isServer(ctx) {
		return func() {}, nil
	}
	caller := callerOf(ctx)
	endLookup := func() {}
	if own := h.shares.of(caller); own != nil {
		if err := own.begin(useLookup, &own.lookups, maxLookupsOfAPeer); err != nil {
			if onStream {
				pause(ctx, errorDelay) // DelayErrors does this for requests.
			}
			return nil, err
		}
		endLookup = func() { own.lookups.Add(-1) }
	}

	queue, patience := &h.returning, min(max(ttl/patienceDivisor, minPatience), maxPatience)
	if live {
		queue = &h.live
	}
	if onStream {
		patience = streamPatience
	}
	if err := queue.enter(ctx, caller.GetName(), patience); err != nil {
		endLookup()
		return nil, err
	}
	return func() {
		queue.leave()
		endLookup()
	}, nil
}

// ChargeRecord holds a peer to its share of new lease records. An optional one, which changes only the
// message, may use only the first half of the share. That keeps the rest for the peer's return.
func (h *Heartbeats) ChargeRecord(ctx context.Context, optional bool) error {
	own := h.shares.of(callerOf(ctx))
	if own != nil && optional && own.left[useRecord].Tokens() < float64(allowances[useRecord].burst)/2 {
		return overShare(useRecord)
	}
	return own.take(useRecord)
}

func callerOf(ctx context.Context) user.Info {
	if caller, ok := request.UserFrom(ctx); ok {
		return caller
	}
	return &user.DefaultInfo{}
}
