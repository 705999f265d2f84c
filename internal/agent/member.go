//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// member is the service's membership: it turns what is known of the service into heartbeats.
type member struct {
	config *config
	client heartbeat.Client
	// address is nil if the peer's address is given or declared.
	address *addressTracker

	mu        sync.Mutex
	heartbeat *heartbeat.Heartbeat // nil until the peer's address is known
	probed    bool                 // the probe has given a verdict
	passing   bool
	stopped   bool // by a signal
	leaving   bool
}

func newMember(config *config) (*member, error) {
	client, err := newPeerClient(config.connection, config.peer.Namespace)
	if err != nil {
		return nil, err
	}
	unchecked := config.check == nil
	m := &member{config: config, client: client, probed: unchecked, passing: unchecked}
	if !config.leaseOnly && len(config.peer.Spec.Addresses) == 0 {
		m.address = &addressTracker{source: config.connection.sourceAddress, certified: config.connection.identity.Addresses}
	}
	return m, nil
}

// run holds the lease until ctx ends, and releases it. No failure of its own is a
// reason to stop the service, so it only logs them.
func (m *member) run(ctx context.Context) {
	logger := klog.FromContext(ctx)
	peer, prober := m.waitForPeer(ctx)
	if peer == nil {
		return
	}
	config := heartbeat.Config{Client: m.client, Peer: peer, WaitReady: m.hasVerdict}
	if m.config.leaseOnly {
		config.Registration = heartbeat.LeaseOnly
	}
	beat, err := heartbeat.New(config)
	if err != nil {
		logger.Error(err, "Cannot join")
		return
	}
	m.update(func() { m.heartbeat = beat })

	watching, stopWatching := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer stopWatching()
	watcher.Go(func() { m.watch(watching, beat, prober) })

	if err := beat.Run(ctx); errors.Is(err, heartbeat.ErrSuperseded) {
		// Exiting would have a service manager restart us, and we would take the lease back.
		logger.Error(err, "Another process has this peer's lease; no longer renewing")
	} else if err != nil {
		logger.Error(err, "Could not tell the server that the peer has left")
	}
}

// watch checks the service, and follows the machine's address, until ctx ends.
func (m *member) watch(ctx context.Context, beat *heartbeat.Heartbeat, prober *probe.Prober) {
	logger := klog.FromContext(ctx)
	if m.address == nil {
		m.probe(ctx, prober)
		return
	}
	for {
		probing, stopProbing := context.WithCancel(ctx)
		var probes sync.WaitGroup
		probes.Go(func() { m.probe(probing, prober) })
		address, err := m.address.waitForChange(ctx)
		stopProbing()
		probes.Wait()
		if err != nil {
			return
		}
		logger.Info("The machine's address has changed", "address", address)
		m.config.connection.closeIdle()
		if m.config.check != nil {
			// The service may not listen on the new address.
			m.update(func() { m.passing = false })
			prober, err = m.config.check.prober(address, m.config.peer.Spec.Ports)
		}
		if err = errors.Join(err, beat.SetAddresses(address.String())); err != nil {
			logger.Error(err, "Cannot move to the new address")
		}
	}
}

// probe reports the prober's verdicts, if there is one, until ctx ends.
func (m *member) probe(ctx context.Context, prober *probe.Prober) {
	if prober == nil {
		return
	}
	prober.Run(ctx, "", func(status v1alpha1.ProbeStatus) {
		klog.FromContext(ctx).Info("Checked the service", "result", status.Result, "message", status.Message)
		m.update(func() { m.probed, m.passing = true, status.Result == v1alpha1.ProbeSuccess })
	})
}

// hasVerdict holds the first heartbeat back, so that an agent that restarts beside
// a healthy service does not begin by taking it out.
func (m *member) hasVerdict(context.Context) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.probed
}

func (m *member) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	if m.heartbeat != nil {
		m.heartbeat.SetReady(m.passing && !m.stopped && !m.leaving)
	}
}

func (m *member) setStopped(stopped bool) { m.update(func() { m.stopped = stopped }) }

// drain returns once the peer is Drained, or at once if it has not joined.
func (m *member) drain(ctx context.Context) error {
	m.mu.Lock()
	m.leaving = true
	beat := m.heartbeat
	m.mu.Unlock()
	if beat == nil {
		return nil
	}
	return beat.Drain(ctx)
}

// waitForPeer outlasts what may be missing at boot: the route to the server, its
// name in DNS, or the declared object. It returns nil if ctx ends first.
func (m *member) waitForPeer(ctx context.Context) (*v1alpha1.PeerEndpoint, *probe.Prober) {
	var logged time.Time
	for {
		peer, prober, err := m.findPeer(ctx)
		if err == nil {
			return peer, prober
		}
		if ctx.Err() == nil && time.Since(logged) > 30*time.Second {
			klog.FromContext(ctx).Error(err, "Cannot join yet; retrying")
			logged = time.Now()
		}
		select {
		case <-ctx.Done():
			return nil, nil
		case <-time.After(wait.Jitter(300*time.Millisecond, 1)):
		}
	}
}

func (m *member) findPeer(ctx context.Context) (*v1alpha1.PeerEndpoint, *probe.Prober, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	peer := m.config.peer.DeepCopy()
	switch {
	case m.config.leaseOnly:
		declared, err := m.client.Get(ctx, peer.Name, metav1.GetOptions{})
		if err != nil {
			return nil, nil, fmt.Errorf("reading the declared peer: %w", err)
		}
		if declared.Spec.Lease == nil || len(declared.Spec.Addresses) == 0 {
			return nil, nil, errors.New("the declared peer needs spec.addresses and spec.lease")
		}
		peer.Spec.Addresses, peer.Spec.Ports, peer.Spec.Lease = declared.Spec.Addresses, declared.Spec.Ports, declared.Spec.Lease
	case m.address != nil:
		address, err := m.address.refresh(ctx)
		if err != nil {
			return nil, nil, err
		}
		peer.Spec.Addresses = []string{address.String()}
	}
	if m.config.check == nil {
		return peer, nil, nil
	}
	address, err := netip.ParseAddr(peer.Spec.Addresses[0])
	if err != nil {
		return nil, nil, err
	}
	prober, err := m.config.check.prober(address.Unmap(), peer.Spec.Ports)
	return peer, prober, err
}
