//go:build !providerless

package aws

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/aws/aws-sdk-go-v2/aws"
	elbv2 "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancingv2"
	elbv2types "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancingv2/types"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Upstream creates a target group for each listener of a network balancer, but later looks the
// groups up by backend port. That causes two bugs, which this file repairs. When several
// groups share a backend port, upstream updates only one of them. And when a listener moves to
// a backend port that already has a group, upstream leaves the listener on its old port.

// listener is a listener of a network balancer, with its target group.
type listener struct {
	arn, groupARN     string
	port, backendPort int32
	healthCheck       healthCheck
}

// healthCheck has the settings that upstream changes without making a new target group.
type healthCheck struct {
	port, path string
	threshold  int32
}

// applyListeners runs apply, and makes sure that each listener sends to its backend port. If
// one does not, or the call removes a listener, it runs apply again.
func (a *account) applyListeners(ctx context.Context, call cloud.Call, apply func() error) (*balancer, []listener, error) {
	if err := apply(); err != nil {
		return nil, nil, err
	}
	applied, err := a.appliedBalancer(ctx, call)
	if err != nil {
		return nil, nil, err
	}
	listeners, missing, err := a.awaitListeners(ctx, applied, call.Service)
	if err != nil || len(missing) == 0 && !removesListener(call) {
		return applied, listeners, err
	}
	for _, l := range stuckListeners(listeners, missing) {
		klog.FromContext(ctx).Info("Replacing a listener that still sends to its old backend port", "port", l.port, "backendPort", l.backendPort)
		if err := a.deleteListener(ctx, applied, l); err != nil {
			return nil, nil, err
		}
	}
	if err := apply(); err != nil {
		return nil, nil, err
	}
	listeners, missing, err = a.awaitListeners(ctx, applied, call.Service)
	if err == nil && len(missing) > 0 {
		err = &provider.RetryError{After: consistencyTimeout, Message: fmt.Sprintf("aws lists no listener on port %d that sends to port %d", missing[0].Port, missing[0].NodePort)}
	}
	return applied, listeners, err
}

// awaitListeners waits for AWS to list a matching listener for each of the Service's ports.
// missing has the ports that still have none, or one with the wrong backend port.
func (a *account) awaitListeners(ctx context.Context, b *balancer, service *corev1.Service) (listeners []listener, missing []corev1.ServicePort, err error) {
	err = pollUntilConsistent(ctx, func() (_ bool, err error) {
		listeners, err = a.listeners(ctx, b)
		missing = slices.DeleteFunc(slices.Clone(service.Spec.Ports), func(want corev1.ServicePort) bool {
			return slices.ContainsFunc(listeners, func(l listener) bool { return l.port == want.Port && l.backendPort == want.NodePort })
		})
		return len(missing) == 0, err
	})
	return listeners, missing, err
}

// stuckListeners returns the listeners that upstream will never move, because another listener
// already uses their new backend port.
func stuckListeners(listeners []listener, missing []corev1.ServicePort) []listener {
	return slices.DeleteFunc(slices.Clone(listeners), func(l listener) bool {
		i := slices.IndexFunc(missing, func(want corev1.ServicePort) bool { return want.Port == l.port })
		return i < 0 || !slices.ContainsFunc(listeners, func(other listener) bool { return other.backendPort == missing[i].NodePort })
	})
}

// deleteListener deletes a listener and its target group. It waits until AWS no longer lists
// the listener, because only then does upstream create a new one.
func (a *account) deleteListener(ctx context.Context, b *balancer, l listener) error {
	if _, err := a.elbv2.DeleteListener(ctx, &elbv2.DeleteListenerInput{ListenerArn: &l.arn}); err != nil {
		return err
	}
	if err := pollUntilConsistent(ctx, func() (bool, error) {
		listeners, err := a.listeners(ctx, b)
		return !slices.ContainsFunc(listeners, func(other listener) bool { return other.arn == l.arn }), err
	}); err != nil {
		return err
	}
	// The group may count as in use for a little longer.
	var groupErr error
	err := pollUntilConsistent(ctx, func() (bool, error) {
		_, groupErr = a.elbv2.DeleteTargetGroup(ctx, &elbv2.DeleteTargetGroupInput{TargetGroupArn: &l.groupARN})
		return groupErr == nil, nil
	})
	if groupErr != nil {
		// Do not fail: the port has no listener, and creating one matters more than the leaked
		// group.
		klog.FromContext(ctx).Error(groupErr, "Failed to delete the target group of a replaced listener; delete it by hand", "targetGroup", l.groupARN)
	}
	return err
}

// removesListener reports whether the call removes a listener. If so, the one target group
// that upstream updated may be the one that it then deleted.
func removesListener(call cloud.Call) bool {
	return call.Previous != nil && slices.ContainsFunc(call.Previous.Listeners, func(was provider.Listener) bool {
		return !slices.ContainsFunc(call.Spec.Listeners, func(now provider.Listener) bool { return now.Port == was.Port })
	})
}

