package cloud

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	cloudprovider "k8s.io/cloud-provider"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Ensure makes the cheapest call that is enough: none if nothing that the cloud sees has
// changed, UpdateLoadBalancer if only the Nodes have, and otherwise EnsureLoadBalancer.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	if err := p.Check(ctx, request.Spec); err != nil {
		return provider.Status{}, err
	}
	if request.Previous != nil {
		if err := p.traits.checkChange(*request.Previous, request.Spec); err != nil {
			return provider.Status{}, err
		}
	}
	state := p.states.get(fencing.TermFrom(ctx), request.ID)
	if request.PreserveBackends && state.nodes == nil {
		// The cloud interface can neither read a balancer's backends nor apply a spec without
		// setting them. So the only way to preserve backends that this term did not set is to
		// leave the balancer alone.
		if status, err := p.Get(ctx, request.Balancer); !errors.Is(err, provider.ErrNotFound) {
			return status, err
		}
	}
	cloud, err := p.connector.get(ctx)
	if err != nil {
		return provider.Status{}, err
	}
	all, err := p.nodeSets.get(ctx, request.Backends)
	if err != nil {
		return provider.Status{}, err
	}
	ports, wanted := choosePorts(request.Spec, request.Backends, all, state.ports)
	set := wanted
	if request.PreserveBackends && state.nodes != nil {
		set = state.nodes
	}

	switch {
	case request.Resync || !state.hasSpec(request.Spec, ports):
		err = p.ensure(ctx, cloud, request, ports, set, state)
	case state.nodesUncertain || state.nodes.digest != set.digest:
		err = p.update(ctx, cloud, request, set, state)
	}
	if err != nil {
		return provider.Status{}, err
	}
	return statusOf(state, wanted), nil
}

func statusOf(state *balancerState, wanted *nodeSet) provider.Status {
	status := provider.Status{Name: state.name, Ingress: ingressOf(state.status), Skipped: slices.Clip(wanted.skipped)}
	for i, node := range wanted.nodes {
		if why, unused := state.findings.Unused[node.Spec.ProviderID]; unused {
			status.Skipped = append(status.Skipped, v1alpha1.SkippedBackend{Name: wanted.backends[i].Name, Reason: ReasonNotInBalancer, Message: why})
		}
	}
	problems := slices.Clip(state.findings.Problems)
	if wanted.degraded != "" {
		problems = append(problems, wanted.degraded)
	}
	status.Degraded = strings.Join(problems, ". ")
	return status
}

func (p *Provider) ensure(ctx context.Context, cloud *connection, request provider.Request, ports []int32, set *nodeSet, state *balancerState) error {
	service, err := p.service(ctx, request.Balancer, ports)
	if err != nil {
		return err
	}
	if service.DeletionTimestamp != nil || service.Spec.Type != corev1.ServiceTypeLoadBalancer {
		// Kubernetes never asks a cloud to ensure such a Service, so clouds do not expect it.
		// The Service controller is about to delete the binding.
		return &provider.RetryError{After: time.Second, Message: "the Service is being deleted, or is no longer of type LoadBalancer"}
	}
	if origin := request.Spec.Service; origin != nil && state.awaitedHash != origin.SpecHash && !matchesOrigin(service, origin) {
		// The Service was edited after this spec was made from it, so a newer spec will
		// probably follow. Wait only once: if the newer spec was refused, this one must still
		// be applied.
		state.awaitedHash = origin.SpecHash
		return &provider.RetryError{After: time.Second, Message: "the Service has changed again"}
	}
	state.fillStatus(service)
	// A failed call may have applied part of the spec, so treat the spec as unknown until the
	// call succeeds.
	state.spec = nil
	name := cloud.balancers.GetLoadBalancerName(ctx, p.clusterName, service)
	var status *corev1.LoadBalancerStatus
	call := Call{Request: request, CloudName: name, Service: service, Nodes: set.nodes, PreviouslyUnused: state.findings.Unused}
	findings, err := p.apply(ctx, cloud, call, func() (err error) {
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
		return providerError("ensure", err)
	case status == nil:
		return errors.New("ensure load balancer: the cloud returned neither a status nor an error")
	}
	*state = balancerState{spec: &request.Spec, ports: ports, nodes: set, name: name, status: status.DeepCopy(), findings: findings, awaitedHash: state.awaitedHash}
	return nil
}

func (p *Provider) update(ctx context.Context, cloud *connection, request provider.Request, set *nodeSet, state *balancerState) error {
	service, err := p.service(ctx, request.Balancer, state.ports)
	if err != nil {
		return err
	}
	state.fillStatus(service)
	spec := state.spec
	state.spec, state.nodesUncertain = nil, true
	call := Call{Request: request, CloudName: state.name, Service: service, Nodes: set.nodes, PreviouslyUnused: state.findings.Unused}
	findings, err := p.apply(ctx, cloud, call, func() error {
		return cloud.balancers.UpdateLoadBalancer(ctx, p.clusterName, service, slices.Clone(set.nodes))
	})
	if err == nil || errors.Is(err, cloudprovider.ImplementedElsewhere) {
		state.spec, state.nodes, state.nodesUncertain, state.findings = spec, set, false, findings
		return nil
	}
	err = providerError("update", err)
	// A pending update is retried as an update. After any other failure the balancer may be
	// gone, so the spec stays unknown and the next call is an ensure.
	if _, pending := errors.AsType[*provider.RetryError](err); pending {
		state.spec = spec
	}
	return err
}

// apply runs a call that changes a balancer. The call is throttled, and wrapped by the cloud's
// Guard.
func (p *Provider) apply(ctx context.Context, cloud *connection, call Call, apply func() error) (Findings, error) {
	return throttled(ctx, p.throttle, func() (Findings, error) { return cloud.guard.Apply(ctx, call, apply) })
}
