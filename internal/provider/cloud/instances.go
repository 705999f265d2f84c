package cloud

import (
	"context"
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	cloudprovider "k8s.io/cloud-provider"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Owns tells whether a provider ID could be of this cloud. To ask about another
// cloud's would be to hear that it does not exist.
func (p *Provider) Owns(providerID string) bool {
	scheme, _, found := strings.Cut(providerID, "://")
	return !found || scheme == p.name
}

// InstanceGone tells whether the cloud says that an instance is stopped or does
// not exist. A cloud that knows no instances gives errors.ErrUnsupported.
func (p *Provider) InstanceGone(ctx context.Context, providerID string) (bool, error) {
	instances, err := p.instances(ctx)
	if err != nil {
		return false, err
	}
	node := &corev1.Node{Spec: corev1.NodeSpec{ProviderID: providerID}}
	var exists, stopped bool
	err = p.throttle.do(ctx, func() (err error) {
		exists, err = instances.InstanceExists(ctx, node)
		return err
	})
	switch {
	case errors.Is(err, cloudprovider.NotImplemented):
	case errors.Is(err, cloudprovider.InstanceNotFound), err == nil && !exists:
		return true, nil
	case err != nil:
		return false, err
	}
	err = p.throttle.do(ctx, func() (err error) {
		stopped, err = instances.InstanceShutdown(ctx, node)
		return err
	})
	if errors.Is(err, cloudprovider.NotImplemented) {
		return false, nil
	}
	return stopped && err == nil, err
}

// DescribeInstance returns an instance's zone, region and type.
func (p *Provider) DescribeInstance(ctx context.Context, providerID string) (v1alpha1.InstanceStatus, error) {
	instances, err := p.instances(ctx)
	if err != nil {
		return v1alpha1.InstanceStatus{}, err
	}
	var metadata *cloudprovider.InstanceMetadata
	err = p.throttle.do(ctx, func() (err error) {
		metadata, err = instances.InstanceMetadata(ctx, &corev1.Node{Spec: corev1.NodeSpec{ProviderID: providerID}})
		return err
	})
	if err != nil || metadata == nil {
		return v1alpha1.InstanceStatus{}, ignoreNotImplemented(err)
	}
	return v1alpha1.InstanceStatus{Zone: metadata.Zone, Region: metadata.Region, Type: metadata.InstanceType}, nil
}

func (p *Provider) instances(ctx context.Context) (cloudprovider.InstancesV2, error) {
	cloud, err := p.session.get(ctx)
	if err != nil {
		return nil, err
	}
	if instances, ok := cloud.InstancesV2(); ok {
		return instances, nil
	}
	if instances, ok := cloud.Instances(); ok {
		return instancesV1{cloud: cloud, instances: instances}, nil
	}
	return nil, errors.ErrUnsupported
}

// instancesV1 presents the older instance interface as the newer.
type instancesV1 struct {
	cloud     cloudprovider.Interface
	instances cloudprovider.Instances
}

func (v instancesV1) InstanceExists(ctx context.Context, node *corev1.Node) (bool, error) {
	return v.instances.InstanceExistsByProviderID(ctx, node.Spec.ProviderID)
}

func (v instancesV1) InstanceShutdown(ctx context.Context, node *corev1.Node) (bool, error) {
	return v.instances.InstanceShutdownByProviderID(ctx, node.Spec.ProviderID)
}

func (v instancesV1) InstanceMetadata(ctx context.Context, node *corev1.Node) (*cloudprovider.InstanceMetadata, error) {
	kind, err := v.instances.InstanceTypeByProviderID(ctx, node.Spec.ProviderID)
	if ignoreNotImplemented(err) != nil {
		return nil, err
	}
	var zone cloudprovider.Zone
	if zones, ok := v.cloud.Zones(); ok {
		if zone, err = zones.GetZoneByProviderID(ctx, node.Spec.ProviderID); ignoreNotImplemented(err) != nil {
			return nil, err
		}
	}
	return &cloudprovider.InstanceMetadata{InstanceType: kind, Zone: zone.FailureDomain, Region: zone.Region}, nil
}

func ignoreNotImplemented(err error) error {
	if errors.Is(err, cloudprovider.NotImplemented) {
		return nil
	}
	return err
}
