package lbprovider

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// controlPort names the port of a host's PeerEndpoint on which it answers the remote protocol.
	controlPort = "control"
	// reopenDelay follows a failure to read the files with which hosts are called.
	reopenDelay = time.Second
)

// runningProvider calls the hosts that have joined under one name.
type runningProvider struct {
	provider *providerconfig.Provider
	hosts    *remote.Provider
	// addresses is nil if the file has the name. The hosts then get no balancers, and are pinged only for status.
	addresses *addressWatch
	// stop ends those pings, or else the watch of the addresses.
	stop func()
}

// Notify has changed called with all LBProviders that bindings can use, at the start and after each change. Call it before Run.
func (c *Controller) Notify(changed func(map[string]providerconfig.Joined)) { c.notify = changed }

// HasSynced is true once the first call that Notify asks for has returned.
func (c *Controller) HasSynced() bool { return c.hasSynced.Load() }

func (c *Controller) runProviders(ctx context.Context) {
	defer c.closeAllBut(nil)
	for {
		var retry <-chan time.Time
		if err := c.refresh(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot use an LBProvider")
			retry = time.After(reopenDelay)
		}
		select {
		case <-ctx.Done():
			return
		case <-c.outdated:
		case <-retry:
		}
	}
}

// refresh opens, updates and closes providers to match the caches.
func (c *Controller) refresh(ctx context.Context) (failure error) {
	before, after := *c.running.Load(), map[string]*runningProvider{}
	usable := map[string]providerconfig.Joined{}
	for _, object := range c.objects() {
		name, hosts := object.Name, c.hostsOf(object.Name)
		inFile := c.config.Providers.ByName[name] != nil
		// A mirror that has left the file serves through its hosts at once, before it is rewritten as a real LBProvider.
		if len(hosts) == 0 && (inFile || isMirror(object)) {
			continue
		}
		p := before[name]
		if p == nil {
			var err error
			if p, err = c.open(ctx, object, hosts, inFile); err != nil {
				failure = fmt.Errorf("%s: %w", name, err)
				continue
			}
		}
		after[name] = p
		p.update(object, hosts)
		if !inFile {
			usable[name] = providerconfig.Joined{
				Provider: p.provider, Allow: new(providerconfig.AllowFromAPI(&object.Spec.Allow, nil)), Hosts: len(hosts),
				Addresses: object.Spec.Addresses, Pool: p.addresses,
			}
		}
	}
	c.notify(usable)
	c.closeAllBut(after)
	c.hasSynced.Store(true)
	c.config.Changed()
	return failure
}

func (c *Controller) open(ctx context.Context, object *v1alpha1.LBProvider, peers []*v1alpha1.PeerEndpoint, inFile bool) (*runningProvider, error) {
	opened, hosts, err := c.config.Providers.OpenJoined(object.Name)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	p := &runningProvider{provider: opened, hosts: hosts, stop: func() {
		cancel()
		watching.Wait()
	}}
	hosts.OnHealthChange(func() { c.queue.Add(cache.ObjectName{Name: object.Name}) })
	if inFile {
		watching.Go(func() { hosts.Watch(ctx, func(provider.Ref) {}) })
		return p, nil
	}
	p.addresses = c.newAddressWatch(object, hosts)
	// The first observation must not find a provider with no hosts.
	p.update(object, peers)
	watching.Go(func() { hosts.WatchAddresses(ctx) })
	watching.Go(func() { p.addresses.run(ctx) })
	return p, nil
}

func (p *runningProvider) update(object *v1alpha1.LBProvider, peers []*v1alpha1.PeerEndpoint) {
	p.hosts.SetAnnounce(object.Spec.Announce)
	p.hosts.SetHosts(remoteHosts(peers))
	if p.addresses != nil {
		p.addresses.invalidate()
	}
}

// closeAllBut makes keep the running providers.
func (c *Controller) closeAllBut(keep map[string]*runningProvider) {
	before := *c.running.Swap(&keep)
	for name, p := range before {
		if keep[name] != nil {
			continue
		}
		p.stop()
		c.config.Providers.CloseJoined(name)
	}
	for name := range keep {
		if before[name] == nil {
			// Its first pings may have ended before it could be found.
			c.queue.Add(cache.ObjectName{Name: name})
		}
	}
}

// providerOf returns the provider that a balancer host has joined, or "" for any other peer.
func (c *Controller) providerOf(peer *v1alpha1.PeerEndpoint) string {
	if peer.Namespace != c.config.HostNamespace || peer.Labels[v1alpha1.LabelRole] != v1alpha1.RoleBalancer {
		return ""
	}
	return peer.Labels[v1alpha1.LabelProvider]
}

// balancerHosts returns those of all providers.
func (c *Controller) balancerHosts() []*v1alpha1.PeerEndpoint {
	peers, _ := c.config.Peers.Lister().PeerEndpoints(c.config.HostNamespace).List(labels.Everything()) // A cache cannot fail.
	return slices.DeleteFunc(peers, func(peer *v1alpha1.PeerEndpoint) bool { return c.providerOf(peer) == "" })
}

// hostsOf returns a provider's hosts in order of name. One that is being deleted has left.
func (c *Controller) hostsOf(name string) []*v1alpha1.PeerEndpoint {
	peers := slices.DeleteFunc(c.balancerHosts(), func(peer *v1alpha1.PeerEndpoint) bool {
		return c.providerOf(peer) != name || peer.DeletionTimestamp != nil
	})
	slices.SortFunc(peers, func(a, b *v1alpha1.PeerEndpoint) int { return cmp.Compare(a.Name, b.Name) })
	return peers
}

// remoteHosts includes a host that has no control port. Calls to it fail, which status then shows.
func remoteHosts(peers []*v1alpha1.PeerEndpoint) (hosts []remote.Host) {
	for _, peer := range peers {
		address, _ := netip.ParseAddr(peer.Spec.Addresses[0]) // Validation has seen to it.
		var port uint16
		if i := slices.IndexFunc(peer.Spec.Ports, func(p v1alpha1.PeerPort) bool { return p.Name == controlPort }); i >= 0 {
			port = uint16(peer.Spec.Ports[i].Port)
		}
		hosts = append(hosts, remote.Host{Name: peer.Name, UID: peer.UID, Address: netip.AddrPortFrom(address, port), Drained: peer.Spec.Drain})
	}
	return hosts
}

// DrainWaitsFor says what the drain of a balancer host waits for. It returns "" if that is over, or if the peer is no such host.
func (c *Controller) DrainWaitsFor(ctx context.Context, name cache.ObjectName) string {
	peer, err := c.config.Peers.Lister().PeerEndpoints(name.Namespace).Get(name.Name)
	// A host that only reports that it is stopping keeps its place, because its HAProxy goes on serving.
	if err != nil || c.providerOf(peer) == "" || !peer.Spec.Drain {
		return ""
	}
	providerName := c.providerOf(peer)
	running := (*c.running.Load())[providerName]
	if running != nil && running.addresses != nil {
		if waitingFor := running.addresses.drainWaitsFor(peer.Name); waitingFor != "" {
			return waitingFor
		}
	}
	bindings := c.bindingsOf(providerName)
	if len(bindings) == 0 {
		return ""
	}
	if c.config.Providers.ByName[providerName] != nil {
		return fmt.Sprintf("Waiting for the provider %s to leave the server's configuration. Until then, its hosts cannot be drained.", providerName)
	}
	if running != nil {
		return running.hosts.DrainWaitsFor(ctx, peer.Name, bindings)
	}
	return fmt.Sprintf("Waiting for the LBProvider %s, which bindings name.", providerName)
}
