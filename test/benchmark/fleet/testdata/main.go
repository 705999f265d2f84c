// Command released is a fleet of released agents. The benchmark builds it inside the released source tree.
package main

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/agent"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
)

func main() {
	fleet.Main(func(kubeconfig string, observer *fleet.Observer) (heartbeat.Client, error) {
		client, err := agent.NewClient(kubeconfig)
		return observedClient{client, observer}, err
	})
}

// observedClient reports the acknowledgements of heartbeats.
type observedClient struct {
	heartbeat.Client
	observer *fleet.Observer
}

func (c observedClient) CreateLease(ctx context.Context, name string, lease *v1alpha1.PeerLease, options metav1.CreateOptions) (*v1alpha1.PeerLease, error) {
	answer, err := c.Client.CreateLease(ctx, name, lease, options)
	if err == nil {
		c.observer.Acknowledged(false)
	}
	return answer, err
}
