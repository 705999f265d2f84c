// Package replicas makes this replica known to the others, and routes to them the
// requests for resources that it does not serve.
package replicas

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/listwatch"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/pkg/peerproxy"
)

const (
	leaseSeconds = 15
	// lingerSeconds is how long the PeerEndpoint of a stopped replica is kept, so that
	// a resource which only it served answers 503 and not 404 while it restarts, and so that
	// machines keep its URL.
	lingerSeconds = 3600
)

var selector = labels.SelectorFromSet(labels.Set{v1alpha1.LabelRole: v1alpha1.RolePeerAPIServer})

// Replica is this replica's side of the mixed version proxy.
type Replica struct {
	Proxy        *peerproxy.Proxy
	JoinURLs     *JoinURLs
	registration *heartbeat.Heartbeat
	peers        heartbeat.ListWatcher
	name         string
	// records has the PeerEndpoints of all replicas. It is nil until WatchOthers has listed them.
	records atomic.Pointer[[]v1alpha1.PeerEndpoint]
}

// New makes no request. client is the loopback client.
func New(config *options.Config, cas pki.Set, client clientset.Interface) (*Replica, error) {
	peers, files := client.PeeringV1alpha1().PeerEndpoints(options.SystemNamespace), config.PeerProxy
	proxy, proxyErr := peerproxy.New(peerproxy.Config{Client: peers, Self: self(config), CAFile: files.CAFile, CertFile: files.CertFile, KeyFile: files.KeyFile})
	record := self(config)
	metav1.SetMetaDataAnnotation(&record.ObjectMeta, settingsAnnotation, fingerprint(config, cas).String())
	registration, err := heartbeat.New(heartbeat.Config{Client: peers, Peer: record, Registration: heartbeat.Replace})
	return &Replica{Proxy: proxy, JoinURLs: NewJoinURLs(config), registration: registration, peers: peers, name: self(config).Name}, errors.Join(proxyErr, err)
}

// Register creates this replica's PeerEndpoint, and renews its lease until ctx ends.
func (r *Replica) Register(ctx context.Context) {
	if err := r.registration.Run(ctx); err != nil {
		klog.FromContext(ctx).Error(err, "This replica is no longer registered; do two have the same --peer-advertise-ip and port?")
	}
}

// Others lists the other replicas' PeerEndpoints, with a consistent read. It leaves out this
// replica's own, which describes the previous process at this address until Register has the lease.
func (r *Replica) Others(ctx context.Context) ([]v1alpha1.PeerEndpoint, error) {
	list, err := r.peers.List(ctx, metav1.ListOptions{LabelSelector: selector.String()})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(list.Items, func(peer v1alpha1.PeerEndpoint) bool { return peer.Name == r.name }), nil
}

// WatchOthers calls changed with the other replicas' PeerEndpoints, at first and after each change, until ctx ends.
func (r *Replica) WatchOthers(ctx context.Context, changed func([]v1alpha1.PeerEndpoint)) {
	wake := make(chan struct{}, 1)
	notify := func() {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType:    &v1alpha1.PeerEndpoint{},
		ListerWatcher: listwatch.PeersMatching(selector, r.peers.List, r.peers.Watch),
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: func(any) { notify() }, UpdateFunc: func(_, _ any) { notify() }, DeleteFunc: func(any) { notify() }},
	})
	go informer.RunWithContext(ctx)
	for cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		var records []v1alpha1.PeerEndpoint
		for _, item := range store.List() {
			records = append(records, *item.(*v1alpha1.PeerEndpoint))
		}
		r.records.Store(&records)
		changed(slices.DeleteFunc(slices.Clone(records), func(peer v1alpha1.PeerEndpoint) bool { return peer.Name == r.name }))
		select {
		case <-wake:
		case <-ctx.Done():
			return
		}
	}
}

// Records returns the PeerEndpoints of all replicas, as last seen. The caller must not change them.
func (r *Replica) Records() []v1alpha1.PeerEndpoint { return ptr.Deref(r.records.Load(), nil) }

// CheckSynced is a readiness check, which fails until Proxy and JoinURLs know the other replicas.
func (r *Replica) CheckSynced(*http.Request) error {
	if !r.Proxy.HasSynced() || r.JoinURLs.Complete() == nil {
		return errors.New("the other replicas have yet to be listed")
	}
	return nil
}

// self is this replica's PeerEndpoint. It is named after its address, which is
// unique among replicas and the same after a restart.
func self(config *options.Config) *v1alpha1.PeerEndpoint {
	ip, port := config.PeerAdvertiseIP, config.PeerAdvertisePort
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: options.SystemNamespace,
			Name:      join.ReplicaPrefix + strings.NewReplacer(".", "-", ":", "-").Replace(ip.String()) + "-" + strconv.Itoa(port),
			Labels:    map[string]string{v1alpha1.LabelRole: v1alpha1.RolePeerAPIServer},
		},
		Spec: v1alpha1.PeerEndpointSpec{
			Addresses: []string{ip.String()},
			Ports:     []v1alpha1.PeerPort{{Name: "https", Port: int32(port), Protocol: v1alpha1.ProtocolTCP}},
			Version:   version.String(),
			APIs:      []v1alpha1.PeerAPI{{Group: v1alpha1.GroupName, Version: v1alpha1.SchemeGroupVersion.Version, Resources: config.Resources}},
			Lease: &v1alpha1.LeasePolicy{
				DurationSeconds:           leaseSeconds,
				DeleteAfterExpirySeconds:  new(int32(lingerSeconds)),
				DeleteAfterReleaseSeconds: new(int32(lingerSeconds)),
			},
		},
	}
}
