package kubeapiserver

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
)

const (
	identitySelector = "apiserver.kubernetes.io/identity=kube-apiserver"
	// annotationPeerAddress is set only if the kube-apiserver has the feature gate
	// UnknownVersionInteroperabilityProxy on.
	annotationPeerAddress = "kubernetes.io/peer-advertise-address"

	// liveWindow is how recently an identity Lease must have been renewed to count: four renewal
	// periods. The Lease's own duration is an hour, so it outlives its server.
	liveWindow = 40 * time.Second
)

type identity struct {
	name, hostname string
}

// matchIdentities finds each server's identity Lease. A Lease matches a server if it has the
// server's address, if its hostname is in the server's certificate, or if there is only one Lease
// and one server. A match counts only if neither side has another. So a stale address or a shared
// certificate gives no identity, and never a wrong one.
func matchIdentities(endpoints []netip.AddrPort, leases []coordinationv1.Lease, certNames map[netip.AddrPort][]string) map[netip.AddrPort]identity {
	live := liveLeases(leases)
	matched := map[netip.AddrPort]identity{}
	uses := map[identity]int{}
	for _, endpoint := range endpoints {
		var byAddress, byCertificate []identity
		for _, lease := range live {
			id := identity{name: lease.Name, hostname: lease.Labels[corev1.LabelHostname]}
			claim, err := netip.ParseAddrPort(lease.Annotations[annotationPeerAddress])
			if (err == nil && claim == endpoint) || (len(live) == 1 && len(endpoints) == 1) {
				byAddress = append(byAddress, id)
			}
			if slices.ContainsFunc(certNames[endpoint], func(name string) bool { return strings.EqualFold(name, id.hostname) }) {
				byCertificate = append(byCertificate, id)
			}
		}
		matches := byAddress
		switch {
		case len(byAddress) == 0:
			matches = byCertificate
		case len(byCertificate) > 0:
			matches = slices.DeleteFunc(byAddress, func(id identity) bool { return !slices.Contains(byCertificate, id) })
		}
		for _, id := range matches {
			uses[id]++
		}
		if len(matches) == 1 {
			matched[endpoint] = matches[0]
		}
	}
	maps.DeleteFunc(matched, func(_ netip.AddrPort, id identity) bool { return uses[id] > 1 })
	return matched
}

// liveLeases returns the Leases renewed within liveWindow of the newest renewal, so this machine's
// clock does not matter.
func liveLeases(leases []coordinationv1.Lease) []*coordinationv1.Lease {
	var newest time.Time
	for i := range leases {
		if renewed := leases[i].Spec.RenewTime; renewed != nil && renewed.After(newest) {
			newest = renewed.Time
		}
	}
	var live []*coordinationv1.Lease
	for i := range leases {
		if renewed := leases[i].Spec.RenewTime; renewed != nil && newest.Sub(renewed.Time) < liveWindow {
			live = append(live, &leases[i])
		}
	}
	return live
}
