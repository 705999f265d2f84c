//go:build !providerless

package aws

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	ec2types "github.com/aws/aws-sdk-go-v2/service/ec2/types"
	elb "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancing"
	elbtypes "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancing/types"
	elbv2 "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancingv2"
	elbv2types "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancingv2/types"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	upstream "k8s.io/cloud-provider-aws/pkg/providers/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// idsPerRequest keeps a request within the limits of both EC2 and Elastic Load Balancing.
const idsPerRequest = 100

const (
	schemeInternal = string(elbv2types.LoadBalancerSchemeEnumInternal)
	schemePublic   = string(elbv2types.LoadBalancerSchemeEnumInternetFacing)
)

// balancer is a network or classic balancer as AWS describes it.
type balancer struct {
	scheme string

	// These are set only for a network balancer.
	arn, vpc         string
	zones            []string
	hasSecurityGroup bool

	classicTargets sets.Set[string]
}

// balancer reads the call's balancer from AWS. It returns nil if there is none.
func (a *account) balancer(ctx context.Context, call cloud.Call) (*balancer, error) {
	if isNetwork(call.Service) {
		return a.networkBalancer(ctx, call.CloudName)
	}
	return a.classicBalancer(ctx, call.CloudName)
}

// appliedBalancer reads the balancer after a successful call. AWS may take a moment to list a
// new balancer, so a missing one is a RetryError.
func (a *account) appliedBalancer(ctx context.Context, call cloud.Call) (*balancer, error) {
	found, err := a.balancer(ctx, call)
	if err == nil && found == nil {
		err = &provider.RetryError{After: time.Second, Message: "aws does not list the new balancer yet"}
	}
	return found, err
}

func (a *account) networkBalancer(ctx context.Context, name string) (*balancer, error) {
	out, err := a.elbv2.DescribeLoadBalancers(ctx, &elbv2.DescribeLoadBalancersInput{Names: []string{name}})
	if _, absent := errors.AsType[*elbv2types.LoadBalancerNotFoundException](err); absent {
		return nil, nil
	}
	if err != nil || len(out.LoadBalancers) == 0 {
		return nil, err
	}
	described := out.LoadBalancers[0]
	found := &balancer{
		scheme:           cmp.Or(string(described.Scheme), schemePublic),
		arn:              aws.ToString(described.LoadBalancerArn),
		vpc:              aws.ToString(described.VpcId),
		hasSecurityGroup: len(described.SecurityGroups) > 0,
	}
	for _, zone := range described.AvailabilityZones {
		found.zones = append(found.zones, aws.ToString(zone.ZoneName))
	}
	slices.Sort(found.zones)
	return found, nil
}

func (a *account) classicBalancer(ctx context.Context, name string) (*balancer, error) {
	out, err := a.elb.DescribeLoadBalancers(ctx, &elb.DescribeLoadBalancersInput{LoadBalancerNames: []string{name}})
	if _, absent := errors.AsType[*elbtypes.AccessPointNotFoundException](err); absent {
		return nil, nil
	}
	if err != nil || len(out.LoadBalancerDescriptions) == 0 {
		return nil, err
	}
	described := out.LoadBalancerDescriptions[0]
	found := &balancer{scheme: cmp.Or(aws.ToString(described.Scheme), schemePublic), classicTargets: sets.New[string]()}
	for _, target := range described.Instances {
		found.classicTargets.Insert(aws.ToString(target.InstanceId))
	}
	return found, nil
}

type instance struct {
	zone           string
	securityGroups []string
}

// instances describes the instances with these IDs. It leaves out those that do not exist.
func (a *account) instances(ctx context.Context, ids sets.Set[string]) (map[string]instance, error) {
	found := map[string]instance{}
	for chunk := range slices.Chunk(sets.List(ids), idsPerRequest) {
		// Unlike InstanceIds, a filter does not fail on an unknown ID.
		pages := ec2.NewDescribeInstancesPaginator(a.ec2, &ec2.DescribeInstancesInput{
			Filters: []ec2types.Filter{{Name: new("instance-id"), Values: chunk}},
		})
		for pages.HasMorePages() {
			page, err := pages.NextPage(ctx)
			if err != nil {
				return nil, err
			}
			for _, reservation := range page.Reservations {
				for i := range reservation.Instances {
					found[aws.ToString(reservation.Instances[i].InstanceId)] = instanceOf(&reservation.Instances[i])
				}
			}
		}
	}
	return found, nil
}

func instanceOf(described *ec2types.Instance) instance {
	var i instance
	if described.Placement != nil {
		i.zone = aws.ToString(described.Placement.AvailabilityZone)
	}
	for _, group := range described.SecurityGroups {
		i.securityGroups = append(i.securityGroups, aws.ToString(group.GroupId))
	}
	return i
}

func instanceID(node *corev1.Node) (string, error) {
	id, err := upstream.KubernetesInstanceID(node.Spec.ProviderID).MapToAWSInstanceID()
	if err != nil {
		return "", fmt.Errorf("the provider ID %q is not of the form aws:///ZONE/INSTANCE-ID", node.Spec.ProviderID)
	}
	return string(id), nil
}

// instanceIDs leaves out the nodes whose provider ID is malformed, as upstream does.
func instanceIDs(nodes []*corev1.Node) sets.Set[string] {
	ids := sets.New[string]()
	for _, node := range nodes {
		if id, err := instanceID(node); err == nil {
			ids.Insert(id)
		}
	}
	return ids
}
