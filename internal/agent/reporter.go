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

	"github.com/peer-apiserver/peer-apiserver/internal/ownaddress"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// steadyCauseTime is how long a failing service must give a new cause before it is reported.
// Each report costs the server a write.
const steadyCauseTime = 5 * time.Second

// reporter probes the service, tracks the machine's address, and reports both to the server through
// a heartbeat.Heartbeat.
type reporter struct {
	config     *config
	connection *connection
	client     heartbeat.Client
	// address is nil with --address or --lease-only.
	address *ownaddress.Tracker

	mu        sync.Mutex
	heartbeat *heartbeat.Heartbeat // nil until the peer's address is known
	probed    bool                 // the probe has a result
	// failure is why the probe fails, or empty while it passes.
	failure  string
	stopped  bool // the command is suspended, as by SIGSTOP
	draining bool
}

// run holds the lease until ctx ends, and then releases it. It only logs errors, because none of
// them is a reason to stop the service. With mayExit it returns a final refusal of a joined machine.
func (r *reporter) run(ctx context.Context, mayExit bool) error {
	if r.config.machine != nil {
		return r.runJoined(ctx, mayExit)
	}
	r.hold(ctx, r.config.connection)
	return nil
}

// hold is run for one set of credentials.
func (r *reporter) hold(ctx context.Context, c *connection) {
	logger := klog.FromContext(ctx)
	client, err := c.Client(r.config.peer.Namespace)
	if err != nil {
		logger.Error(err, "Cannot join")
		return
	}
	r.connection, r.client = c, client
	if !r.config.leaseOnly && len(r.config.peer.Spec.Addresses) == 0 {
		r.address = &ownaddress.Tracker{Source: c.sourceAddress, InCertificate: c.identity.Addresses, Flag: "--address", HowToMove: "restart the agent"}
	}
	r.update(func() { r.probed, r.failure = r.config.probe == nil, "" })
	peer, prober := r.waitForPeer(ctx)
	if peer == nil {
		return
	}
	config := heartbeat.Config{Client: r.client, Peer: peer, WaitReady: r.hasProbeResult, YieldToClone: r.config.machine != nil}
	if r.config.leaseOnly {
		config.Registration = heartbeat.LeaseOnly
	}
	beat, err := heartbeat.New(config)
	if err != nil {
		logger.Error(err, "Cannot join")
		return
	}
	r.update(func() { r.heartbeat = beat })
	if r.config.machine != nil {
		// After a revocation there is nothing to drain.
		defer r.update(func() { r.heartbeat = nil })
	}

	watching, stopWatching := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer stopWatching()
	watcher.Go(func() { r.watch(watching, beat, prober) })

	if err := beat.Run(ctx); errors.Is(err, heartbeat.ErrSuperseded) {
		// Do not exit: a service manager would restart the agent, which would take the lease back.
		logger.Error(err, "Another process has this peer's lease; no longer renewing")
	} else if err != nil {
		logger.Error(err, "Could not tell the server that the peer has left")
	}
}

// watch probes the service until ctx ends. When the machine's address changes, it moves the peer
// and the probe to the new one.
func (r *reporter) watch(ctx context.Context, beat *heartbeat.Heartbeat, prober *probe.Prober) {
	logger := klog.FromContext(ctx)
	if r.address == nil {
		r.runProber(ctx, prober)
		return
	}
	for {
		probing, stopProbing := context.WithCancel(ctx)
		var probes sync.WaitGroup
		probes.Go(func() { r.runProber(probing, prober) })
		address, err := r.address.WaitForChange(ctx)
		stopProbing()
		probes.Wait()
		if err != nil {
			return
		}
		logger.Info("The machine's address has changed", "address", address)
		r.connection.CloseIdleConnections()
		if r.config.probe != nil {
			// The service may not listen on the new address.
			r.update(func() { r.failure = "the service has yet to be checked at its new address" })
			prober, err = r.config.probe.prober(address, r.config.peer.Spec.Ports)
		}
		if err = errors.Join(err, beat.SetAddresses(address.String())); err != nil {
			logger.Error(err, "Cannot move to the new address")
		}
	}
}

// runProber reports probe results until ctx ends. A nil prober does nothing.
func (r *reporter) runProber(ctx context.Context, prober *probe.Prober) {
	if prober == nil {
		return
	}
	prober.RunWithCauses(ctx, steadyCauseTime, func(status v1alpha1.ProbeStatus) {
		klog.FromContext(ctx).Info("Checked the service", "result", status.Result, "message", status.Message)
		r.update(func() { r.probed, r.failure = true, status.Message })
	})
}

// hasProbeResult delays the first heartbeat. Otherwise an agent that restarts beside a healthy
// service would first report it as not ready.
func (r *reporter) hasProbeResult(context.Context) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.probed
}

// update runs change under the lock, and then reports the new readiness.
func (r *reporter) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	switch {
	case r.heartbeat == nil:
	case r.stopped:
		r.heartbeat.SetNotReady("a signal has stopped the command")
	case r.failure != "":
		r.heartbeat.SetNotReady(r.failure)
	default:
		r.heartbeat.SetReady(r.probed && !r.draining)
	}
}

func (r *reporter) setStopped(stopped bool) { r.update(func() { r.stopped = stopped }) }

// drain returns once the peer is Drained, or at once if it has never sent a heartbeat.
func (r *reporter) drain(ctx context.Context) error {
	r.mu.Lock()
	r.draining = true
	beat := r.heartbeat
	r.mu.Unlock()
	if beat == nil {
		return nil
	}
	return beat.Drain(ctx)
}

// waitForPeer retries findPeer, because at boot the route to the server, its name in DNS, or the
// object of --lease-only may still be missing. It returns nil if ctx ends first.
func (r *reporter) waitForPeer(ctx context.Context) (peer *v1alpha1.PeerEndpoint, prober *probe.Prober) {
	var logged time.Time
	for {
		peer, prober, err := r.findPeer(ctx)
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

// findPeer returns the peer with its addresses and ports filled in, and its prober, if it has one.
func (r *reporter) findPeer(ctx context.Context) (*v1alpha1.PeerEndpoint, *probe.Prober, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	peer := r.config.peer.DeepCopy()
	switch {
	case r.config.leaseOnly:
		declared, err := r.client.Get(ctx, peer.Name, metav1.GetOptions{})
		if err != nil {
			return nil, nil, fmt.Errorf("reading the declared peer: %w", err)
		}
		if declared.Spec.Lease == nil || len(declared.Spec.Addresses) == 0 {
			return nil, nil, errors.New("the declared peer needs spec.addresses and spec.lease")
		}
		peer.Spec.Addresses, peer.Spec.Ports, peer.Spec.Lease = declared.Spec.Addresses, declared.Spec.Ports, declared.Spec.Lease
	case r.address != nil:
		address, err := r.address.Refresh(ctx)
		if err != nil {
			return nil, nil, err
		}
		peer.Spec.Addresses = []string{address.String()}
	}
	if r.config.probe == nil {
		return peer, nil, nil
	}
	address, err := netip.ParseAddr(peer.Spec.Addresses[0])
	if err != nil {
		return nil, nil, err
	}
	prober, err := r.config.probe.prober(address.Unmap(), peer.Spec.Ports)
	return peer, prober, err
}
