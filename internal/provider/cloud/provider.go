// Package cloud adapts any k8s.io/cloud-provider implementation to the provider
// contract. The cloud sees a balancer as a Service, and its backends as Nodes.
package cloud

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	cloudprovider "k8s.io/cloud-provider"
	"k8s.io/cloud-provider/api"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// ReasonImplementedElsewhere is the reason for Accepted=False when the cloud leaves the
// binding's balancer to another controller.
const ReasonImplementedElsewhere = "ImplementedElsewhere"

// Provider runs load balancers in one cloud, and looks up that cloud's instances.
type Provider struct {
	name        string
	clusterName string
	traits      traits
	hostCluster *hostCluster
	connector   *connector
	throttle    *throttle
	nodeSets    *nodeSetCache
	states      stateStore
	stop        context.CancelFunc
	changed     atomic.Pointer[func(provider.Ref)]
}

var _ provider.Provider = (*Provider)(nil)

// New fails if the cloud is unknown, its configuration file is unreadable, or it does not
// support load balancers. Any other setup failure may be a temporary outage, so setup is
// retried in the background and calls fail until it succeeds.
func New(config Config, cluster Cluster) (*Provider, error) {
	if errs := config.Validate(field.NewPath("cloud")); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	ctx, stop := context.WithCancel(context.Background())
	hostCluster, err := newHostCluster(cluster.HostCluster, ctx.Done())
	if err != nil {
		stop()
		return nil, err
	}
	traits := traitsOf(config.Name)
	traits.needsProviderID = traits.needsProviderID || config.RequireProviderID
	p := &Provider{
		name:        config.Name,
		clusterName: cluster.Name,
		traits:      traits,
		hostCluster: hostCluster,
		throttle:    newThrottle(cmp.Or(config.Concurrency, defaultConcurrency), config.CallsPerSecond, config.Burst),
		nodeSets:    newNodeSetCache(hostCluster, traits),
		stop:        stop,
	}
	if p.connector, err = startConnector(ctx, config, hostCluster, p.resync); err != nil {
		stop()
		return nil, err
	}
	return p, nil
}

// Close stops whatever the cloud runs in the background. It deletes no balancer.
func (p *Provider) Close() error {
	p.stop()
	p.hostCluster.informers.Shutdown()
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
	case spec.BackupSelector != nil:
		setting = "backupSelector"
	case spec.MaxConnectionsPerBackend != nil:
		setting = "maxConnectionsPerBackend"
	case len(spec.Addresses) > 1:
		return provider.Unsupported("spec.addresses: a cloud takes at most one address")
	default:
		return p.traits.check(spec)
	}
	return provider.Unsupported("spec.%s cannot be passed to a cloud; if %s has an annotation for it, put that in spec.parameters", setting, p.name)
}

// Get asks the cloud for the balancer.
func (p *Provider) Get(ctx context.Context, balancer provider.Balancer) (provider.Status, error) {
	cloud, err := p.connector.get(ctx)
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
		return provider.Status{}, providerError("get", err)
	}
	return provider.Status{Name: cloud.balancers.GetLoadBalancerName(ctx, p.clusterName, service), Ingress: ingressOf(status)}, nil
}

// Delete does not check first whether the balancer exists, because parts of it may remain even
// when GetLoadBalancer finds nothing.
func (p *Provider) Delete(ctx context.Context, balancer provider.Balancer) error {
	cloud, err := p.connector.get(ctx)
	if err != nil {
		return err
	}
	service, err := p.service(ctx, balancer, nil)
	if err != nil {
		return err
	}
	state := p.states.get(fencing.TermFrom(ctx), balancer.ID)
	state.fillStatus(service)
	state.spec = nil
	for _, variant := range p.traits.servicesToDelete(service) {
		call := Call{
			Request:   provider.Request{Balancer: balancer},
			CloudName: cloud.balancers.GetLoadBalancerName(ctx, p.clusterName, variant),
			Service:   variant,
		}
		err := p.throttle.do(ctx, func() error {
			return cloud.guard.Delete(ctx, call, func() error {
				return cloud.balancers.EnsureLoadBalancerDeleted(ctx, p.clusterName, variant)
			})
		})
		if err != nil && !errors.Is(err, cloudprovider.ImplementedElsewhere) {
			return providerError("delete", err)
		}
	}
	p.states.forget(balancer.ID)
	return nil
}

// providerError converts a cloud's error to the provider contract.
func providerError(verb string, err error) error {
	if retry, ok := errors.AsType[*api.RetryError](err); ok {
		return &provider.RetryError{After: retry.RetryAfter(), Message: err.Error()}
	}
	return fmt.Errorf("%s load balancer: %w", verb, err)
}
