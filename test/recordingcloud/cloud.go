// Package recordingcloud is a cloud for tests and benchmarks. It keeps its load
// balancers in memory and records every call. Importing it registers the cloud
// provider "recording", whose configuration file holds a Config.
package recordingcloud

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	cloudprovider "k8s.io/cloud-provider"
)

// Verb names a method of the cloud provider interface.
type Verb string

// The methods that reach a Cloud.
const (
	Get      Verb = "Get"
	Ensure   Verb = "Ensure"
	Update   Verb = "Update"
	Delete   Verb = "Delete"
	Describe Verb = "Describe"
)

// Call is a request to the cloud. Describe sets only ProviderID, and the other verbs leave ProviderID empty.
type Call struct {
	Verb       Verb
	Cluster    string
	Service    *corev1.Service
	Nodes      []*corev1.Node
	ProviderID string
}

// reply is the result of a Call. Status or Instance is nil if the balancer or the machine does not exist.
type reply struct {
	Status   *corev1.LoadBalancerStatus
	Instance *Instance
}

// Record describes one call. Failed calls are recorded too.
type Record struct {
	Verb Verb
	// Service is the Service's name, and Nodes the number of Nodes.
	Service string
	Nodes   int
}

// Balancer is a load balancer. As in real clouds, its name follows from the
// Service's UID, and each new one gets a new address.
type Balancer struct {
	Name    string
	Cluster string
	// Service is the Service that was passed to the last Ensure.
	Service *corev1.Service
	Nodes   []*corev1.Node
	Status  corev1.LoadBalancerStatus

	changed time.Time
}

// NodeNames returns the sorted names of the balancer's Nodes.
func (b Balancer) NodeNames() []string {
	var names []string
	for _, node := range b.Nodes {
		names = append(names, node.Name)
	}
	slices.Sort(names)
	return names
}

// Instance is a machine.
type Instance struct {
	Zone, Region, Type string
	Stopped            bool
}

// Cloud is the state of one cloud account.
type Cloud struct {
	mu          sync.Mutex
	balancers   map[string]Balancer
	instances   map[string]Instance
	records     []Record
	lastAddress netip.Addr
	intercept   func(context.Context, Call) error
}

// New returns an empty cloud.
func New() *Cloud {
	return &Cloud{balancers: map[string]Balancer{}, instances: map[string]Instance{}, lastAddress: netip.MustParseAddr("198.18.0.0")}
}

// Intercept runs f, unless nil, before each call. An error from it fails the call.
func (c *Cloud) Intercept(f func(context.Context, Call) error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.intercept = f
}

// SetInstance creates or changes a machine.
func (c *Cloud) SetInstance(providerID string, instance Instance) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.instances[providerID] = instance
}

// Terminate removes a machine.
func (c *Cloud) Terminate(providerID string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.instances, providerID)
}

// Lose removes a balancer without its controller's knowledge, as a deletion in the cloud's console would.
func (c *Cloud) Lose(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.balancers, name)
}

// Balancers returns the balancers, sorted by name.
func (c *Cloud) Balancers() []Balancer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.SortedFunc(maps.Values(c.balancers), func(a, b Balancer) int { return strings.Compare(a.Name, b.Name) })
}

// Records returns the calls so far, in the order in which they began.
func (c *Cloud) Records() []Record {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.records)
}

// do handles one call. Its cost does not depend on the number of Nodes, so that a benchmark measures only the
// caller.
func (c *Cloud) do(ctx context.Context, call Call) (reply, error) {
	record := Record{Verb: call.Verb, Nodes: len(call.Nodes)}
	if call.Service != nil {
		record.Service = call.Service.Name
	}
	c.mu.Lock()
	c.records = append(c.records, record)
	intercept := c.intercept
	c.mu.Unlock()
	if intercept != nil {
		if err := intercept(ctx, call); err != nil {
			return reply{}, err
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if call.Verb == Describe {
		if instance, ok := c.instances[call.ProviderID]; ok {
			return reply{Instance: &instance}, nil
		}
		return reply{}, nil
	}
	name := cloudprovider.DefaultLoadBalancerName(call.Service)
	balancer, exists := c.balancers[name]
	switch {
	case call.Verb == Delete:
		delete(c.balancers, name)
		return reply{}, nil
	case call.Verb == Get && !exists:
		return reply{}, nil
	case call.Verb == Get:
		return reply{Status: balancer.Status.DeepCopy()}, nil
	case call.Verb == Update && !exists:
		return reply{}, fmt.Errorf("there is no load balancer %s", name)
	case call.Verb == Ensure:
		balancer.Name, balancer.Cluster, balancer.Service = name, call.Cluster, call.Service
		if requested := call.Service.Spec.LoadBalancerIP; requested != "" {
			balancer.Status.Ingress = []corev1.LoadBalancerIngress{{IP: requested}}
		} else if !exists {
			c.lastAddress = c.lastAddress.Next()
			balancer.Status.Ingress = []corev1.LoadBalancerIngress{{IP: c.lastAddress.String()}}
		}
	}
	balancer.Nodes, balancer.changed = call.Nodes, time.Now()
	c.balancers[name] = balancer
	return reply{Status: balancer.Status.DeepCopy()}, nil
}
