//go:build !providerless

// Package aws links in k8s.io/cloud-provider-aws, called "upstream" here, and registers a
// cloud.Guard for it. Upstream was written for Services, which never share a node port, but
// bindings often share a backend port. Upstream also reports success for much that it skips,
// and only logs it. So after each call the guard reads the balancer back from AWS, and repairs
// or reports the differences.
package aws

import (
	"context"
	"io"

	corev1 "k8s.io/api/core/v1"
	upstream "k8s.io/cloud-provider-aws/pkg/providers/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func init() {
	cloud.RegisterGuard(upstream.ProviderName, func(ctx context.Context, config io.Reader, resync func(provider.Ref)) (cloud.Guard, error) {
		account, err := openAccount(ctx, config)
		if err != nil {
			return nil, err
		}
		return &guard{account: account, ports: newPortUsers(resync)}, nil
	})
}

type guard struct {
	*account
	ports *portUsers
}

func (g *guard) Apply(ctx context.Context, call cloud.Call, apply func() error) (cloud.Findings, error) {
	if isExternal(call.Service) {
		return cloud.Findings{}, apply()
	}
	existing, err := g.balancer(ctx, call)
	if err != nil {
		return cloud.Findings{}, err
	}
	ranges, err := sourceRangesOf(call.Service)
	if err != nil {
		return cloud.Findings{}, err
	}
	if err := checkSpec(call, ranges, existing); err != nil {
		return cloud.Findings{}, err
	}
	ranges.dropIPv6(call.Service)

	var state *observedState
	if isNetwork(call.Service) {
		state, err = g.applyNetwork(ctx, call, existing, apply)
	} else {
		state, err = g.applyClassic(ctx, call, apply)
	}
	if err != nil {
		return cloud.Findings{}, err
	}
	if state.instances, err = g.instances(ctx, instanceIDs(call.Nodes)); err != nil {
		return cloud.Findings{}, err
	}
	return cloud.Findings{Unused: g.unusedNodes(call, state), Problems: g.problems(call, ranges, state)}, nil
}

func (g *guard) applyClassic(ctx context.Context, call cloud.Call, apply func() error) (*observedState, error) {
	if err := apply(); err != nil {
		return nil, err
	}
	state, expected := &observedState{}, expectedTargets(call)
	return state, pollUntilConsistent(ctx, func() (_ bool, err error) {
		if state.balancer, err = g.appliedBalancer(ctx, call); err != nil {
			return false, err
		}
		state.targets = state.balancer.classicTargets
		return state.targets.IsSuperset(expected), nil
	})
}

func (g *guard) applyNetwork(ctx context.Context, call cloud.Call, existing *balancer, apply func() error) (*observedState, error) {
	g.ports.add(call.Ref, backendPorts(call.Service)...)
	before, err := g.rules(ctx, existing)
	if err != nil {
		return nil, err
	}
	defer g.recheckRules(ctx, call, existing, before)
	state := &observedState{}
	if state.balancer, state.listeners, err = g.applyListeners(ctx, call, apply); err == nil {
		state.rules, err = g.rules(ctx, state.balancer)
	}
	if err != nil {
		// A call that fails may still have removed rules.
		g.resyncIfRulesChanged(ctx, call, existing, before)
		return nil, err
	}
	g.ports.resyncOthers(call.Ref, changedPorts(call.CloudName, before, state.rules))
	g.ports.set(call.Ref, portsOf(state.listeners))
	state.targets, err = g.syncTargets(ctx, call, state.listeners)
	return state, err
}

func (g *guard) Delete(ctx context.Context, call cloud.Call, remove func() error) error {
	if !isNetwork(call.Service) {
		return remove()
	}
	existing, err := g.balancer(ctx, call)
	if err != nil {
		return err
	}
	before, err := g.rules(ctx, existing)
	if err != nil {
		return err
	}
	g.ports.forget(call.Ref)
	// After it removes the rules, upstream may wait minutes to delete the balancer's
	// own security group. The other balancers must not wait for that.
	stop := g.pollRules(ctx, call, existing, before)
	defer func() {
		stop()
		g.resyncIfRulesChanged(ctx, call, existing, before)
		g.recheckRules(ctx, call, existing, before)
	}()
	return remove()
}

func isNetwork(service *corev1.Service) bool {
	return service.Annotations[upstream.ServiceAnnotationLoadBalancerType] == "nlb"
}

// isExternal reports whether upstream leaves the balancer to another controller.
func isExternal(service *corev1.Service) bool {
	kind := service.Annotations[upstream.ServiceAnnotationLoadBalancerType]
	return kind == "external" || kind == "nlb-ip"
}

func backendPorts(service *corev1.Service) []int32 {
	var ports []int32
	for _, port := range service.Spec.Ports {
		ports = append(ports, port.NodePort)
	}
	return ports
}
