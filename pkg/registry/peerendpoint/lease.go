package peerendpoint

import (
	"context"
	"fmt"
	"math"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/util/dryrun"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
)

// Leases times heartbeats for all replicas. It keeps one timer for each record that is written to a
// peer's status.lease. A recordID identifies such a record, and is safe to use in a path.
type Leases interface {
	// Grant starts the timer of a record. It runs out ttl after the last renewal.
	Grant(ctx context.Context, peer types.UID, recordID string, ttl time.Duration) error
	// Renew restarts the timer. It returns false if the timer has run out, was revoked, or was
	// granted with another ttl.
	Renew(ctx context.Context, peer types.UID, recordID string, ttl time.Duration) (bool, error)
	// Revoke removes the timer, if it still exists. No replica can renew it afterwards.
	Revoke(ctx context.Context, peer types.UID, recordID string) error
	// Remaining returns the time left on the timer, or the longest Duration if it runs but that is unknown.
	Remaining(ctx context.Context, peer types.UID, recordID string) (time.Duration, error)
}

// maxAttempts limits how often a heartbeat tries to write its peer when the write conflicts.
const maxAttempts = 8

// leaseREST serves peerendpoints/lease.
//
// The record in the peer's status.lease says who holds the lease, and is changed only by
// compare-and-swap. A record's etcd lease is always revoked before the record is replaced. So if a
// renewal succeeds, its record is still the current one, even if it was read from a stale cache.
// That is why a renewal need not read the peer from etcd.
type leaseREST struct {
	peers  rest.Patcher
	leases Leases
	guard  roleGuard
	damper *damper
	pacer  pacer
	// onStream means that leases is the timer of a stream.
	onStream bool
}

var (
	_ rest.Storage      = &leaseREST{}
	_ rest.Getter       = &leaseREST{}
	_ rest.NamedCreater = &leaseREST{}
)

func (*leaseREST) New() runtime.Object { return &peering.PeerLease{} }

func (*leaseREST) Destroy() {}

// Get shows the holder and the time left.
func (r *leaseREST) Get(ctx context.Context, name string, options *metav1.GetOptions) (runtime.Object, error) {
	peer, err := r.getPeer(ctx, name, options.ResourceVersion)
	if err != nil {
		return nil, err
	}
	var left time.Duration
	if isHeld(peer.Status.Lease) {
		if left, err = r.leases.Remaining(ctx, peer.UID, recordID(peer.Status.Lease)); err != nil {
			return nil, unavailable(err)
		}
		if left == math.MaxInt64 {
			left = duration(peer)
		}
	}
	return leaseOf(peer, left), nil
}

// Create handles a heartbeat.
func (r *leaseREST) Create(ctx context.Context, name string, obj runtime.Object, admit rest.ValidateObjectFunc, options *metav1.CreateOptions) (runtime.Object, error) {
	lease := obj.(*peering.PeerLease)
	if lease.Name != "" && lease.Name != name {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("metadata.name is %.253q, but the URL names %q", lease.Name, name))
	}
	if err := validate(name, lease); err != nil {
		return nil, err
	}
	if admit != nil {
		if err := admit(ctx, obj); err != nil {
			return nil, err
		}
	}
	peer, err := r.heartbeat(ctx, name, lease.Spec, dryrun.IsDryRun(options.DryRun))
	if err != nil {
		return nil, err
	}
	return hastenIfWaiting(answerOf(peer), lease.Spec), nil
}

// CreateOnStream handles a heartbeat that came on a lease stream, whose own timer is in leases. That
// timer belongs to no one record, so a stale copy of the peer will not do. It returns the answer, and the
// record that the heartbeat renewed or wrote.
func (r *leaseREST) CreateOnStream(ctx context.Context, name string, beat peering.PeerLeaseSpec, leases Leases) (*peering.PeerLease, *peering.LeaseRecord, error) {
	if err := validate(name, &peering.PeerLease{Spec: beat}); err != nil {
		return nil, nil, err
	}
	onStream := *r
	onStream.leases, onStream.onStream = leases, true
	peer, err := onStream.resumeFromCache(ctx, name, beat)
	if peer == nil && err == nil {
		peer, err = onStream.heartbeatFromStorage(ctx, name, beat, false)
	}
	if err != nil {
		return nil, nil, err
	}
	return hastenIfWaiting(answerOf(peer), beat), peer.Status.Lease, nil
}

