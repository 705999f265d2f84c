package cloud

import (
	"reflect"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// balancerState is what was last sent to the cloud for one balancer, and the result. It needs
// no lock, because calls for one balancer are never concurrent.
type balancerState struct {
	// spec is nil unless the cloud is known to have applied it. ports has the backend port of
	// each of its listeners.
	spec  *provider.Spec
	ports []int32
	// nodes is the last set that the cloud accepted. nodesUncertain means that an update has
	// failed since, so the cloud may have another set.
	nodes          *nodeSet
	nodesUncertain bool
	name           string
	status         *corev1.LoadBalancerStatus
	// findings are from the last call that succeeded.
	findings Findings
	// awaitedHash is the SpecHash of the last outdated spec that ensure has already delayed
	// once.
	awaitedHash string
}

func (s *balancerState) hasSpec(spec provider.Spec, ports []int32) bool {
	return s.spec != nil && slices.Equal(s.ports, ports) && reflect.DeepEqual(s.spec, &spec)
}

// fillStatus copies the last known status into the Service, because some clouds use the status
// to find or check the balancer.
func (s *balancerState) fillStatus(service *corev1.Service) {
	if s.status != nil {
		s.status.DeepCopyInto(&service.Status.LoadBalancer)
	}
}

// stateStore keeps each balancer's state for one term. It starts empty in a new term, because
// another leader may have changed any balancer in between.
type stateStore struct {
	mu   sync.Mutex
	term int64
	byID map[string]*balancerState
}

func (s *stateStore) get(term int64, id string) *balancerState {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID == nil || term != s.term {
		s.term, s.byID = term, map[string]*balancerState{}
	}
	if s.byID[id] == nil {
		s.byID[id] = &balancerState{}
	}
	return s.byID[id]
}

func (s *stateStore) forget(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.byID, id)
}
