package cloud

import (
	"cmp"
	"context"
	"crypto/sha256"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	nodeSetCacheSize = 64
	// nodeSetLifetime is long enough for one change of backends to reach all balancers, and
	// short enough that a resync gives the cloud the Nodes' current labels.
	nodeSetLifetime = 10 * time.Second
)

// digest is a hash of the Node fields whose change requires UpdateLoadBalancer.
type digest [sha256.Size]byte

// nodeSet is a slice of backends converted to Nodes. Balancers share it, so it must not change
// after finish.
type nodeSet struct {
	// nodes[i] is the Node for backends[i]. Only backends that get new connections are listed.
	nodes    []*corev1.Node
	backends []*provider.Backend
	digest   digest
	skipped  []v1alpha1.SkippedBackend
	degraded string
}

func (s *nodeSet) add(backend *provider.Backend, node *corev1.Node) {
	s.backends, s.nodes = append(s.backends, backend), append(s.nodes, node)
}

// finish computes digest and degraded, once all Nodes have been added.
func (s *nodeSet) finish() *nodeSet {
	var text []byte
	for i, node := range s.nodes {
		text = append(append(text, node.Name...), 0)
		text = append(append(text, node.Spec.ProviderID...), 0)
		text = append(append(text, node.Labels[corev1.LabelTopologyZone]...), 0)
		for _, address := range node.Status.Addresses {
			text = append(append(append(text, address.Type...), address.Address...), 0)
		}
		text = append(text, '\n')
		if s.backends[i].Weight != s.backends[0].Weight {
			s.degraded = "the peers' weights differ, but a cloud gives each backend the same share"
		}
	}
	s.digest = sha256.Sum256(text)
	return s
}

// nodeSetCache converts each slice of backends once, however many balancers share it.
type nodeSetCache struct {
	hostCluster *hostCluster
	traits      traits

	mu     sync.Mutex
	recent *cache.LRUExpireCache
}

// sliceID identifies a slice by its address. The pointer keeps the slice from being garbage
// collected, so no other slice can reuse the address while it is cached.
type sliceID struct {
	first  *provider.Backend
	length int
}

// conversion is a cache entry. Its lock makes concurrent callers wait for one conversion.
type conversion struct {
	mu  sync.Mutex
	set *nodeSet
}

func newNodeSetCache(hostCluster *hostCluster, traits traits) *nodeSetCache {
	return &nodeSetCache{hostCluster: hostCluster, traits: traits, recent: cache.NewLRUExpireCache(nodeSetCacheSize)}
}

func (n *nodeSetCache) get(ctx context.Context, backends []provider.Backend) (*nodeSet, error) {
	if len(backends) == 0 {
		return new(nodeSet).finish(), nil
	}
	entry := n.entry(sliceID{&backends[0], len(backends)})
	entry.mu.Lock()
	defer entry.mu.Unlock()
	var err error
	if entry.set == nil {
		entry.set, err = n.convert(ctx, backends)
	}
	return entry.set, err
}

func (n *nodeSetCache) entry(id sliceID) *conversion {
	n.mu.Lock()
	defer n.mu.Unlock()
	if found, ok := n.recent.Get(id); ok {
		return found.(*conversion)
	}
	entry := &conversion{}
	n.recent.Add(id, entry, nodeSetLifetime)
	return entry
}

func (n *nodeSetCache) convert(ctx context.Context, backends []provider.Backend) (*nodeSet, error) {
	set := &nodeSet{}
	for i := range backends {
		backend := &backends[i]
		if n.traits.needsProviderID && backend.ProviderID == "" {
			set.skipped = append(set.skipped, v1alpha1.SkippedBackend{
				Name: backend.Name, Reason: v1alpha1.ReasonNoProviderID,
				Message: "the cloud targets instances, not addresses: set spec.providerID",
			})
			continue
		}
		if backend.State != provider.BackendReady || backend.Weight == 0 {
			continue
		}
		node, err := n.node(ctx, backend)
		if err != nil {
			return nil, err
		}
		set.add(backend, node)
	}
	return set.finish(), nil
}

// node returns the real Node for a backend that is one, and otherwise builds a Node.
func (n *nodeSetCache) node(ctx context.Context, backend *provider.Backend) (*corev1.Node, error) {
	if backend.Node {
		node, err := n.hostCluster.node(ctx, backend.Name, func(node *corev1.Node) bool { return nodeMatches(node, backend) })
		if node != nil || err != nil {
			return node, err
		}
	}
	return buildNode(backend), nil
}

func nodeMatches(node *corev1.Node, backend *provider.Backend) bool {
	for _, want := range backend.Addresses {
		if !slices.ContainsFunc(node.Status.Addresses, func(address corev1.NodeAddress) bool {
			got, err := netip.ParseAddr(address.Address)
			return err == nil && got.Unmap() == want
		}) {
			return false
		}
	}
	return node.Spec.ProviderID == backend.ProviderID
}

func buildNode(backend *provider.Backend) *corev1.Node {
	// Some clouds find an instance by its Node's name.
	name := cmp.Or(backend.NodeName, backend.Name)
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: cmp.Or(backend.Hostname, name)}},
		Spec:       corev1.NodeSpec{ProviderID: backend.ProviderID},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}
	if backend.Zone != "" {
		node.Labels[corev1.LabelTopologyZone] = backend.Zone
	}
	for _, address := range backend.Addresses {
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: address.String()})
	}
	return node
}
