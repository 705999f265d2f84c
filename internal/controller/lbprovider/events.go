package lbprovider

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	eventConverted   = "Converted"
	eventHostJoined  = "HostJoined"
	eventHostLeft    = "HostLeft"
	eventHostFailing = "HostFailing"
	eventHostReady   = "HostReady"
)

type event struct{ kind, reason, message string }

// hostEvents tells what a write of status has changed. Drains are told on the host's PeerEndpoint.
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
