package kubeapiserver

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
)

const (
	identitySelector = "apiserver.kubernetes.io/identity=kube-apiserver"
	// annotationPeerAddress is set only while the peer proxy gate is on.
	annotationPeerAddress = "kubernetes.io/peer-advertise-address"

	// liveWindow is four renewals. A Lease's own duration is an hour, and it
	// outlasts its server.
	liveWindow = 40 * time.Second
)

type identity struct {
	name, hostname string
}

// join finds the identity of each server for which the evidence leaves one
// choice. A Lease matches a server if it gives the server's address, if its
// hostname is in the server's certificate, or if each is the only one there is.
// A match counts only if neither has another, so a stale address or a shared
// certificate yields no name and not a wrong one.
func join(endpoints []netip.AddrPort, leases []coordinationv1.Lease, certNames map[netip.AddrPort][]string) map[netip.AddrPort]identity {
	live := liveLeases(leases)
	joined := map[netip.AddrPort]identity{}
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
			joined[endpoint] = matches[0]
		}
	}
	for endpoint, id := range joined {
		if uses[id] > 1 {
			delete(joined, endpoint)
		}
	}
	return joined
}

// liveLeases measures from the newest renewal, so this machine's clock does not matter.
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