// cacheVerifier is an optional interface of a stream's Leases.
type cacheVerifier interface {
	// IsCurrent tells whether etcd had this version of the peer at some moment during the call. It may
	// answer false without looking.
	IsCurrent(ctx context.Context, peer metav1.Object) bool
}

// resumeFromCache renews a record without reading it from etcd, which a whole fleet would do after a
// restart. It returns nil if the heartbeat needs more than that.
func (r *leaseREST) resumeFromCache(ctx context.Context, name string, beat peering.PeerLeaseSpec) (*peering.PeerEndpoint, error) {
	verifier, ok := r.leases.(cacheVerifier)
	peer, err := r.getPeer(ctx, name, "0")
	if !ok || err != nil || !isHeld(peer.Status.Lease) || !matchesRecord(peer.Status.Lease, beat) ||
		r.check(ctx, peer, beat) != nil || !verifier.IsCurrent(ctx, peer) {
		return nil, nil
	}
	if renewed, err := r.renew(ctx, peer, r.damper.damp(peer, beat)); !renewed {
		return nil, err
	}
	return peer, nil
}

func validate(name string, lease *peering.PeerLease) error {
	if errs := validation.ValidatePeerLease(lease); len(errs) > 0 {
		return apierrors.NewInvalid(peering.Kind("PeerLease"), name, errs)
	}
	return nil
}

func (r *leaseREST) heartbeat(ctx context.Context, name string, beat peering.PeerLeaseSpec, dryRun bool) (*peering.PeerEndpoint, error) {
	// Try a renewal from the watch cache first. If the cached peer would refuse the heartbeat, the
	// cache may be stale, so read from etcd before refusing.
	if peer, err := r.getPeer(ctx, name, "0"); err == nil && !dryRun && r.check(ctx, peer, beat) == nil {
		if renewed, err := r.renew(ctx, peer, r.damper.damp(peer, beat)); renewed || err != nil {
			return peer, err
		}
	}
	return r.heartbeatFromStorage(ctx, name, beat, dryRun)
}

// heartbeatFromStorage reads the peer from etcd, and renews or replaces its record.
func (r *leaseREST) heartbeatFromStorage(ctx context.Context, name string, beat peering.PeerLeaseSpec, dryRun bool) (*peering.PeerEndpoint, error) {
	done, err := r.awaitTurn(ctx, name, beat)
	if err != nil {
		return nil, err
	}
	defer done()
	for range maxAttempts {
		peer, err := r.getPeer(ctx, name, "")
		if err != nil {
			return nil, err
		}
		if err := r.check(ctx, peer, beat); err != nil {
			return nil, err
		}
		if beat.State == peering.LeaseStateReleased && matchesRecord(peer.Status.Lease, beat) {
			return peer, nil
		}
		if dryRun {
			peer.Status.Lease = nextRecord(peer.Status.Lease, beat, time.Now())
			return peer, nil
		}
		beat := r.damper.damp(peer, beat)
		if renewed, err := r.renew(ctx, peer, beat); renewed || err != nil {
			return peer, err
		}
		if peer, err = r.replaceWithinShare(ctx, peer, beat); !apierrors.IsConflict(err) {
			return peer, err
		}
	}
	// Not a 409, which would tell the holder that it has lost the lease.
	return nil, apierrors.NewTooManyRequests(fmt.Sprintf("PeerEndpoint %q is changing too fast to record the heartbeat", name), 1)
}

func (r *leaseREST) check(ctx context.Context, peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) error {
	if err := r.guard.check(ctx, peer, "send heartbeats for"); err != nil {
		return err
	}
	return checkHeartbeat(peer, beat)
}

