package join

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
)

// firstFollowWindow spreads a fleet's changes to new URLs, each of which costs a handshake. It doubles
// with every change until the next renewal, in case the replicas disagree about the URLs.
const firstFollowWindow = 2 * time.Second

// hasNewServers says whether the last answer to a heartbeat had other URLs than the machine uses.
func (m *Machine) hasNewServers() bool {
	announced := m.signals.servers.Load()
	return announced != nil && len(m.config.Servers) == 0 && !sets.New(*announced...).Equal(sets.New(m.state.Grant.ServerURLs...))
}

// followServers takes the URLs from that answer. A renewal would bring them too, but hours later, when
// the only replica that the machine knows may be gone.
func (m *Machine) followServers(ctx context.Context) {
	if !m.hasNewServers() {
		return
	}
	next := m.state
	next.Grant = new(*next.Grant)
	next.Grant.ServerURLs = *m.signals.servers.Load()
	if err := m.use(next); err != nil {
		klog.FromContext(ctx).Error(err, "Ignoring the server's new URLs")
		return
	}
	klog.FromContext(ctx).Info("The server has new URLs", "urls", next.Grant.ServerURLs)
	m.save(ctx)
}
