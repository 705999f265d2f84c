package heartbeat_test

import (
	"context"
	"fmt"
	"log"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// A program joins, serves, and leaves without failing a request.
func Example() {
	client := connect("shop") // a clientset's PeeringV1alpha1().PeerEndpoints("shop")
	beat, err := heartbeat.New(heartbeat.Config{
		Client: client,
		Peer: &v1alpha1.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web-1", Labels: map[string]string{"app": "web"}},
			Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{"127.0.0.1"}, Ports: []v1alpha1.PeerPort{{Port: 8080}}},
		},
	})
	if err != nil {
		log.Fatal(err)
	}

	// The lease must be held until the drain is over, so do not give Run the context that SIGTERM
	// cancels.
	holding, release := context.WithCancel(context.Background())
	released := make(chan error)
	go func() { released <- beat.Run(holding) }()

	// A real program serves until SIGTERM. This one stops once it sees itself live.
	peers, err := heartbeat.WatchPeers(holding, client, labels.Everything())
	if err != nil {
		log.Fatal(err)
	}
	for len(peers.List()) == 0 {
		time.Sleep(10 * time.Millisecond)
	}
	fmt.Println("live:", peers.List()[0].Name)

	draining, cancel := context.WithTimeout(context.Background(), 45*time.Second)
	defer cancel()
	fmt.Println("drained:", beat.Drain(draining))

	// No balancer sends to it now: close the listeners, then release.
	release()
	fmt.Println("released:", <-released)

	// Output:
	// live: web-1
	// drained: <nil>
	// released: <nil>
}

// Members of a cluster find each other from a cache.
func ExampleWatchPeers() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	client := connect("cache") // a clientset's PeeringV1alpha1().PeerEndpoints("cache")
	for name, drain := range map[string]bool{"node-1": false, "node-2": true, "node-3": false} {
		if _, err := client.Create(ctx, &v1alpha1.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": "cache"}},
			Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{"127.0.0.1"}, Drain: drain},
		}, metav1.CreateOptions{}); err != nil {
			log.Fatal(err)
		}
	}

	peers, err := heartbeat.WatchPeers(ctx, client, labels.SelectorFromSet(labels.Set{"app": "cache"}))
	if err != nil {
		log.Fatal(err)
	}
	for _, peer := range peers.List() {
		fmt.Println(peer.Name, peer.Spec.Addresses)
	}
	_, live := peers.Get("node-2")
	fmt.Println("node-2 is live:", live)

	// Output:
	// node-1 [127.0.0.1]
	// node-3 [127.0.0.1]
	// node-2 is live: false
}
