package liveness

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// keptPeerRecheck is how often to ask again whether a binding still needs an expired peer.
const keptPeerRecheck = 2 * time.Second

// lapse is a lease that has run out in etcd, and is not yet recorded as expired.
type lapse struct {
	// acquired identifies the lease, so that a later lapse of the same peer is not mistaken for
	// this one.
	acquired *metav1.MicroTime
	// uptime is etcd's, at the moment when the lapse was first seen.
	uptime time.Duration
}

// noteLapse remembers a lapse if it is new, and returns etcd's uptime at the moment when it was
// first seen.
func (c *Controller) noteLapse(key cache.ObjectName, record *v1alpha1.LeaseRecord) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if known, ok := c.lapses[key]; !ok || !known.acquired.Equal(record.AcquireTime) {
		c.lapses[key] = lapse{acquired: record.AcquireTime, uptime: c.outages.currentUptime()}
	}
	return c.lapses[key].uptime
}

func (c *Controller) forgetLapse(key cache.ObjectName) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.lapses, key)
}

// expireIfLapsed sets status.lease.endTime if the peer's lease has lapsed and has no grace period
// left.
func (c *Controller) expireIfLapsed(ctx context.Context, key cache.ObjectName, peer *v1alpha1.PeerEndpoint) error {
	c.mu.Lock()
	alive := c.alive.Has(peer.UID)
	c.mu.Unlock()
	if alive {
		c.forgetLapse(key)
		return nil
	}
	duration := time.Duration(peer.Spec.Lease.DurationSeconds) * time.Second
	lapsedAt := c.noteLapse(key, peer.Status.Lease)
	if grace := c.outages.grace(duration, lapsedAt, time.Now()); grace > 0 {
		c.queue.AddAfter(key, grace)
		return nil
	}
	alive, err := c.config.Leases.Alive(ctx, peer.UID)
	if err != nil {
		return err
	}
	if alive {
		c.forgetLapse(key)
	}
	// Check the grace period again, because an outage may have begun during the read above.
	if alive || c.outages.grace(duration, lapsedAt, time.Now()) > 0 {
		// Poll, because no event may come. c.alive has not seen this lease yet, and if the watch is
		// broken the lease can lapse before it does.
		c.queue.AddAfter(key, time.Second)
		return nil
	}

	// If a heartbeat has acquired the lease again since the peer was read, the resourceVersion has
	// changed and this write fails with a conflict.
	peer = peer.DeepCopy()
	peer.Status.Lease.EndTime = ptr.To(metav1.NowMicro())
	if err := c.writeStatus(ctx, peer); err != nil {
		return err
	}
	c.config.Metrics.expiries.Inc()
	return nil
}

// deleteIfDue deletes a peer once deleteAfterExpirySeconds or deleteAfterReleaseSeconds have passed
// since its lease ended.
func (c *Controller) deleteIfDue(ctx context.Context, key cache.ObjectName, peer *v1alpha1.PeerEndpoint) error {
	record, after := peer.Status.Lease, peer.Spec.Lease.DeleteAfterExpirySeconds
	released := record.State == v1alpha1.LeaseStateReleased
	if released {
		after = peer.Spec.Lease.DeleteAfterReleaseSeconds
	}
	if after == nil || peer.Spec.Drain || peer.DeletionTimestamp != nil {
		return nil
	}
	if left := time.Until(record.EndTime.Add(time.Duration(*after) * time.Second)); left > 0 {
		c.queue.AddAfter(key, left)
		return nil
	}
	if !released && c.config.KeepsLostPeer(peer) {
		c.queue.AddAfter(key, keptPeerRecheck)
		return nil
	}
	// The preconditions make the deletion fail if the peer has just come back.
	return c.config.Client.PeeringV1alpha1().PeerEndpoints(key.Namespace).Delete(ctx, key.Name, metav1.DeleteOptions{
		Preconditions: &metav1.Preconditions{UID: &peer.UID, ResourceVersion: &peer.ResourceVersion},
	})
}

func (c *Controller) writeStatus(ctx context.Context, peer *v1alpha1.PeerEndpoint) error {
	_, err := c.config.Client.PeeringV1alpha1().PeerEndpoints(peer.Namespace).UpdateStatus(ctx, peer, metav1.UpdateOptions{})
	return err
}
