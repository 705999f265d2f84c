package hostlb

import (
	"net/netip"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Balancer is a snapshot of one balancer. Once it is in a State it never changes, so any
// goroutine may read it. Its JSON is a stored format: an entry of HAProxy's state.json.
type Balancer struct {
	provider.Ref `json:",inline"`
	Spec         provider.Spec `json:"spec"`
	// Addresses is where it listens, with the provider's default filled in.
	Addresses []netip.Addr `json:"addresses"`
	// Backends is as requested. A later request with PreserveBackends applies its spec to them.
	Backends []provider.Backend        `json:"backends,omitempty"`
	Servers  []Server                  `json:"servers,omitempty"`
	Skipped  []v1alpha1.SkippedBackend `json:"skipped,omitempty"`

	// Parked, if set, says why the balancer is not listening: for example,
	// another program took its port during a reboot. The driver keeps trying.
	Parked error `json:"-"`

	// positions has the index in Servers of each server of the last request, in that request's order. It
	// only saves the next request a search, and may be out of date: a driver may sort Servers, and drains end.
	positions []int32
}

// Snapshot is a *Balancer, or a driver's type that embeds one beside what the driver derives from it.
type Snapshot interface{ Base() *Balancer }

// Base implements Snapshot.
func (b *Balancer) Base() *Balancer { return b }

// Sockets returns all that the balancer listens on, or would if it were not parked.
func (b *Balancer) Sockets() []Socket { return socketsOf(b.Spec.Listeners, b.Addresses) }

// Floats reports whether the balancer listens on the address even while the machine does not have it.
func (b *Balancer) Floats(address netip.Addr) bool { return slices.Contains(b.Spec.Floating, address) }

// Next returns what a balancer becomes after a request. For a new balancer, old is nil.
func (h Host) Next(old *Balancer, request *provider.Request, now time.Time) Balancer {
	next := Balancer{Ref: request.Ref, Spec: request.Spec, Addresses: h.addresses(request.Spec), Backends: request.Backends}
	// Drivers, and an earlier release that reads the stored balancer, look only at this field.
	next.Spec.HealthCheck = request.Spec.EffectiveHealthCheck()
	if old == nil {
		old = &Balancer{}
	} else if request.PreserveBackends {
		next.Backends = old.Backends
	}
	h.setServers(&next, old, now)
	return next
}

func (b *Balancer) status() provider.Status {
	status := provider.Status{Skipped: slices.Clone(b.Skipped)}
	for _, address := range b.Addresses {
		// Without mode Proxy, kube-proxy would send pods' traffic around the balancer.
		status.Ingress = append(status.Ingress, v1alpha1.Ingress{IP: address.String(), IPMode: v1alpha1.IPModeProxy})
	}
	if b.Parked != nil {
		status.Degraded = "cannot listen: " + b.Parked.Error()
	}
	return status
}