// renew extends the current record. It returns false if the heartbeat needs a new record.
func (r *leaseREST) renew(ctx context.Context, peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) (bool, error) {
	record := peer.Status.Lease
	if !isHeld(record) || !matchesRecord(record, beat) {
		return false, nil
	}
	renewed, err := r.leases.Renew(ctx, peer.UID, recordID(record), duration(peer))
	if err != nil {
		return false, unavailable(err)
	}
	return renewed, nil
}

// replaceRecord writes a new record for a heartbeat. It fails with a conflict if the peer has
// changed since it was read.
func (r *leaseREST) replaceRecord(ctx context.Context, peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) (*peering.PeerEndpoint, error) {
	old := peer.Status.Lease
	record := nextRecord(old, beat, time.Now())
	// Grant the new etcd lease before revoking the old one, even for a release. Otherwise the
	// liveness controller could find the peer with neither, and expire it. If a later step fails,
	// the new record is never stored, so nobody renews its etcd lease and that lapses.
	if err := r.leases.Grant(ctx, peer.UID, recordID(record), duration(peer)); err != nil {
		return nil, unavailable(err)
	}
	if old != nil {
		if err := r.leases.Revoke(ctx, peer.UID, recordID(old)); err != nil {
			return nil, unavailable(err)
		}
	}
	peer.Status.Lease = record
	updated, _, err := r.peers.Update(ctx, peer.Name, rest.DefaultUpdatedObjectInfo(peer), nil, nil, false, &metav1.UpdateOptions{})
	if err != nil {
		return nil, err
	}
	if !isHeld(record) {
		if err := r.leases.Revoke(ctx, peer.UID, recordID(record)); err != nil {
			klog.FromContext(ctx).V(2).Info("Leaving a released lease to lapse", "peer", klog.KObj(peer), "err", err)
		}
	}
	return updated.(*peering.PeerEndpoint), nil
}

// getPeer reads from etcd if resourceVersion is empty. Otherwise the result comes from the watch
// cache, and must not be changed.
func (r *leaseREST) getPeer(ctx context.Context, name, resourceVersion string) (*peering.PeerEndpoint, error) {
	obj, err := r.peers.Get(ctx, name, &metav1.GetOptions{ResourceVersion: resourceVersion})
	if err != nil {
		return nil, err
	}
	return obj.(*peering.PeerEndpoint), nil
}

func unavailable(err error) error {
	if apierrors.IsTooManyRequests(err) {
		return err
	}
	return apierrors.NewServiceUnavailable("the lease store did not answer: " + err.Error())
}

func duration(peer *peering.PeerEndpoint) time.Duration {
	if peer.Spec.Lease == nil {
		return 0
	}
	return time.Duration(peer.Spec.Lease.DurationSeconds) * time.Second
}

// answerOf is the answer to a heartbeat that was accepted.
func answerOf(peer *peering.PeerEndpoint) *peering.PeerLease {
	if !isHeld(peer.Status.Lease) {
		return leaseOf(peer, 0)
	}
	return leaseOf(peer, duration(peer))
}

func leaseOf(peer *peering.PeerEndpoint, left time.Duration) *peering.PeerLease {
	lease := &peering.PeerLease{
		ObjectMeta: metav1.ObjectMeta{
			Name:              peer.Name,
			Namespace:         peer.Namespace,
			UID:               peer.UID,
			ResourceVersion:   peer.ResourceVersion,
			CreationTimestamp: peer.CreationTimestamp,
		},
		Status: peering.PeerLeaseStatus{
			DurationSeconds:  int32(duration(peer) / time.Second),
			RemainingSeconds: int32(left / time.Second),
		},
	}
	if record := peer.Status.Lease; record != nil {
		lease.Spec = peering.PeerLeaseSpec{Holder: record.Holder, State: record.State, Sequence: record.Sequence, Message: record.Message}
	}
	return lease
}
