package peerproxy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// failurePenalty is how long a replica is tried last after it has failed. It saves most requests a
// timeout while a dead replica's lease runs out.
const failurePenalty = 5 * time.Second

// resourceSet is a set of resources, by group and version.
type resourceSet map[schema.GroupVersion]sets.Set[string]

func servedBy(peer *v1alpha1.PeerEndpoint) resourceSet {
	s := resourceSet{}
	for _, api := range peer.Spec.APIs {
		for _, resource := range api.Resources {
			s.add(schema.GroupVersion{Group: api.Group, Version: api.Version}, resource)
		}
	}
	return s
}

func (s resourceSet) add(gv schema.GroupVersion, resource string) {
	if s[gv] == nil {
		s[gv] = sets.New[string]()
	}
	s[gv].Insert(resource)
}

func (s resourceSet) has(gvr schema.GroupVersionResource) bool {
	return s[gvr.GroupVersion()].Has(gvr.Resource)
}

// count counts the resources in a scope.
func (s resourceSet) count(in scope) (n int) {
	for gv, resources := range s {
		if in.covers(gv) {
			n += len(resources)
		}
	}
	return n
}

// scope is what a discovery path is about: one version, one group if Version is
// empty, or all groups if Group is too.
type scope schema.GroupVersion

func (s scope) covers(gv schema.GroupVersion) bool {
	return (s.Group == "" || s.Group == gv.Group) && (s.Version == "" || s.Version == gv.Version)
}

// replica is another replica that is live, and serves something that this one does not.
type replica struct {
	name    string
	address string
	serves  resourceSet
	// revision changes whenever the replica may have begun to serve something else.
	revision string
	failedAt atomic.Pointer[time.Time]
}

func (r *replica) markFailed() { r.failedAt.Store(new(time.Now())) }

func (r *replica) failedRecently() bool {
	failed := r.failedAt.Load()
	return failed != nil && time.Since(*failed) < failurePenalty
}

// routes is a snapshot of what the other replicas serve and this one does not. It is empty while
// all replicas serve the same resources.
type routes struct {
	// remoteOnly is the resources that only other replicas serve, whether or not those are live.
	remoteOnly resourceSet
	live       []*replica
}

func newRoutes(self string, local resourceSet, peers []*v1alpha1.PeerEndpoint) *routes {
	r := &routes{remoteOnly: resourceSet{}}
	for _, peer := range peers {
		// Skip this replica's own PeerEndpoint, which may still describe the process before a
		// restart.
		if peer.Name == self {
			continue
		}
		serves, servesMore := servedBy(peer), false
		for gv, resources := range serves {
			for resource := range resources {
				if gv.Group != "" && !local[gv].Has(resource) {
					r.remoteOnly.add(gv, resource)
					servesMore = true
				}
			}
		}
		address, ok := addressOf(peer)
		if servesMore && ok && meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady) {
			r.live = append(r.live, &replica{name: peer.Name, address: address, serves: serves, revision: revisionOf(peer)})
		}
	}
	return r
}

func addressOf(peer *v1alpha1.PeerEndpoint) (string, bool) {
	if len(peer.Spec.Addresses) == 0 || len(peer.Spec.Ports) == 0 {
		return "", false
	}
	ip, err := netip.ParseAddr(peer.Spec.Addresses[0])
	return netip.AddrPortFrom(ip.Unmap(), uint16(peer.Spec.Ports[0].Port)).String(), err == nil
}

func revisionOf(peer *v1alpha1.PeerEndpoint) string {
	var holder string
	if peer.Status.Lease != nil {
		holder = peer.Status.Lease.Holder
	}
	return fmt.Sprint(peer.Name, " ", peer.UID, " ", peer.Generation, " ", holder)
}

// candidates returns the live replicas that qualify, in the order to try them.
func (r *routes) candidates(qualifies func(resourceSet) bool) []*replica {
	var healthy, failed []*replica
	for _, i := range rand.Perm(len(r.live)) {
		switch replica := r.live[i]; {
		case !qualifies(replica.serves):
		case replica.failedRecently():
			failed = append(failed, replica)
		default:
			healthy = append(healthy, replica)
		}
	}
	return slices.Concat(healthy, failed)
}
