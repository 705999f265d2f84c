package lbprovider

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	eventConverted    = "Converted"
	eventHostJoined   = "HostJoined"
	eventHostLeft     = "HostLeft"
	eventHostFailing  = "HostFailing"
	eventHostReady    = "HostReady"
	eventAddressMoved = "AddressMoved"
)

type event struct{ kind, reason, message string }

// statusEvents tells what a write of status has changed.
func statusEvents(before, after *v1alpha1.LBProviderStatus) []event {
	events := hostEvents(before.Hosts, after.Hosts)
	was, is := meta.FindStatusCondition(before.Conditions, v1alpha1.ConditionDegraded), meta.FindStatusCondition(after.Conditions, v1alpha1.ConditionDegraded)
	// The other two reasons have Events of their own, on the hosts' behalf and on the bindings.
	aboutPool := is != nil && is.Reason != v1alpha1.ReasonHostsFailing && is.Reason != v1alpha1.ReasonNoLongerAllowed
	if aboutPool && (was == nil || was.Reason != is.Reason) {
		events = append(events, event{corev1.EventTypeWarning, is.Reason, is.Message})
	}
	return events
}

// moveEvents has one event for all the addresses that have moved between the same two hosts.
func moveEvents(moves map[pool.Move][]netip.Addr) (events []event) {
	for move, addresses := range moves {
		events = append(events, event{corev1.EventTypeNormal, eventAddressMoved, fmt.Sprintf("%s moved from %s to %s.", someOf(addresses), move.From, move.To)})
	}
	slices.SortFunc(events, func(a, b event) int { return strings.Compare(a.message, b.message) })
	return events
}

// hostEvents tells what has changed among the hosts. Drains are told on the host's PeerEndpoint.
func hostEvents(before, after []v1alpha1.ProviderHost) (events []event) {
	for _, host := range after {
		was := findHost(before, host.Name)
		if was == nil {
			events = append(events, event{corev1.EventTypeNormal, eventHostJoined, fmt.Sprintf("%s has joined, at %s.", host.Name, host.Address)})
		}
		switch wasFailing := was != nil && isFailing(*was); {
		case isFailing(host) && !wasFailing:
			events = append(events, event{corev1.EventTypeWarning, eventHostFailing, host.Name + " is failing. " + host.Message})
		case !isFailing(host) && wasFailing && host.Ready:
			events = append(events, event{corev1.EventTypeNormal, eventHostReady, host.Name + " is ready again."})
		}
	}
	for _, host := range before {
		if findHost(after, host.Name) == nil {
			events = append(events, event{corev1.EventTypeNormal, eventHostLeft, host.Name + " is no longer a host of this provider."})
		}
	}
	return events
}
