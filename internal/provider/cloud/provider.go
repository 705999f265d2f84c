// Package cloud adapts any k8s.io/cloud-provider implementation to the provider
// contract. The cloud sees a balancer as a Service, and its backends as Nodes.
package cloud

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	cloudprovider "k8s.io/cloud-provider"
	"k8s.io/cloud-provider/api"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// ReasonImplementedElsewhere is why a binding is not Accepted when the cloud
// leaves its balancer to another controller.
const ReasonImplementedElsewhere = "ImplementedElsewhere"

// Provider runs load balancers in one cloud, and answers for its instances.
type Provider struct {
	name        string
	clusterName string
	traits      traits
	host        *host
	session     *session
	throttle    *throttle
	nodeSets    *nodeSets
	memory      memory
	stop        context.CancelFunc
}

var _ provider.Provider = (*Provider)(nil)

// New fails if the cloud is unknown, its file is unreadable or it has no load
// balancers. A cloud that cannot be set up for another reason may only be out of
// reach, so that is retried in the background and fails calls meanwhile.
func New(config Config, cluster Cluster) (*Provider, error) {
	if errs := config.Validate(field.NewPath("cloud")); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	ctx, stop := context.WithCancel(context.Background())
	host, err := newHost(cluster.Host, ctx.Done())
	if err != nil {
		stop()
		return nil, err
	}
	session, err := openSession(ctx, config, host)
	if err != nil {
		stop()
		return nil, err
	}
	traits := traitsOf(config.Name)
	traits.needsProviderID = traits.needsProviderID || config.RequireProviderID
	return &Provider{
		name:        config.Name,
		clusterName: cluster.Name,
		traits:      traits,
		host:        host,
		session:     session,
		throttle:    newThrottle(cmp.Or(config.Concurrency, defaultConcurrency), config.CallsPerSecond, config.Burst),
		nodeSets:    newNodeSets(host, traits),
		stop:        stop,
	}, nil
}

// Close stops whatever the cloud runs in the background. Balancers stay.
func (p *Provider) Close() error {
	p.stop()
	p.host.informers.Shutdown()
	return nil
}

// Check refuses the settings that a Service cannot express, or the cloud is known to lack.
func (p *Provider) Check(_ context.Context, spec provider.Spec) error {
	var setting string
	switch {
	case spec.Algorithm != "":
		setting = "algorithm"
	case spec.ProxyProtocol != nil && *spec.ProxyProtocol:
		setting = "proxyProtocol"
	case spec.HealthCheck != nil:
		setting = "healthCheck"
	case spec.IdleTimeoutSeconds != nil:
		setting = "idleTimeoutSeconds"
	case len(spec.Addresses) > 1:
		return provider.Unsupported("spec.addresses: a cloud takes at most one address")
	default:
		return p.traits.check(spec)
	}
	return provider.Unsupported("spec.%s cannot be passed to a cloud; if %s has an annotation for it, put that in spec.parameters", setting, p.name)
}

// Get asks the cloud for the balancer.
func (p *Provider) Get(ctx context.Context, balancer provider.Balancer) (provider.Status, error) {
	cloud, err := p.session.get(ctx)
	if err != nil {
		return provider.Status{}, err
	}
	service, err := p.service(ctx, balancer, nil)
	if err != nil {
		return provider.Status{}, err
	}
	var status *corev1.LoadBalancerStatus
	var exists bool
	err = p.throttle.do(ctx, func() (err error) {
		status, exists, err = cloud.balancers.GetLoadBalancer(ctx, p.clusterName, service)
		return err
	})
	switch {
	case errors.Is(err, cloudprovider.ImplementedElsewhere), err == nil && !exists:
		return provider.Status{}, provider.ErrNotFound
	case err != nil:
		return provider.Status{}, translate("get", err)
	}
	return provider.Status{Name: cloud.balancers.GetLoadBalancerName(ctx, p.clusterName, service), Ingress: ingressOf(status)}, nil
}

