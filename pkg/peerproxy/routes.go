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

// suspicion is how long a replica that has failed is tried last. It spares most
// requests the timeout while a dead replica's lease runs out.
const suspicion = 5 * time.Second

// served is a set of resources, by group and version.
type served map[schema.GroupVersion]sets.Set[string]

func servedBy(peer *v1alpha1.PeerEndpoint) served {
	s := served{}
	for _, api := range peer.Spec.APIs {
		for _, resource := range api.Resources {
			s.add(schema.GroupVersion{Group: api.Group, Version: api.Version}, resource)
		}
	}
	return s
}

func (s served) add(gv schema.GroupVersion, resource string) {
	if s[gv] == nil {
		s[gv] = sets.New[string]()
	}
	s[gv].Insert(resource)
}

func (s served) has(gvr schema.GroupVersionResource) bool {
	return s[gvr.GroupVersion()].Has(gvr.Resource)
}

// count counts the resources in a scope.
func (s served) count(in scope) (n int) {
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
	serves  served
	// revision changes whenever what it serves may have.
	revision string
	failed   atomic.Pointer[time.Time]
}

func (r *replica) markFailed() { r.failed.Store(new(time.Now())) }

func (r *replica) suspect() bool {
	failed := r.failed.Load()
	return failed != nil && time.Since(*failed) < suspicion
}

// routes is a snapshot of what the other replicas add to this one. While all serve
// the same, it is empty.
type routes struct {
	// foreign is what only others serve, whether or not they are live.
	foreign served
	live    []*replica
}

func newRoutes(self string, local served, peers []*v1alpha1.PeerEndpoint) *routes {
	r := &routes{foreign: served{}}
	for _, peer := range peers {
		// Our own record may still be that of the process before this one.
		if peer.Name == self {
			continue
		}
		serves, adds := servedBy(peer), false
		for gv, resources := range serves {
			for resource := range resources {
				if gv.Group != "" && !local[gv].Has(resource) {
					r.foreign.add(gv, resource)
					adds = true
				}
			}
		}
		address, ok := addressOf(peer)
		if adds && ok && meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady) {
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
func (r *routes) candidates(qualifies func(served) bool) []*replica {
	var sound, suspects []*replica
	for _, i := range rand.Perm(len(r.live)) {
		switch replica := r.live[i]; {
		case !qualifies(replica.serves):
		case replica.suspect():
			suspects = append(suspects, replica)
		default:
			sound = append(sound, replica)
		}
	}
	return slices.Concat(sound, suspects)
}
