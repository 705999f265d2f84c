package cloud

import (
	"context"
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	cloudprovider "k8s.io/cloud-provider"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// RecognizesProviderID reports whether a provider ID could belong to this cloud. Do not ask about other IDs:
// the cloud would answer that the instance does not exist.
func (p *Provider) RecognizesProviderID(providerID string) bool {
	scheme, _, found := strings.Cut(providerID, "://")
	return !found || scheme == p.name
}

// InstanceGone reports whether the cloud says that an instance is stopped or does not exist.
// It returns errors.ErrUnsupported if the cloud has no instances interface.
func (p *Provider) InstanceGone(ctx context.Context, providerID string) (bool, error) {
	instances, err := p.instances(ctx)
	if err != nil {
		return false, err
	}
	node := &corev1.Node{Spec: corev1.NodeSpec{ProviderID: providerID}}
	exists, err := throttled(ctx, p.throttle, func() (bool, error) { return instances.InstanceExists(ctx, node) })
	switch {
	case errors.Is(err, cloudprovider.NotImplemented):
	case errors.Is(err, cloudprovider.InstanceNotFound), err == nil && !exists:
		return true, nil
	case err != nil:
		return false, err
	}
	stopped, err := throttled(ctx, p.throttle, func() (bool, error) { return instances.InstanceShutdown(ctx, node) })
	return stopped && err == nil, ignoreNotImplemented(err)
}

// DescribeInstance returns an instance's zone, region and type.
func (p *Provider) DescribeInstance(ctx context.Context, providerID string) (v1alpha1.InstanceStatus, error) {
	instances, err := p.instances(ctx)
	if err != nil {
		return v1alpha1.InstanceStatus{}, err
	}
	node := &corev1.Node{Spec: corev1.NodeSpec{ProviderID: providerID}}
	metadata, err := throttled(ctx, p.throttle, func() (*cloudprovider.InstanceMetadata, error) { return instances.InstanceMetadata(ctx, node) })
	if err != nil || metadata == nil {
		return v1alpha1.InstanceStatus{}, ignoreNotImplemented(err)
	}
	return v1alpha1.InstanceStatus{Zone: metadata.Zone, Region: metadata.Region, Type: metadata.InstanceType}, nil
}

func (p *Provider) instances(ctx context.Context) (cloudprovider.InstancesV2, error) {
	cloud, err := p.connector.get(ctx)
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

// instancesV1 adapts the older Instances and Zones interfaces to InstancesV2.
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
