package service

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// reasonInvalidName is the reason for skipping a backend whose hostname or nodeName is not
// valid in an EndpointSlice.
const reasonInvalidName = "InvalidName"

// group is a set of endpoints that may share an EndpointSlice, because they have the same IP
// family and ports.
type group struct {
	family discoveryv1.AddressType
	ports  []discoveryv1.EndpointPort
	// endpoints is keyed by address.
	endpoints map[string]discoveryv1.Endpoint
}

func groupKey(family discoveryv1.AddressType, ports []discoveryv1.EndpointPort) string {
	parts := []string{string(family)}
	for _, port := range ports {
		parts = append(parts, fmt.Sprintf("%s/%s/%d", ptr.Deref(port.Name, ""), ptr.Deref(port.Protocol, ""), ptr.Deref(port.Port, 0)))
	}
	return strings.Join(parts, " ")
}

type groupSet map[string]group

// add reports false if the group has the address already.
func (s groupSet) add(family discoveryv1.AddressType, ports []discoveryv1.EndpointPort, endpoint discoveryv1.Endpoint) bool {
	key := groupKey(family, ports)
	if _, ok := s[key]; !ok {
		s[key] = group{family: family, ports: ports, endpoints: map[string]discoveryv1.Endpoint{}}
	}
	if _, ok := s[key].endpoints[endpoint.Addresses[0]]; ok {
		return false
	}
	s[key].endpoints[endpoint.Addresses[0]] = endpoint
	return true
}

func (s groupSet) sorted() []group {
	var groups []group
	for _, key := range slices.Sorted(maps.Keys(s)) {
		groups = append(groups, s[key])
	}
	return groups
}

// publishedGroups returns the endpoints that are in the existing slices.
func publishedGroups(published []discoveryv1.EndpointSlice) []group {
	set := groupSet{}
	for i := range published {
		for _, endpoint := range published[i].Endpoints {
			set.add(published[i].AddressType, published[i].Ports, endpoint)
		}
	}
	return set.sorted()
}

// desiredGroups turns backends into endpoints. It skips a backend that the API server would
// reject, because that would fail the write of the whole slice.
func desiredGroups(balancer provider.Balancer, s settings, service *corev1.Service) ([]group, []v1alpha1.SkippedBackend) {
	set := groupSet{}
	var skipped []v1alpha1.SkippedBackend
	// Consumers keep one endpoint for each address. Add the usable backends first, so that a
	// dead peer does not hide a live one that has reused its address.
	for _, usable := range []bool{true, false} {
		for i := range balancer.Backends {
			backend := &balancer.Backends[i]
			if takesNewConnections(backend) != usable {
				continue
			}
			if reason, message := set.addBackend(balancer, backend, s, service); reason != "" {
				skipped = append(skipped, v1alpha1.SkippedBackend{Name: backend.Name, Reason: reason, Message: message})
			}
		}
	}
	slices.SortFunc(skipped, func(a, b v1alpha1.SkippedBackend) int { return strings.Compare(a.Name, b.Name) })
	return set.sorted(), skipped
}

// addBackend returns why the backend was left out, if it was.
func (s groupSet) addBackend(balancer provider.Balancer, backend *provider.Backend, with settings, service *corev1.Service) (reason, message string) {
	var ports []discoveryv1.EndpointPort
	for _, listener := range balancer.Spec.Listeners {
		port, ok := backend.TargetPort(listener)
		if !ok {
			return v1alpha1.ReasonNoTargetPort, fmt.Sprintf("it has no port for the binding's port %d", listener.Port)
		}
		ports = append(ports, discoveryv1.EndpointPort{Name: new(listener.Name), Protocol: new(corev1.Protocol(listener.Protocol)), Port: new(int32(port))})
	}
	endpoint := endpointFor(balancer.Namespace, backend, with)
	if endpoint.Hostname != nil && len(validation.IsDNS1123Label(*endpoint.Hostname)) > 0 {
		return reasonInvalidName, "its hostname is not a DNS label"
	}
	if endpoint.NodeName != nil && len(validation.IsDNS1123Subdomain(*endpoint.NodeName)) > 0 {
		return reasonInvalidName, "its nodeName is not a DNS subdomain"
	}

	added, duplicate, otherFamily := false, false, false
	for _, address := range backend.Addresses {
		if !publishable(address) {
			continue
		}
		family := discoveryv1.AddressTypeIPv6
		if address.Unmap().Is4() {
			family = discoveryv1.AddressTypeIPv4
		}
		endpoint.Addresses = []string{address.Unmap().String()}
		switch {
		case hasClusterIP(service) && !slices.Contains(service.Spec.IPFamilies, corev1.IPFamily(family)):
			otherFamily = true
		case s.add(family, ports, endpoint):
			added = true
		default:
			duplicate = true
		}
	}
	switch {
	case added:
		return "", ""
	case duplicate:
		return v1alpha1.ReasonDuplicateAddress, "another backend has the same address and ports"
	case otherFamily:
		return v1alpha1.ReasonUnusableAddress, "it has no address in the family of the Service's cluster IP"
	}
	return v1alpha1.ReasonUnusableAddress, "an EndpointSlice cannot contain a loopback, link-local, multicast or unspecified address"
}

func publishable(address netip.Addr) bool {
	return address.Zone() == "" && address.Unmap().IsGlobalUnicast()
}

func takesNewConnections(backend *provider.Backend) bool {
	return backend.State == provider.BackendReady && backend.Weight > 0
}

// endpointFor returns the backend's endpoint, without an address.
func endpointFor(namespace string, backend *provider.Backend, s settings) discoveryv1.Endpoint {
	endpoint := discoveryv1.Endpoint{
		// Set all three conditions, because their defaults differ. Unlike a terminating Pod, a
		// draining peer is not Serving: kube-proxy would otherwise send it new connections
		// whenever no endpoint is ready.
		Conditions: discoveryv1.EndpointConditions{
			Ready:       new(takesNewConnections(backend) || s.publishNotReady),
			Serving:     new(backend.State == provider.BackendReady),
			Terminating: new(backend.State == provider.BackendDraining),
		},
		Hostname:  unlessEmpty(backend.Hostname),
		Zone:      unlessEmpty(backend.Zone),
		NodeName:  unlessEmpty(backend.NodeName),
		TargetRef: &corev1.ObjectReference{APIVersion: v1alpha1.SchemeGroupVersion.String(), Kind: "PeerEndpoint", Namespace: namespace, Name: backend.Name},
	}
	if backend.Node {
		endpoint.NodeName = new(backend.Name)
		endpoint.TargetRef = &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: backend.Name}
	}
	return endpoint
}

func unlessEmpty(value string) *string {
	if value == "" {
		return nil
	}
	return &value
}
