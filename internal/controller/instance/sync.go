package instance

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// instanceRef is an instance's provider ID, and the Node that the ID came from, if any.
type instanceRef struct{ id, node string }

func (c *Controller) sync(ctx context.Context, name cache.ObjectName) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	peer, err := c.Peers.Lister().PeerEndpoints(name.Namespace).Get(name.Name)
	if err != nil {
		c.record(name, instanceRef{})
		return nil
	}
	c.mu.Lock()
	recorded := c.recorded[name]
	c.mu.Unlock()

	current, known := c.instanceOf(peer)
	// The Node of a terminated instance gets deleted. Keep the status, or keep using the
	// Node's last provider ID: clearing the status would make the peer Ready again.
	if !known && recorded.id == "" {
		return nil
	}
	if !known && recorded.node == current.node {
		current = recorded
	}
	if current.id == "" {
		if err := c.writeStatus(ctx, peer, nil); err != nil {
			return err
		}
		c.record(name, instanceRef{})
		return nil
	}

	last := peer.Status.Instance
	if recorded.id != "" && recorded.id != current.id {
		last = nil
	}
	status, lookupErr := lookUp(ctx, c.Clouds, current.id, last, recorded.id == current.id)
	if err := c.writeStatus(ctx, peer, status); err != nil || lookupErr != nil {
		return errors.Join(lookupErr, err)
	}
	c.record(name, current)
	c.queue.AddAfter(name, wait.Jitter(c.Period, 0.1))
	return nil
}

// instanceOf returns the peer's instance. It returns false if the provider ID must come from a
// Node that is not in the cache.
func (c *Controller) instanceOf(peer *v1alpha1.PeerEndpoint) (instanceRef, bool) {
	if peer.Spec.ProviderID != "" || peer.Spec.NodeName == "" || c.Nodes == nil {
		return instanceRef{id: peer.Spec.ProviderID}, true
	}
	node, err := c.Nodes.Lister().Get(peer.Spec.NodeName)
	if err != nil {
		return instanceRef{node: peer.Spec.NodeName}, false
	}
	return instanceRef{id: node.Spec.ProviderID, node: node.Name}, true
}

func (c *Controller) record(name cache.ObjectName, m instanceRef) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.id == "" {
		delete(c.recorded, name)
	} else {
		c.recorded[name] = m
	}
}

// writeStatus retries conflicts itself. If the whole sync were retried, a peer that changes
// often would cause extra calls to the cloud.
func (c *Controller) writeStatus(ctx context.Context, cached *v1alpha1.PeerEndpoint, status *v1alpha1.InstanceStatus) error {
	client := c.Client.PeeringV1alpha1().PeerEndpoints(cached.Namespace)
	if ptr.Equal(cached.Status.Instance, status) {
		return nil
	}
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		peer, err := client.Get(ctx, cached.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if peer.UID != cached.UID || peer.Spec.ProviderID != cached.Spec.ProviderID || peer.Spec.NodeName != cached.Spec.NodeName {
			return nil
		}
		peer.Status.Instance = status
		_, err = client.UpdateStatus(ctx, peer, metav1.UpdateOptions{})
		return err
	})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("write status: %w", err)
	}
	return nil
}