// listeners returns the balancer's listeners, sorted by port. There are at most 50, which fit
// on one page.
func (a *account) listeners(ctx context.Context, b *balancer) ([]listener, error) {
	described, err := a.elbv2.DescribeListeners(ctx, &elbv2.DescribeListenersInput{LoadBalancerArn: &b.arn})
	if err != nil {
		return nil, err
	}
	var listeners []listener
	for _, l := range described.Listeners {
		if len(l.DefaultActions) == 0 || l.DefaultActions[0].TargetGroupArn == nil {
			continue
		}
		groups, err := a.elbv2.DescribeTargetGroups(ctx, &elbv2.DescribeTargetGroupsInput{TargetGroupArns: []string{*l.DefaultActions[0].TargetGroupArn}})
		if _, absent := errors.AsType[*elbv2types.TargetGroupNotFoundException](err); absent {
			// One of the two answers is out of date.
			continue
		}
		if err != nil {
			return nil, err
		}
		for _, group := range groups.TargetGroups {
			listeners = append(listeners, listener{
				arn: aws.ToString(l.ListenerArn), groupARN: aws.ToString(group.TargetGroupArn),
				port: aws.ToInt32(l.Port), backendPort: aws.ToInt32(group.Port),
				healthCheck: healthCheck{
					port: aws.ToString(group.HealthCheckPort), path: aws.ToString(group.HealthCheckPath), threshold: aws.ToInt32(group.HealthyThresholdCount),
				},
			})
		}
	}
	slices.SortFunc(listeners, func(a, b listener) int { return cmp.Compare(a.port, b.port) })
	return listeners, nil
}

// portsOf returns the backend ports that the listeners send traffic or health checks to.
func portsOf(listeners []listener) sets.Set[int32] {
	ports := sets.New[int32]()
	for _, l := range listeners {
		ports.Insert(l.backendPort)
		if port, err := strconv.ParseInt(l.healthCheck.port, 10, 32); err == nil {
			ports.Insert(int32(port))
		}
	}
	return ports
}

// syncTargets gives all target groups that share a backend port the same targets, and returns
// the targets. AWS does not say which group upstream updated, so the targets are the wanted
// instances that are registered in any group.
func (a *account) syncTargets(ctx context.Context, call cloud.Call, listeners []listener) (sets.Set[string], error) {
	wanted, expected := instanceIDs(call.Nodes), expectedTargets(call)
	registered, targets := make([]sets.Set[string], len(listeners)), sets.New[string]()
	if err := pollUntilConsistent(ctx, func() (_ bool, err error) {
		targets.Clear()
		for i, l := range listeners {
			if registered[i], err = a.targets(ctx, l); err != nil {
				return false, err
			}
			targets = targets.Union(registered[i].Intersection(wanted))
		}
		return targets.IsSuperset(expected), nil
	}); err != nil {
		return nil, err
	}
	groupsOnPort := map[int32]int{}
	for _, l := range listeners {
		groupsOnPort[l.backendPort]++
	}
	for i, l := range listeners {
		if groupsOnPort[l.backendPort] == 1 {
			continue
		}
		for chunk := range slices.Chunk(l.targetDescriptions(targets.Difference(registered[i])), idsPerRequest) {
			if _, err := a.elbv2.RegisterTargets(ctx, &elbv2.RegisterTargetsInput{TargetGroupArn: &l.groupARN, Targets: chunk}); err != nil {
				return nil, err
			}
		}
		for chunk := range slices.Chunk(l.targetDescriptions(registered[i].Difference(targets)), idsPerRequest) {
			if _, err := a.elbv2.DeregisterTargets(ctx, &elbv2.DeregisterTargetsInput{TargetGroupArn: &l.groupARN, Targets: chunk}); err != nil {
				return nil, err
			}
		}
	}
	return targets, nil
}

// targets returns the instances in the listener's target group, except those that are being
// deregistered.
func (a *account) targets(ctx context.Context, l listener) (sets.Set[string], error) {
	out, err := a.elbv2.DescribeTargetHealth(ctx, &elbv2.DescribeTargetHealthInput{TargetGroupArn: &l.groupARN})
	if err != nil {
		return nil, err
	}
	ids := sets.New[string]()
	for _, described := range out.TargetHealthDescriptions {
		leaving := described.TargetHealth != nil && described.TargetHealth.Reason == elbv2types.TargetHealthReasonEnumDeregistrationInProgress
		if described.Target != nil && !leaving {
			ids.Insert(aws.ToString(described.Target.Id))
		}
	}
	return ids, nil
}

func (l listener) targetDescriptions(ids sets.Set[string]) []elbv2types.TargetDescription {
	var targets []elbv2types.TargetDescription
	for _, id := range sets.List(ids) {
		targets = append(targets, elbv2types.TargetDescription{Id: &id, Port: &l.backendPort})
	}
	return targets
}
