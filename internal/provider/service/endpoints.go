package service

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

//nolint:staticcheck // Deprecated, and written for the consumers that still read it.
type (
	legacyEndpoints     = corev1.Endpoints
	legacyEndpointsList = corev1.EndpointsList
	legacySubset        = corev1.EndpointSubset
)

// maxLegacyAddresses is where Kubernetes itself truncates an Endpoints object.
const maxLegacyAddresses = 1000

// desiredEndpoints returns the groups as an Endpoints object, for consumers that do not read
// EndpointSlices. If it must be truncated, ready addresses are kept first.
func desiredEndpoints(ref provider.Ref, service *corev1.Service, labels map[string]string, groups []group) *legacyEndpoints {
	endpoints := &legacyEndpoints{ObjectMeta: ownedMeta(ref, service.Name)}
	addManaged(&endpoints.ObjectMeta, labels, nil)
	// Otherwise the EndpointSlice mirroring controller would create a second set of slices.
	endpoints.Labels[discoveryv1.LabelSkipMirror] = "true"

	subsets := make([]legacySubset, len(groups))
	room := maxLegacyAddresses
	for _, ready := range []bool{true, false} {
		for i, g := range groups {
			list := &subsets[i].NotReadyAddresses
			if ready {
				list = &subsets[i].Addresses
			}
			for _, address := range slices.Sorted(maps.Keys(g.endpoints)) {
				endpoint := g.endpoints[address]
				if isReady(endpoint) != ready {
					continue
				}
				if room == 0 {
					endpoints.Annotations[corev1.EndpointsOverCapacity] = "truncated"
					break
				}
				room--
				*list = append(*list, corev1.EndpointAddress{
					IP:        address,
					Hostname:  ptr.Deref(endpoint.Hostname, ""),
					NodeName:  endpoint.NodeName,
					TargetRef: endpoint.TargetRef,
				})
			}
		}
	}
	for i, subset := range subsets {
		if len(subset.Addresses)+len(subset.NotReadyAddresses) == 0 {
			continue
		}
		for _, port := range groups[i].ports {
			subset.Ports = append(subset.Ports, corev1.EndpointPort{
				Name:     ptr.Deref(port.Name, ""),
				Port:     ptr.Deref(port.Port, 0),
				Protocol: ptr.Deref(port.Protocol, corev1.ProtocolTCP),
			})
		}
		endpoints.Subsets = append(endpoints.Subsets, subset)
	}
	return endpoints
}

// ensureEndpoints creates, updates or deletes the Endpoints object so that it matches want.
// Either argument may be nil. It returns errNameTaken if an object of that name belongs to
// someone else.
func (p *Provider) ensureEndpoints(ctx context.Context, have, want *legacyEndpoints) error {
	switch {
	case have == nil && want == nil:
		return nil
	case want == nil:
		return deleteObject(ctx, p.client.CoreV1().Endpoints(have.Namespace), "Endpoints", have)
	case have == nil:
		_, err := p.client.CoreV1().Endpoints(want.Namespace).Create(ctx, want, createOptions)
		if apierrors.IsAlreadyExists(err) {
			return errNameTaken
		}
		return wrap(err, "creating Endpoints "+want.Name)
	}

	next := have.DeepCopy()
	delete(next.Annotations, corev1.EndpointsOverCapacity)
	mergeMeta(&next.ObjectMeta, &want.ObjectMeta)
	next.Subsets = want.Subsets
	if equality.Semantic.DeepEqual(have, next) {
		return nil
	}
	_, err := p.client.CoreV1().Endpoints(next.Namespace).Update(ctx, next, updateOptions)
	return wrap(err, "updating Endpoints "+next.Name)
}
