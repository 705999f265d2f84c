package peerendpoint

import (
	"context"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// writeTimeout bounds a write that goes on after its client has left.
const writeTimeout = 10 * time.Second

// pacer is an optional interface of Leases, which limits the heartbeats that are more than renewals.
// Its errors are for the client.
type pacer interface {
	// AwaitTurn returns when a heartbeat may read its peer from etcd and write it. live means that it
	// changes a lease which is held.
	AwaitTurn(ctx context.Context, live, onStream bool, ttl time.Duration) (done func(), err error)
	// ChargeRecord fails if the caller may not write another record now. An optional one changes only the message.
	ChargeRecord(ctx context.Context, optional bool) error
}

// unpaced stands in for Leases that are no pacer.
type unpaced struct{}

func (unpaced) AwaitTurn(context.Context, bool, bool, time.Duration) (func(), error) {
	return func() {}, nil
}

func (unpaced) ChargeRecord(context.Context, bool) error { return nil }

func pacerOf(leases Leases) pacer {
	if p, ok := leases.(pacer); ok {
		return p
	}
	return unpaced{}
}

// awaitTurn judges the heartbeat by the watch cache. If that is stale, only the order of heartbeats suffers.
func (r *leaseREST) awaitTurn(ctx context.Context, name string, beat peering.PeerLeaseSpec) (done func(), err error) {
	peer, err := r.getPeer(ctx, name, "0")
	if err != nil {
		return r.pacer.AwaitTurn(ctx, false, r.onStream, 0)
	}
	record := peer.Status.Lease
	live := isHeld(record) && !matchesRecord(record, beat) && checkHeartbeat(peer, beat) == nil
	return r.pacer.AwaitTurn(ctx, live, r.onStream, duration(peer))
}

// replaceWithinShare is replaceRecord for a caller who may write another record.
func (r *leaseREST) replaceWithinShare(ctx context.Context, peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) (*peering.PeerEndpoint, error) {
	if old := peer.Status.Lease; !stepsOut(old, beat) {
		holds := isHeld(old) && old.Holder == beat.Holder
		onlyMessage := holds && old.State == beat.State && old.Message != messageOf(beat)
		err := r.pacer.ChargeRecord(ctx, onlyMessage)
		if err != nil && holds && !matchesRecord(old, beat) {
			// The holder is alive, so keep its lease as it is recorded. A later heartbeat brings the change again.
			unchanged := beat
			unchanged.State, unchanged.Message = old.State, old.Message
			renewed, renewErr := r.renew(ctx, peer, unchanged)
			if onlyMessage && (renewed || renewErr != nil) {
				return peer, renewErr
			}
			if onlyMessage {
				err = r.pacer.ChargeRecord(ctx, false)
			}
		}
		if err != nil {
			return nil, err
		}
	}
	// Finish this write even if the client gives up, so that its retry is only a renewal. After a
	// conflict, the next attempt does depend on the client: a dead process must not displace its successor.
	if !r.onStream {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
		defer cancel()
	}
	return r.replaceRecord(ctx, peer, beat)
}

// wayOut has the states in the order in which a peer leaves.
var wayOut = []peering.LeaseState{peering.LeaseStateReady, peering.LeaseStateNotReady, peering.LeaseStateDraining, peering.LeaseStateReleased}

// stepsOut reports whether a heartbeat takes its peer further out of service. Such a one is free, so that
// it is never refused. There can be only three in a row.
func stepsOut(old *peering.LeaseRecord, beat peering.PeerLeaseSpec) bool {
	return old != nil && slices.Index(wayOut, beat.State) > slices.Index(wayOut, old.State)
}
