package remote

// This file tells each joined host how to announce its floating addresses, and who the other hosts are.

import (
	"context"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// SetAnnounce sets the mode that WatchAddresses sends to the hosts. Call it before the first SetHosts.
func (p *Provider) SetAnnounce(mode v1alpha1.AnnounceMode) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mode != mode {
		p.mode = mode
		p.announceHosts()
	}
}

// keepAnnounced sends the host an Announce at once, after each change of the hosts or the mode, and when it reconnects.
func (p *Provider) keepAnnounced(ctx context.Context, h *balancerHost) {
	var lastFailure string
	for {
		message, outdated, err := p.announcementFor(h)
		if message != nil {
			message.Stamp = p.stamp(ctx)
			_, err = postUntil[struct{}](ctx, h, protocol.PathAnnounce, message)
		}
		if ctx.Err() != nil {
			return
		}
		var retry <-chan time.Time
		if err != nil && !lacksCall(err) {
			retry = time.After(h.period / 4)
			if err.Error() != lastFailure {
				klog.FromContext(ctx).V(1).Info("Cannot tell a balancer host how to announce addresses", "host", h.name, "err", err)
			}
		}
		lastFailure = fmt.Sprint(err)
		p.recordAnnounce(h, err)
		select {
		case <-ctx.Done():
			return
		case <-outdated:
		case <-h.addresses.announceAgain:
		case <-retry:
		}
	}
}

// announcementFor returns no message for a host that must not be sent one. The channel is closed when the answer may have changed.
func (p *Provider) announcementFor(h *balancerHost) (*protocol.Announce, <-chan struct{}, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// A host that is told of no others, as it would be after Close, holds its addresses with no lifetime.
	if h.lifetime.Err() != nil || h.revoked.Load() {
		return nil, p.hostsChanged, nil
	}
	message := &protocol.Announce{Mode: p.mode, Name: h.name, Drained: h.drained.Load()}
	for _, other := range p.hosts {
		if other == h || other.revoked.Load() || other.address.Port() == 0 {
			continue
		}
		// Hosts keep their keys on disk, so a change to this text would part them during an upgrade.
		key, err := p.deriveKey(fmt.Sprintf("heartbeats/%s/%s/%s", p.name, min(h.uid, other.uid), max(h.uid, other.uid)))
		if err != nil {
			return nil, p.hostsChanged, err
		}
		message.Others = append(message.Others, protocol.OtherHost{Name: other.name, Address: other.address, Key: key})
	}
	return message, p.hostsChanged, nil
}

// postUntil makes a call that ends with ctx, or when the host becomes unreachable.
func postUntil[Reply any](ctx context.Context, h *balancerHost, path string, message any) (Reply, error) {
	callCtx, cancel := h.callContext()
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	return post[Reply](callCtx, h.client, path, message)
}
