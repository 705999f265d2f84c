// Command released is a fleet of released agents. The benchmark builds it inside the released source tree.
package main

import (
	"github.com/peer-apiserver/peer-apiserver/internal/agent"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
)

func main() {
	fleet.Main(func(kubeconfig string, observer *fleet.Observer) (heartbeat.Client, error) {
		client, err := agent.NewClient(kubeconfig)
		return fleet.PlainClient{Client: client, Observer: observer}, err
	})
}
