package remote

// This file keeps a provider's set of hosts, which changes as they join, drain and leave.

import (
	"context"
	"crypto/x509"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var errRemoved = errors.New("the host was removed")

// Host is a balancer host that has joined a provider.
type Host struct {
	Name string
	// UID is that of its PeerEndpoint.
	UID types.UID
	// Address is where the host answers the remote protocol.
	Address netip.AddrPort
	// Drained takes the host's addresses out of the bindings' status, and has it hand over the floating ones. It still gets every change.
	Drained bool
}

// JoinedConfig describes the provider of an LBProvider.
type JoinedConfig struct {
	// Name is that of the LBProvider.
	Name string
	// CAFile has the balancer CA, and CredentialFile this replica's certificate and key.
	CAFile, CredentialFile string
	// CheckRevoked is as in Config.
	CheckRevoked func(*x509.Certificate) error
	// DeriveKey makes the keys of the heartbeats between hosts. Every replica must get the same for a purpose.
	DeriveKey func(purpose string) ([]byte, error)
}

// NewJoined returns a provider whose hosts are given by SetHosts. Until the first call of that, it
// deletes nothing: it cannot yet tell that it has no hosts.
func NewJoined(config JoinedConfig) (*Provider, error) {
	p, err := newProvider(Config{CAFile: config.CAFile, CertFile: config.CredentialFile, CheckRevoked: config.CheckRevoked})
	if err != nil {
		return nil, err
	}
	p.name, p.deriveKey = config.Name, config.DeriveKey
	return p, nil
}

// SetHosts replaces the hosts of a provider from NewJoined. It does not block, and does nothing if they are
// the same. Watch asks for every balancer after a change. Calls to a host that is no longer given end at once.
// Hosts past the limit of 16 are not used, and Health says so.
func (p *Provider) SetHosts(wanted []Host) {
	p.mu.Lock()
	defer p.mu.Unlock()
	changed := !p.hostsKnown
	var hosts []*balancerHost
	var added []Host
	for _, w := range wanted {
		if i := slices.IndexFunc(p.hosts, func(h *balancerHost) bool { return h.name == w.Name && h.uid == w.UID && h.address == w.Address }); i < 0 {
			added = append(added, w)
		} else {
			hosts = append(hosts, p.hosts[i])
			changed = p.hosts[i].drained.Swap(w.Drained) != w.Drained || changed
		}
	}
	for _, h := range p.hosts {
		if !slices.Contains(hosts, h) {
			h.close()
			changed = true
		}
	}
	p.surplus = nil
	for _, w := range added {
		if len(hosts) == maxHosts {
			p.surplus = append(p.surplus, w.Name)
			continue
		}
		h := p.newHost(w.Name, urlOf(w), pki.BalancerServerName(p.name, w.Name))
		h.uid, h.address = w.UID, w.Address
		h.drained.Store(w.Drained)
		if p.hostsKnown {
			// It does not have the balancers yet, so it must not arbitrate their ports.
			h.reconnected = time.Now()
		}
		hosts, changed = append(hosts, h), true
	}
	slices.SortFunc(hosts, compareNames)
	p.hosts, p.hostsKnown = hosts, true
	if changed {
		p.announceHosts()
	}
}

func urlOf(h Host) string { return "https://" + h.Address.String() }

// Close ends all calls and connections. The balancers keep running.
func (p *Provider) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, h := range p.hosts {
		h.close()
	}
	p.hosts, p.hostsKnown = nil, false
	p.announceHosts()
	return nil
}

// announceHosts wakes the watchers after a host was added, drained, revoked or removed, or the mode has changed. The caller holds p.mu.
func (p *Provider) announceHosts() {
	p.version++
	close(p.hostsChanged)
	p.hostsChanged = make(chan struct{})
}

// currentHosts returns the hosts that get calls, and an error if there are none.
func (p *Provider) currentHosts() ([]*balancerHost, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	hosts := slices.DeleteFunc(slices.Clone(p.hosts), func(h *balancerHost) bool { return h.revoked.Load() })
	switch {
	case len(hosts) > 0:
		return hosts, nil
	case !p.hostsKnown:
		return nil, &provider.RetryError{After: pingPeriod, Message: "waiting for the list of the provider's hosts"}
	case len(p.hosts) > 0:
		return nil, &noHostsError{"every balancer host of this provider is revoked"}
	}
	return nil, &noHostsError{"the provider has no balancer hosts; add one with `kubectl peering invite balancer --provider " + p.name + "`"}
}

// noHostsError means that the provider is known to have no hosts, and so no balancers.
// It is no RetryError, because a binding stays Ready while its provider asks for retries.
type noHostsError struct{ message string }

func (e *noHostsError) Error() string { return e.message }
func (e *noHostsError) Unwrap() error {
	return &provider.RefusedError{Reason: v1alpha1.ReasonNoHosts, Message: e.message}
}

// unlessNoHosts is for the calls that succeed on a provider with no hosts.
func unlessNoHosts(err error) error {
	if _, none := errors.AsType[*noHostsError](err); none {
		return nil
	}
	return err
}

// hostsInService is currentHosts without those that are drained and switched off, unless all are.
func (p *Provider) hostsInService() ([]*balancerHost, error) {
	hosts, err := p.currentHosts()
	if on := slices.DeleteFunc(slices.Clone(hosts), (*balancerHost).drainedAndDown); len(on) > 0 {
		return on, nil
	}
	return hosts, err
}

// followHosts runs watch for each host, present or future, until ctx ends or the host is removed.
// It calls changed at the start, and after each change of the hosts.
func (p *Provider) followHosts(ctx context.Context, watch func(context.Context, *balancerHost), changed func()) {
	var watchers sync.WaitGroup
	defer watchers.Wait()
	var watched []*balancerHost
	for {
		p.mu.Lock()
		hosts, next := p.hosts, p.hostsChanged
		p.mu.Unlock()
		for _, h := range hosts {
			if !slices.Contains(watched, h) {
				watchers.Go(func() {
					ctx, cancel := context.WithCancel(ctx)
					defer cancel()
					defer context.AfterFunc(h.lifetime, cancel)()
					watch(ctx, h)
				})
			}
		}
		watched = hosts
		changed()
		select {
		case <-ctx.Done():
			return
		case <-next:
		}
	}
}
