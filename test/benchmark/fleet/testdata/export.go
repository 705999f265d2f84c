package agent

import "github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"

// NewClient gives the fleet the released agent's own client. The benchmark copies this file into the
// release's internal/agent.
func NewClient(kubeconfig string) (heartbeat.Client, error) {
	c, err := newConnection(kubeconfig, "", nil)
	if err != nil {
		return nil, err
	}
	return newPeerClient(c, c.namespace)
}
