package service

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// maxSliceEndpoints limits the size of a slice, because each change sends the whole slice to
// every Node.
const maxSliceEndpoints = 100

// sliceTemplate returns the metadata that all of a Service's slices have.
func sliceTemplate(ref provider.Ref, service *corev1.Service, labels map[string]string) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{ObjectMeta: ownedMeta(ref, "")}
	addManaged(&slice.ObjectMeta, labels, nil)
	slice.GenerateName = service.Name + "-"
	slice.Labels[discoveryv1.LabelServiceName] = service.Name
	slice.Labels[discoveryv1.LabelManagedBy] = v1alpha1.GroupName
	if !hasClusterIP(service) {
		// kube-proxy does not watch slices with this label.
		slice.Labels[corev1.IsHeadlessService] = ""
	}
	return slice
}

// sliceWrites lists the writes in the order in which they are made, so that endpoints are
// added before others are removed. gainReady has the updates that add an endpoint or make one
// ready, and update has the rest.
type sliceWrites struct {
	create, gainReady, update, remove []*discoveryv1.EndpointSlice
}

// diffSlices returns the writes that make the Service's slices match the groups. An endpoint
// stays in its slice, so a change to one peer rewrites one slice. Slices of other Service
// names are left to the caller.
func diffSlices(have []discoveryv1.EndpointSlice, template *discoveryv1.EndpointSlice, groups []group) sliceWrites {
	existing := map[string][]*discoveryv1.EndpointSlice{}
	for i := range have {
		if slice := &have[i]; slice.Labels[discoveryv1.LabelServiceName] == template.Labels[discoveryv1.LabelServiceName] {
			key := groupKey(slice.AddressType, slice.Ports)
			existing[key] = append(existing[key], slice)
		}
	}
	var writes sliceWrites
	for _, g := range groups {
		key := groupKey(g.family, g.ports)
		writes.addGroup(existing[key], template, g)
		delete(existing, key)
	}
	for _, key := range slices.Sorted(maps.Keys(existing)) {
		writes.remove = append(writes.remove, existing[key]...)
	}
	return writes
}

func (writes *sliceWrites) addGroup(have []*discoveryv1.EndpointSlice, template *discoveryv1.EndpointSlice, g group) {
	unplaced := maps.Clone(g.endpoints)
	next := make([]*discoveryv1.EndpointSlice, len(have))
	changed := make([]bool, len(have))
	gainedReady := make([]bool, len(have))
	for i, slice := range have {
		next[i] = slice.DeepCopy()
		delete(next[i].Labels, corev1.IsHeadlessService)
		mergeMeta(&next[i].ObjectMeta, &template.ObjectMeta)
		next[i].Endpoints = nil
		for _, old := range slice.Endpoints {
			if endpoint, ok := unplaced[old.Addresses[0]]; ok && len(next[i].Endpoints) < maxSliceEndpoints {
				next[i].Endpoints = append(next[i].Endpoints, endpoint)
				gainedReady[i] = gainedReady[i] || isReady(endpoint) && !isReady(old)
				delete(unplaced, old.Addresses[0])
			}
		}
		changed[i] = !equality.Semantic.DeepEqual(slice, next[i])
	}

	waiting := slices.Sorted(maps.Keys(unplaced))
	fill := func(slice *discoveryv1.EndpointSlice) bool {
		count := min(len(waiting), maxSliceEndpoints-len(slice.Endpoints))
		for _, address := range waiting[:count] {
			slice.Endpoints = append(slice.Endpoints, unplaced[address])
		}
		waiting = waiting[count:]
		return count > 0
	}
	// Put new endpoints first into the slices that must be written anyway.
	for _, written := range []bool{true, false} {
		for i := range next {
			if changed[i] == written && fill(next[i]) {
				gainedReady[i] = true
			}
		}
	}
	for len(waiting) > 0 {
		slice := template.DeepCopy()
		slice.AddressType, slice.Ports = g.family, g.ports
		fill(slice)
		writes.create = append(writes.create, slice)
	}

	for i, slice := range next {
		switch {
		case len(slice.Endpoints) == 0:
			writes.remove = append(writes.remove, have[i])
		case gainedReady[i]:
			writes.gainReady = append(writes.gainReady, slice)
		case changed[i]:
			writes.update = append(writes.update, slice)
		}
	}
}

func isReady(endpoint discoveryv1.Endpoint) bool {
	return ptr.Deref(endpoint.Conditions.Ready, true)
}

func (p *Provider) ensureSlices(ctx context.Context, have []discoveryv1.EndpointSlice, template *discoveryv1.EndpointSlice, groups []group) error {
	client := p.client.DiscoveryV1().EndpointSlices(template.Namespace)
	writes := diffSlices(have, template, groups)
	for _, slice := range writes.create {
		if _, err := client.Create(ctx, slice, createOptions); err != nil {
			return fmt.Errorf("creating an EndpointSlice: %w", err)
		}
	}
	for _, slice := range slices.Concat(writes.gainReady, writes.update) {
		if _, err := client.Update(ctx, slice, updateOptions); err != nil {
			return fmt.Errorf("updating EndpointSlice %s: %w", slice.Name, err)
		}
	}
	for _, slice := range writes.remove {
		if err := deleteObject(ctx, client, "EndpointSlice", slice); err != nil {
			return err
		}
	}
	return nil
}
