//go:build e2e

// Command current is a fleet of peers on this tree's pkg/heartbeat.
package main

import (
	"k8s.io/client-go/tools/clientcmd"

	peering "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
)

func main() { fleet.Main(connect) }

func connect(kubeconfig string, observer *fleet.Observer) (heartbeat.Client, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	config.NextProtos, config.QPS = []string{"http/1.1"}, -1
	client, err := peering.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return fleet.PlainClient{Client: client.PeerEndpoints("default"), Observer: observer}, nil
}
