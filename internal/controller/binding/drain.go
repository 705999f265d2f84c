package binding

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	drainPoll        = 200 * time.Millisecond
	connectedTimeout = 2 * time.Second
	// quietDrain is how long a drain lasts before its condition says what it waits for.
	quietDrain = 2 * time.Second
)

// heldBy is a balancer's hold on a draining peer.
type heldBy struct {
	hold
	entry *entry
}

func (c *Controller) recheckDrain(namespace, peer string) {
	if name := cache.NewObjectName(namespace, peer); c.draining[name] != nil {
		c.drains.Add(name)
	}
}

// checkDrain turns a peer's Drained condition true once no balancer holds it.
func (c *Controller) checkDrain(ctx context.Context, key cache.ObjectName) {
	peer, holds := c.holdsOn(key)
	if peer == nil {
		c.drains.Forget(key)
		return
	}
	condition := *meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionDrained)
	if waiting := c.awaited(ctx, peer.Name, holds); waiting != "" {
		c.drains.AddAfter(key, drainPoll)
		if waiting == condition.Message || time.Since(condition.LastTransitionTime.Time) < quietDrain {
			return
		}
		condition.Message = waiting
	} else {
		condition.Status, condition.Reason, condition.Message = metav1.ConditionTrue, v1alpha1.ReasonDrained, ""
	}

	// The resourceVersion makes sure that this is still the same drain.
	peer = peer.DeepCopy()
	meta.SetStatusCondition(&peer.Status.Conditions, condition)
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	_, err := c.config.Client.PeeringV1alpha1().PeerEndpoints(key.Namespace).UpdateStatus(ctx, peer, metav1.UpdateOptions{})
	if err == nil || apierrors.IsNotFound(err) {
		c.drains.Forget(key)
		return
	}
	if !apierrors.IsConflict(err) && c.config.Leading() {
		klog.FromContext(ctx).Error(err, "Cannot write the Drained condition", "peer", key)
	}
	c.drains.AddRateLimited(key)
}

// holdsOn returns a peer that is still draining, and the holds on it that have not timed out.
func (c *Controller) holdsOn(key cache.ObjectName) (*v1alpha1.PeerEndpoint, []heldBy) {
	c.mu.Lock()
	defer c.mu.Unlock()
	peer := c.draining[key]
	if peer == nil {
		return nil, nil
	}
	start := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionDrained).LastTransitionTime.Add(timeSlack)
	now := time.Now()
	var holds []heldBy
	for e := range c.inNamespace[key.Namespace] {
		timeout, selected := provider.DefaultDrainTimeout, false
		if e.applied != nil {
			if e.applied.NodeSelector != nil && len(e.holds.peers) == 0 {
				continue
			}
			timeout = (&provider.Spec{DrainTimeoutSeconds: e.applied.DrainTimeoutSeconds}).DrainTimeout()
			selected = e.inForce.key.scope != nodeScope && e.inForce.members[key.Name] != nil
		}
		if h := e.holds.of(key.Name, selected, start, timeout); h.serving || now.Before(h.until) {
			holds = append(holds, heldBy{h, e})
		}
	}
	slices.SortFunc(holds, func(a, b heldBy) int { return strings.Compare(a.entry.key.Name, b.entry.key.Name) })
	return peer, holds
}

// awaited says what a drain is waiting for, if anything.
func (c *Controller) awaited(ctx context.Context, peer string, holds []heldBy) string {
	if i := slices.IndexFunc(holds, func(h heldBy) bool { return h.serving }); i >= 0 {
		return fmt.Sprintf("Waiting for the binding %s to apply the drain.", holds[i].entry.key.Name)
	}
	for _, h := range holds {
		binding, until := h.entry.key.Name, h.until.UTC().Format(time.RFC3339)
		connected, err := c.connected(ctx, h)
		if errors.Is(err, errors.ErrUnsupported) && !h.doubtful {
			return fmt.Sprintf("Waiting until %s for the binding %s, whose provider does not report connections.", until, binding)
		}
		if err != nil && !h.doubtful || slices.Contains(connected, peer) {
			return fmt.Sprintf("Waiting until %s at the latest for connections through the binding %s to end.", until, binding)
		}
	}
	return ""
}

// connected shares one answer among the peers of a balancer, if it is recent and
// from after the peer left service.
func (c *Controller) connected(ctx context.Context, h heldBy) ([]string, error) {
	e, now := h.entry, time.Now()
	reporter := e.lane.connectionReporter()
	if reporter == nil {
		return nil, errors.ErrUnsupported
	}
	c.mu.Lock()
	names, askedAt := e.holds.connected, e.holds.askedAt
	c.mu.Unlock()
	if askedAt.After(h.from) && now.Sub(askedAt) < drainPoll {
		return names, nil
	}
	names, err := invoke(ctx, e.lane, call{verb: "connected", timeout: connectedTimeout}, func(ctx context.Context) ([]string, error) {
		return reporter.Connected(ctx, e.ref)
	})
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	e.holds.connected, e.holds.askedAt = names, now
	return names, nil
}

// connectionReporter returns nil unless the lane's provider is one.
func (l *lane) connectionReporter() provider.ConnectionReporter {
	if l.provider == nil {
		return nil
	}
	reporter, _ := l.provider.Provider.(provider.ConnectionReporter)
	return reporter
}
