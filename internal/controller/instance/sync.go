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

// machine is a provider ID, and the Node that it came from, if any.
type machine struct{ id, node string }

func (c *Controller) sync(ctx context.Context, name cache.ObjectName) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	peer, err := c.Peers.Lister().PeerEndpoints(name.Namespace).Get(name.Name)
	if err != nil {
		c.record(name, machine{})
		return nil
	}
	c.mu.Lock()
	recorded := c.recorded[name]
	c.mu.Unlock()

	current, known := c.machineOf(peer)
	switch {
	case known:
	// The Node of a terminated machine gets deleted. That must not revive the peer.
	case recorded.id == "":
		return nil
	case recorded.node == current.node:
		current = recorded
	}
	if current.id == "" {
		if err := c.write(ctx, peer, nil); err != nil {
			return err
		}
		c.record(name, machine{})
		return nil
	}

	last := peer.Status.Instance
	if recorded.id != "" && recorded.id != current.id {
		last = nil
	}
	status, lookupErr := lookUp(ctx, c.Clouds, current.id, last, recorded.id == current.id)
	if err := c.write(ctx, peer, status); err != nil || lookupErr != nil {
		return errors.Join(lookupErr, err)
	}
	c.record(name, current)
	c.queue.AddAfter(name, wait.Jitter(c.Period, 0.1))
	return nil
}

// machineOf returns false if the ID is that of a Node which cannot be found.
func (c *Controller) machineOf(peer *v1alpha1.PeerEndpoint) (machine, bool) {
	if peer.Spec.ProviderID != "" || peer.Spec.NodeName == "" || c.Nodes == nil {
		return machine{id: peer.Spec.ProviderID}, true
	}
	node, err := c.Nodes.Lister().Get(peer.Spec.NodeName)
	if err != nil {
		return machine{node: peer.Spec.NodeName}, false
	}
	return machine{id: node.Spec.ProviderID, node: node.Name}, true
}

func (c *Controller) record(name cache.ObjectName, m machine) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.id == "" {
		delete(c.recorded, name)
	} else {
		c.recorded[name] = m
	}
}

// write retries a conflict by itself, so that a busy peer costs no more cloud calls.
func (c *Controller) write(ctx context.Context, asked *v1alpha1.PeerEndpoint, status *v1alpha1.InstanceStatus) error {
	client := c.Client.PeeringV1alpha1().PeerEndpoints(asked.Namespace)
	if ptr.Equal(asked.Status.Instance, status) {
		return nil
	}
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		peer, err := client.Get(ctx, asked.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if peer.UID != asked.UID || peer.Spec.ProviderID != asked.Spec.ProviderID || peer.Spec.NodeName != asked.Spec.NodeName {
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
