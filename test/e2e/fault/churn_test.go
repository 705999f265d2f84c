//go:build e2e

package fault

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	// requestTimeout is how long a client waits for one replica.
	requestTimeout = time.Second
	churnLabel     = "churn"
)

// repeat calls step, with a replica picked at random, until ctx ends.
func (c *cluster) repeat(ctx context.Context, random *rand.Rand, pause time.Duration, step func(context.Context, *framework.Client, int)) {
	for n := 0; ctx.Err() == nil; n++ {
		c.pauseClients.RLock()
		// The request does not use ctx, because a cancelled request could still take effect after the final
		// checks have begun.
		request, cancel := context.WithTimeout(context.Background(), requestTimeout)
		step(request, c.replicas[random.IntN(len(c.replicas))].Direct, n)
		cancel()
		c.pauseClients.RUnlock()
		time.Sleep(pause)
	}
}

// remove deletes without retrying. A retry could get NotFound because the first attempt worked, which would
// look like a lost object.
func remove(ctx context.Context, client *framework.Client, resource string) func(name string) error {
	return func(name string) error {
		return client.Peering.RESTClient().Delete().Namespace(namespace).Resource(resource).Name(name).MaxRetries(0).Do(ctx).Error()
	}
}

// churn creates and deletes peers and bindings, and adds annotations to the peer "ledger". Each field has only
// one goroutine that writes it, so there is no lock.
type churn struct {
	*cluster
	peerWrites, bindingWrites ackedWrites
	annotations               []string
}

func newChurn(t *testing.T, c *cluster) *churn {
	ledger := c.backends[0].Peer("ledger")
	ledger.Name = "ledger"
	_, err := c.replicas[0].Direct.Peering.PeerEndpoints(namespace).Create(t.Context(), ledger, metav1.CreateOptions{})
	framework.Must(t, err)
	return &churn{cluster: c}
}

func (c *churn) annotate(ctx context.Context, random *rand.Rand) {
	c.repeat(ctx, random, 100*time.Millisecond, func(ctx context.Context, client *framework.Client, n int) {
		key := fmt.Sprint("w", n)
		patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: ""}}}`, key)
		if _, err := client.Peering.PeerEndpoints(namespace).Patch(ctx, "ledger", types.MergePatchType, patch, metav1.PatchOptions{}); err == nil {
			c.annotations = append(c.annotations, key)
		}
	})
}

func (c *churn) peers(ctx context.Context, random *rand.Rand) {
	c.repeat(ctx, random, 200*time.Millisecond, func(ctx context.Context, client *framework.Client, n int) {
		peers, peer := client.Peering.PeerEndpoints(namespace), c.spare.Peer("web")
		if random.IntN(2) == 0 {
			// A unique port identifies this peer in HAProxy. No traffic is sent to it.
			peer.Labels["app"], peer.Spec.Ports[0].Port = churnLabel, int32(1+n%20000)
		}
		peer.Name, peer.Labels[churnLabel] = fmt.Sprint("churn-", n), ""
		c.peerWrites.step(random, peer.Name, func() error {
			_, err := peers.Create(ctx, peer, metav1.CreateOptions{})
			return err
		}, remove(ctx, client, "peerendpoints"))
	})
}

func (c *churn) bindings(ctx context.Context, random *rand.Rand) {
	c.repeat(ctx, random, 500*time.Millisecond, func(ctx context.Context, client *framework.Client, n int) {
		bindings := client.Peering.LBBindings(namespace)
		// A binding that selects no peer would turn Degraded if a new leader mistook its balancer for an
		// adopted one.
		binding := framework.NewBinding(fmt.Sprint("churn-", n), []string{"web", churnLabel, "nobody"}[random.IntN(3)])
		binding.Labels = map[string]string{churnLabel: ""}
		c.bindingWrites.step(random, binding.Name, func() error {
			_, err := bindings.Create(ctx, binding, metav1.CreateOptions{})
			return err
		}, remove(ctx, client, "lbbindings"))
	})
}

// check verifies that every replica shows every acknowledged write.
func (c *churn) check(t *testing.T) {
	for _, replica := range c.replicas {
		var peers []v1alpha1.PeerEndpoint
		var bindings []v1alpha1.LBBinding
		framework.Eventually(t, "lists from "+replica.Name, func() (err error) {
			peers, bindings, err = list(t.Context(), replica)
			return err
		})
		var storedPeers, storedBindings []metav1.ObjectMeta
		var annotations map[string]string
		for _, peer := range peers {
			if storedPeers = append(storedPeers, peer.ObjectMeta); peer.Name == "ledger" {
				annotations = peer.Annotations
			}
		}
		for _, binding := range bindings {
			storedBindings = append(storedBindings, binding.ObjectMeta)
		}
		for _, write := range c.peerWrites.missing(storedPeers) {
			t.Errorf("%s lost an acknowledged write to peers: %s", replica.Name, write)
		}
		for _, write := range c.bindingWrites.missing(storedBindings) {
			t.Errorf("%s lost an acknowledged write to bindings: %s", replica.Name, write)
		}
		for _, key := range c.annotations {
			if _, ok := annotations[key]; !ok {
				t.Errorf("the patch %s was acknowledged and lost", key)
			}
		}
	}
	if len(c.annotations) == 0 || len(c.peerWrites.deleted) == 0 || len(c.bindingWrites.deleted) == 0 {
		t.Error("some kind of write was never acknowledged")
	}
	t.Logf("%d patches were kept; %d peers and %d bindings came and went", len(c.annotations), len(c.peerWrites.deleted), len(c.bindingWrites.deleted))
}

func (c *churn) cleanUp(t *testing.T) {
	client, churned := c.replicas[0].Direct.Peering, metav1.ListOptions{LabelSelector: churnLabel}
	framework.Must(t, client.LBBindings(namespace).DeleteCollection(t.Context(), metav1.DeleteOptions{}, churned))
	framework.Must(t, client.PeerEndpoints(namespace).DeleteCollection(t.Context(), metav1.DeleteOptions{}, churned))
}
