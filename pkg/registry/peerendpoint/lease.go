package peerendpoint

import (
	"context"
	"fmt"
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

// Leases times heartbeats for all replicas. A tenure is the life of one record in
// a peer's status.lease; its name is safe in a path.
type Leases interface {
	// Grant starts a tenure that lasts for ttl after each renewal.
	Grant(ctx context.Context, peer types.UID, tenure string, ttl time.Duration) error
	// Renew returns false if the tenure has ended, or was granted with another ttl.
	Renew(ctx context.Context, peer types.UID, tenure string, ttl time.Duration) (bool, error)
	// Revoke ends a tenure, if it has not ended. No replica can renew it afterwards.
	Revoke(ctx context.Context, peer types.UID, tenure string) error
	// Remaining returns the time that a tenure has left.
	Remaining(ctx context.Context, peer types.UID, tenure string) (time.Duration, error)
}

// maxAttempts bounds how often a heartbeat may lose the race to write its peer.
const maxAttempts = 8

// leaseREST serves peerendpoints/lease.
//
// The record in the peer's status decides who holds the lease, and changes by
// compare-and-swap. A record's tenure is revoked before the record is replaced,
// so a renewal that succeeds proves its record current, however stale the cache
// that it was read from.
type leaseREST struct {
	peers  rest.Patcher
	leases Leases
	guard  roleGuard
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
	peer, err := r.peer(ctx, name, options.ResourceVersion)
	if err != nil {
		return nil, err
	}
	var left time.Duration
	if held(peer.Status.Lease) {
		if left, err = r.leases.Remaining(ctx, peer.UID, tenure(peer.Status.Lease)); err != nil {
			return nil, unavailable(err)
		}
	}
	return leaseOf(peer, left), nil
}

// Create takes a heartbeat.
func (r *leaseREST) Create(ctx context.Context, name string, obj runtime.Object, admit rest.ValidateObjectFunc, options *metav1.CreateOptions) (runtime.Object, error) {
	lease := obj.(*peering.PeerLease)
	if lease.Name != "" && lease.Name != name {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("metadata.name is %.253q, but the URL names %q", lease.Name, name))
	}
	if errs := validation.ValidatePeerLease(lease); len(errs) > 0 {
		return nil, apierrors.NewInvalid(peering.Kind("PeerLease"), name, errs)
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
	if !held(peer.Status.Lease) {
		return leaseOf(peer, 0), nil
	}
	return leaseOf(peer, duration(peer)), nil
}

func (r *leaseREST) heartbeat(ctx context.Context, name string, beat peering.PeerLeaseSpec, dryRun bool) (*peering.PeerEndpoint, error) {
	// The watch cache is good enough for a renewal, but never for a refusal.
	if peer, err := r.peer(ctx, name, "0"); err == nil && !dryRun && r.check(ctx, peer, beat) == nil {
		if renewed, err := r.renew(ctx, peer, beat); renewed || err != nil {
			return peer, err
		}
	}
	for range maxAttempts {
		peer, err := r.peer(ctx, name, "")
		if err != nil {
			return nil, err
		}
		if err := r.check(ctx, peer, beat); err != nil {
			return nil, err
		}
		if beat.State == peering.LeaseStateReleased && repeats(peer.Status.Lease, beat) {
			return peer, nil
		}
		if dryRun {
			peer.Status.Lease = nextRecord(peer.Status.Lease, beat, time.Now())
			return peer, nil
		}
		if renewed, err := r.renew(ctx, peer, beat); renewed || err != nil {
			return peer, err
		}
		if peer, err = r.replace(ctx, peer, beat); !apierrors.IsConflict(err) {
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
	return refusal(peer, beat)
}

// renew returns false if the heartbeat needs a new record.
func (r *leaseREST) renew(ctx context.Context, peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) (bool, error) {
	record := peer.Status.Lease
	if !held(record) || !repeats(record, beat) {
		return false, nil
	}
	renewed, err := r.leases.Renew(ctx, peer.UID, tenure(record), duration(peer))
	if err != nil {
		return false, unavailable(err)
	}
	return renewed, nil
}

// replace records a heartbeat, unless the peer has changed since it was read.
func (r *leaseREST) replace(ctx context.Context, peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) (*peering.PeerEndpoint, error) {
	old := peer.Status.Lease
	record := nextRecord(old, beat, time.Now())
	// The grant comes first, even for a release, so that the liveness loop never
	// finds the peer between tenures and calls it expired. If a later step fails,
	// nobody can renew this one and it lapses.
	if err := r.leases.Grant(ctx, peer.UID, tenure(record), duration(peer)); err != nil {
		return nil, unavailable(err)
	}
	if old != nil {
		if err := r.leases.Revoke(ctx, peer.UID, tenure(old)); err != nil {
			return nil, unavailable(err)
		}
	}
	peer.Status.Lease = record
	updated, _, err := r.peers.Update(ctx, peer.Name, rest.DefaultUpdatedObjectInfo(peer), nil, nil, false, &metav1.UpdateOptions{})
	if err != nil {
		return nil, err
	}
	if !held(record) {
		if err := r.leases.Revoke(ctx, peer.UID, tenure(record)); err != nil {
			klog.FromContext(ctx).V(2).Info("Leaving a released lease to lapse", "peer", klog.KObj(peer), "err", err)
		}
	}
	return updated.(*peering.PeerEndpoint), nil
}

// peer reads a peer. With a resourceVersion it comes from the watch cache, and must not be changed.
func (r *leaseREST) peer(ctx context.Context, name, resourceVersion string) (*peering.PeerEndpoint, error) {
	obj, err := r.peers.Get(ctx, name, &metav1.GetOptions{ResourceVersion: resourceVersion})
	if err != nil {
		return nil, err
	}
	return obj.(*peering.PeerEndpoint), nil
}

func unavailable(err error) error {
	return apierrors.NewServiceUnavailable("the lease store did not answer: " + err.Error())
}

func duration(peer *peering.PeerEndpoint) time.Duration {
	if peer.Spec.Lease == nil {
		return 0
	}
	return time.Duration(peer.Spec.Lease.DurationSeconds) * time.Second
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
		lease.Spec = peering.PeerLeaseSpec{Holder: record.Holder, State: record.State, Sequence: record.Sequence}
	}
	return lease
}
