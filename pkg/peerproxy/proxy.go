// Package peerproxy makes replicas of mixed versions answer as one API server. It
// suits any server built on k8s.io/apiserver, and covers the groups under /apis.
//
// Each replica publishes what it serves in the spec.apis of a PeerEndpoint, as
// package heartbeat does. A request for a resource that only other replicas serve
// goes to a live one, as the same user. If none is live the answer is 503, and never
// the 404 from which a controller would conclude that the object is gone. Discovery
// and OpenAPI v3 show what all the replicas serve.
//
// A server calls ApplyTo on its configuration, puts WrapHandler innermost in its
// handler chain, and keeps Run running. examples/mixed-version is a complete example.
package peerproxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/listwatch"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// lookupTimeout limits how long a request waits for a list of the replicas, or for their discovery.
// The host cluster gives up on discovery after five seconds.
const lookupTimeout = 2 * time.Second

// Config describes one replica to New.
type Config struct {
	// Client lists and watches the PeerEndpoints in the namespace of Self. A clientset's
	// PeeringV1alpha1().PeerEndpoints(namespace) is one.
	Client heartbeat.ListWatcher
	// Self is the PeerEndpoint that this replica registers. Its spec.apis must list
	// all that it serves under /apis. The other replicas are the peers in its namespace
	// that have all of its labels, so only replicas should be able to write such peers.
	// They are dialled at their first address and their first port.
	Self *v1alpha1.PeerEndpoint

	// CAFile has the CAs that sign the replicas' certificates.
	CAFile string
	// CertFile and KeyFile are this replica's client certificate. It presents that to other
	// replicas both as a client and as a server. Anyone with a certificate from CAFile and the same
	// common name counts as a replica, and may act as any user. All three files are read again when
	// they change.
	CertFile, KeyFile string
}

// Proxy routes requests between the replicas of one API server.
type Proxy struct {
	peers     heartbeat.ListWatcher
	namespace string
	self      string
	selector  labels.Selector
	local     resourceSet

	trust   *trust
	catalog catalog
	metrics proxyMetrics

	// routes is nil until Run has read all the replicas.
	routes atomic.Pointer[routes]
}

// New checks config and reads its files. It contacts nobody.
func New(config Config) (*Proxy, error) {
	switch self := config.Self; {
	case config.Client == nil:
		return nil, errors.New("peerproxy: Client is required")
	case self == nil || self.Namespace == "" || self.Name == "":
		return nil, errors.New("peerproxy: Self needs a namespace and a name")
	case len(self.Labels) == 0:
		return nil, errors.New("peerproxy: Self needs the labels that tell replicas from other peers")
	case len(self.Spec.APIs) == 0 || len(self.Spec.Ports) == 0:
		return nil, errors.New("peerproxy: Self needs spec.apis and a port")
	case config.CAFile == "" || config.CertFile == "" || config.KeyFile == "":
		return nil, errors.New("peerproxy: CAFile, CertFile and KeyFile are all required")
	}
	selector, err := labels.ValidatedSelectorFromSet(config.Self.Labels)
	if err != nil {
		return nil, fmt.Errorf("peerproxy: the labels of Self: %w", err)
	}
	trust, err := newTrust(config.CAFile, config.CertFile, config.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("peerproxy: %w", err)
	}
	return &Proxy{
		peers:     config.Client,
		namespace: config.Self.Namespace,
		self:      config.Self.Name,
		selector:  selector,
		local:     servedBy(config.Self),
		trust:     trust,
		catalog:   catalog{descriptions: descriptions{}},
		metrics:   newMetrics(),
	}, nil
}

// Run watches the other replicas until ctx ends. Call it once. While the PeerEndpoints cannot be
// read, routing uses the last known ones.
func (p *Proxy) Run(ctx context.Context) {
	changed := make(chan struct{}, 1)
	notify := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType:    &v1alpha1.PeerEndpoint{},
		ListerWatcher: listwatch.PeersMatching(p.selector, p.peers.List, p.peers.Watch),
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(any) { notify() },
			UpdateFunc: func(_, _ any) { notify() },
			DeleteFunc: func(any) { notify() },
		},
	})
	go informer.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return
	}
	known := replicaMemory{}
	for {
		var stored []*v1alpha1.PeerEndpoint
		for _, item := range store.List() {
			stored = append(stored, item.(*v1alpha1.PeerEndpoint))
		}
		peers, recheck := known.update(p.inNamespace(stored), time.Now())
		routes := newRoutes(p.self, p.local, peers)
		p.routes.Store(routes)
		p.catalog.prune(routes)
		// Read the replicas' discovery now. By the first discovery request, a replica may be down.
		go p.fillCatalog(ctx, routes)
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-recheck:
		}
	}
}

// HasSynced tells whether Run has read all the replicas once. Until then, each
// request that this replica cannot serve has to list them.
func (p *Proxy) HasSynced() bool { return p.routes.Load() != nil }

// WaitForSync returns nil once HasSynced is true, or an error if ctx ends first.
func (p *Proxy) WaitForSync(ctx context.Context) error {
	if !cache.WaitForCacheSync(ctx.Done(), p.HasSynced) {
		return fmt.Errorf("peerproxy: waiting for the list of replicas: %w", context.Cause(ctx))
	}
	return nil
}

// routesFor returns the cached routes if enough accepts them, and otherwise lists the replicas. A
// cache that has not yet seen a new replica must not cause a 404.
func (p *Proxy) routesFor(ctx context.Context, enough func(*routes) bool) (*routes, error) {
	if cached := p.routes.Load(); cached != nil && enough(cached) {
		return cached, nil
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	list, err := p.peers.List(ctx, metav1.ListOptions{LabelSelector: p.selector.String()})
	if err != nil {
		return nil, fmt.Errorf("cannot tell what the other replicas serve: %w", err)
	}
	var peers []*v1alpha1.PeerEndpoint
	for i := range list.Items {
		peers = append(peers, &list.Items[i])
	}
	return newRoutes(p.self, p.local, p.inNamespace(peers)), nil
}

// inNamespace drops the peers of other namespaces, in case the client lists them all. Other users
// could create those.
func (p *Proxy) inNamespace(peers []*v1alpha1.PeerEndpoint) []*v1alpha1.PeerEndpoint {
	return slices.DeleteFunc(peers, func(peer *v1alpha1.PeerEndpoint) bool { return peer.Namespace != p.namespace })
}