// Ensure makes the least call that will do: none if the cloud's view is
// unchanged, UpdateLoadBalancer if only the nodes differ, else EnsureLoadBalancer.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	if err := p.Check(ctx, request.Spec); err != nil {
		return provider.Status{}, err
	}
	if request.Previous != nil {
		if err := p.traits.checkChange(*request.Previous, request.Spec); err != nil {
			return provider.Status{}, err
		}
	}
	if request.PreserveBackends {
		// A cloud neither tells its backends nor takes a spec without them, so
		// the only way to keep them is to leave the balancer alone.
		if status, err := p.Get(ctx, request.Balancer); !errors.Is(err, provider.ErrNotFound) {
			return status, err
		}
	}
	cloud, err := p.session.get(ctx)
	if err != nil {
		return provider.Status{}, err
	}
	all, err := p.nodeSets.get(ctx, request.Backends)
	if err != nil {
		return provider.Status{}, err
	}
	held := p.memory.of(provider.TermFrom(ctx), request.ID)
	ports, set := choosePorts(request.Spec, request.Backends, all, held.ports)

	switch {
	case request.Resync || !held.holds(request.Spec, ports):
		err = p.ensure(ctx, cloud, request.Balancer, ports, set, held)
	case held.nodes != set.digest:
		err = p.update(ctx, cloud, request.Balancer, set, held)
	}
	if err != nil {
		return provider.Status{}, err
	}
	return provider.Status{Name: held.name, Ingress: ingressOf(held.status), Skipped: set.skipped, Degraded: set.degraded}, nil
}

func (p *Provider) ensure(ctx context.Context, cloud *connection, balancer provider.Balancer, ports []int32, set *nodeSet, held *record) error {
	service, err := p.service(ctx, balancer, ports)
	if err != nil {
		return err
	}
	held.fillStatus(service)
	// A call that fails may have done any part of its work.
	held.spec = nil
	name := cloud.balancers.GetLoadBalancerName(ctx, p.clusterName, service)
	var status *corev1.LoadBalancerStatus
	err = p.throttle.do(ctx, func() (err error) {
		status, err = cloud.balancers.EnsureLoadBalancer(ctx, p.clusterName, service, slices.Clone(set.nodes))
		return err
	})
	switch {
	case errors.Is(err, cloudprovider.ImplementedElsewhere):
		return &provider.RefusedError{
			Reason:  ReasonImplementedElsewhere,
			Message: fmt.Sprintf("%s leaves a balancer with these parameters to another controller", p.name),
		}
	case err != nil:
		return translate("ensure", err)
	case status == nil:
		return errors.New("ensure load balancer: the cloud returned neither a status nor an error")
	}
	*held = record{spec: &balancer.Spec, ports: ports, nodes: set.digest, name: name, status: status.DeepCopy()}
	return nil
}

func (p *Provider) update(ctx context.Context, cloud *connection, balancer provider.Balancer, set *nodeSet, held *record) error {
	service, err := p.service(ctx, balancer, held.ports)
	if err != nil {
		return err
	}
	held.fillStatus(service)
	spec := held.spec
	held.spec, held.nodes = nil, digest{}
	err = p.throttle.do(ctx, func() error {
		return cloud.balancers.UpdateLoadBalancer(ctx, p.clusterName, service, slices.Clone(set.nodes))
	})
	if err == nil || errors.Is(err, cloudprovider.ImplementedElsewhere) {
		held.spec, held.nodes = spec, set.digest
		return nil
	}
	err = translate("update", err)
	// After any other failure the balancer may be gone, which only an ensure repairs.
	if _, pending := errors.AsType[*provider.RetryError](err); pending {
		held.spec = spec
	}
	return err
}

// Delete does not ask first whether the balancer exists: parts of it may, though
// the cloud says no.
func (p *Provider) Delete(ctx context.Context, balancer provider.Balancer) error {
	cloud, err := p.session.get(ctx)
	if err != nil {
		return err
	}
	service, err := p.service(ctx, balancer, nil)
	if err != nil {
		return err
	}
	held := p.memory.of(provider.TermFrom(ctx), balancer.ID)
	held.fillStatus(service)
	held.spec = nil
	for _, form := range p.traits.forms(service) {
		err := p.throttle.do(ctx, func() error {
			return cloud.balancers.EnsureLoadBalancerDeleted(ctx, p.clusterName, form)
		})
		if err != nil && !errors.Is(err, cloudprovider.ImplementedElsewhere) {
			return translate("delete", err)
		}
	}
	p.memory.forget(balancer.ID)
	return nil
}

func translate(verb string, err error) error {
	if retry, ok := errors.AsType[*api.RetryError](err); ok {
		return &provider.RetryError{After: retry.RetryAfter(), Message: err.Error()}
	}
	return fmt.Errorf("%s load balancer: %w", verb, err)
}
