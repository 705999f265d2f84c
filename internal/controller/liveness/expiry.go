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

// expireIfLapsed sets status.lease.endTime if the peer's lease has lapsed, unless its expiry is held.
func (c *Controller) expireIfLapsed(ctx context.Context, key cache.ObjectName, peer *v1alpha1.PeerEndpoint) error {
	lapsed, hold := c.lapses.check(peer, time.Now())
	if hold > 0 {
		c.queue.AddAfter(key, hold)
	}
	if !lapsed || hold > 0 {
		return nil
	}
	alive, err := c.config.Leases.Alive(ctx, peer.UID)
	if err != nil {
		return err
	}
	if alive {
		c.lapses.forget(key)
		// Poll, because no event may come. The watch has not shown this key yet, and if it is broken
		// the lease can lapse before it does.
		c.queue.AddAfter(key, time.Second)
		return nil
	}
	// Check again, because an outage may have begun during the read above, or the peer have returned.
	if lapsed, hold = c.lapses.check(peer, time.Now()); !lapsed || hold > 0 {
		c.queue.AddAfter(key, hold)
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
