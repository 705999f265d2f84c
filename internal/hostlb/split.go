package hostlb

// This file joins two data planes into one provider.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// EnginePlane is a Plane that embeds an Engine.
type EnginePlane interface {
	Plane
	get(id string) *Balancer
	balancers() []*Balancer
}

// Split gives a balancer's UDP ports to one data plane and its other ports to another. Each
// stores only its own part, so HAProxy's state stays readable by a release that has no UDP.
type Split struct {
	tcp EnginePlane
	udp *Engine[*Balancer]
}

// NewSplit returns a provider that owns both data planes. The one for UDP runs in this process.
func NewSplit(tcp EnginePlane, udp *Engine[*Balancer]) *Split { return &Split{tcp, udp} }

func isUDP(l provider.Listener) bool { return l.Protocol == v1alpha1.ProtocolUDP }

// splitSpec returns each data plane's part of a spec. A part may have no listeners.
func splitSpec(spec provider.Spec) (tcp, udp provider.Spec) {
	tcp, udp = spec, spec
	tcp.Listeners = slices.DeleteFunc(slices.Clone(spec.Listeners), isUDP)
	udp.Listeners = slices.DeleteFunc(slices.Clone(spec.Listeners), func(l provider.Listener) bool { return !isUDP(l) })
	return tcp, udp
}

// Check implements provider.Provider.
func (s *Split) Check(ctx context.Context, spec provider.Spec) error {
	switch tcp, udp := splitSpec(spec); {
	case len(udp.Listeners) == 0:
		return s.tcp.Check(ctx, spec)
	case len(tcp.Listeners) == 0:
		return s.udp.Check(ctx, spec)
	default:
		return cmp.Or(s.tcp.Check(ctx, tcp), s.udp.Check(ctx, udp))
	}
}

// Ensure implements provider.Provider. A refusal of either part leaves both as they were.
func (s *Split) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	oldTCP, oldUDP := s.tcp.get(request.ID), s.udp.get(request.ID)
	if oldUDP == nil && !slices.ContainsFunc(request.Spec.Listeners, isUDP) {
		return s.tcp.Ensure(ctx, request)
	}
	if err := s.Check(ctx, request.Spec); err != nil {
		return provider.Status{}, err
	}
	if old := cmp.Or(oldTCP, oldUDP); old != nil && request.PreserveBackends {
		// A part that is new gets the backends of the one that exists.
		request.Backends = old.Backends
	}
	var portless provider.Status
	request.Backends, portless.Skipped = withEveryPort(&request.Balancer)
	tcp, udp := request, request
	tcp.Spec, udp.Spec = splitSpec(request.Spec)
	// Without this check, each retry of a lasting conflict would change the TCP part and undo that.
	if err := s.udp.checkSockets(ctx, &udp); isRefusal(unlessStillParked(err, oldUDP, udp.Spec)) {
		return provider.Status{}, err
	}

	tcpStatus, tcpErr := ensurePart(ctx, s.tcp, tcp)
	if tcpErr = unlessStillParked(tcpErr, oldTCP, tcp.Spec); isRefusal(tcpErr) {
		return provider.Status{}, tcpErr
	}
	// UDP follows its backends even if HAProxy has failed, or has used up the time.
	ctx = context.WithoutCancel(ctx)
	udpStatus, udpErr := ensurePart(ctx, s.udp, udp)
	if udpErr = unlessStillParked(udpErr, oldUDP, udp.Spec); isRefusal(udpErr) {
		// Someone has taken a socket since the check.
		before := provider.Request{Balancer: provider.Balancer{Ref: request.Ref}}
		if oldTCP != nil {
			before.Spec, before.Backends = oldTCP.Spec, oldTCP.Backends
		}
		if _, err := ensurePart(ctx, s.tcp, before); err != nil {
			return provider.Status{}, fmt.Errorf("%s; and the TCP ports cannot be put back as they were: %s", udpErr.Error(), err.Error())
		}
		return provider.Status{}, udpErr
	}
	return mergeStatus(portless, tcpStatus, udpStatus), cmp.Or(tcpErr, udpErr)
}

func isRefusal(err error) bool {
	_, ok := errors.AsType[*provider.RefusedError](err)
	return ok
}

// unlessStillParked turns the refusal of a part that cannot get its own sockets back into a
// plain failure. The request is not at fault, and the other part must go on following it.
func unlessStillParked(err error, old *Balancer, part provider.Spec) error {
	if isRefusal(err) && old != nil && old.Parked != nil && slices.Equal(socketsOf(part.Listeners, old.Addresses), old.Sockets()) && slices.Equal(part.Addresses, old.Spec.Addresses) {
		return errors.New("cannot listen: " + err.Error())
	}
	return err
}

// ensurePart deletes a part that has no listeners.
func ensurePart(ctx context.Context, plane EnginePlane, part provider.Request) (provider.Status, error) {
	switch {
	case len(part.Spec.Listeners) > 0:
		return plane.Ensure(ctx, part)
	case plane.get(part.ID) != nil:
		return provider.Status{}, plane.Delete(ctx, part.Balancer)
	}
	return provider.Status{}, nil
}

// withEveryPort skips each backend that lacks a port, which only one of the data planes would notice.
func withEveryPort(b *provider.Balancer) (usable []provider.Backend, skipped []v1alpha1.SkippedBackend) {
	for _, backend := range b.Backends {
		i := slices.IndexFunc(b.Spec.Listeners, func(l provider.Listener) bool {
			_, ok := backend.TargetPort(l)
			return !ok
		})
		if i < 0 {
			usable = append(usable, backend)
			continue
		}
		message := fmt.Sprintf(noTargetPort, b.Spec.Listeners[i].Protocol, b.Spec.Listeners[i].Port)
		skipped = append(skipped, v1alpha1.SkippedBackend{Name: backend.Name, Reason: v1alpha1.ReasonNoTargetPort, Message: message})
	}
	return usable, skipped
}

func mergeStatus(parts ...provider.Status) (merged provider.Status) {
	skipped := sets.New[string]()
	for _, part := range parts {
		if len(part.Ingress) > 0 {
			merged.Ingress = part.Ingress
		}
		if part.Degraded != merged.Degraded {
			merged.Degraded = statefile.Join(merged.Degraded, part.Degraded)
		}
		for _, backend := range part.Skipped {
			if !skipped.Has(backend.Name) {
				skipped.Insert(backend.Name)
				merged.Skipped = append(merged.Skipped, backend)
			}
		}
	}
	return merged
}

// Get implements provider.Provider.
func (s *Split) Get(ctx context.Context, wanted provider.Balancer) (provider.Status, error) {
	tcp, tcpErr := s.tcp.Get(ctx, wanted)
	udp, udpErr := s.udp.Get(ctx, wanted)
	return mergeStatus(tcp, udp), eitherFound(tcpErr, udpErr)
}

// eitherFound returns provider.ErrNotFound only if neither data plane has the balancer.
func eitherFound(tcpErr, udpErr error) error {
	switch {
	case errors.Is(tcpErr, provider.ErrNotFound):
		return udpErr
	case errors.Is(udpErr, provider.ErrNotFound):
		return tcpErr
	}
	return cmp.Or(tcpErr, udpErr)
}

// Delete implements provider.Provider.
func (s *Split) Delete(ctx context.Context, unwanted provider.Balancer) error {
	return cmp.Or(s.udp.Delete(ctx, unwanted), s.tcp.Delete(ctx, unwanted))
}

// List implements provider.Lister. It is in order of ID.
func (s *Split) List(ctx context.Context) ([]provider.Ref, error) {
	tcp, tcpErr := s.tcp.List(ctx)
	udp, udpErr := s.udp.List(ctx)
	refs := slices.Concat(tcp, udp)
	slices.SortFunc(refs, func(a, b provider.Ref) int { return cmp.Compare(a.ID, b.ID) })
	return slices.Compact(refs), cmp.Or(tcpErr, udpErr)
}

// Connected implements provider.ConnectionReporter.
func (s *Split) Connected(ctx context.Context, ref provider.Ref) ([]string, error) {
	tcp, tcpErr := s.tcp.Connected(ctx, ref)
	udp, udpErr := s.udp.Connected(ctx, ref)
	names := slices.Concat(tcp, udp)
	slices.Sort(names)
	return slices.Compact(names), cmp.Or(tcpErr, udpErr)
}

// Observe returns what both data planes see of a balancer's servers, or provider.ErrNotFound.
func (s *Split) Observe(ctx context.Context, id string) ([]Observation, error) {
	tcp, tcpErr := s.tcp.Observe(ctx, id)
	udp, udpErr := s.udp.Observe(ctx, id)
	for i := range tcp {
		tcp[i].Protocol = v1alpha1.ProtocolTCP
	}
	for i := range udp {
		udp[i].Protocol = v1alpha1.ProtocolUDP
	}
	return append(tcp, udp...), eitherFound(tcpErr, udpErr)
}

// ReportBackends implements provider.BackendReporter.
func (s *Split) ReportBackends(ctx context.Context, ref provider.Ref) ([]provider.HostReport, error) {
	servers, err := s.Observe(ctx, ref.ID)
	if err != nil {
		return nil, err
	}
	return []provider.HostReport{{Backends: ByBackend(servers)}}, nil
}

// Watch implements provider.Watcher.
func (s *Split) Watch(ctx context.Context, changed func(provider.Ref)) {
	var udp sync.WaitGroup
	defer udp.Wait()
	udp.Go(func() { s.udp.Watch(ctx, changed) })
	s.tcp.Watch(ctx, changed)
}

// WatchBackends implements provider.BackendReporter.
func (s *Split) WatchBackends(ctx context.Context, changed func(provider.Ref)) {
	var udp sync.WaitGroup
	defer udp.Wait()
	udp.Go(func() { s.udp.WatchBackends(ctx, changed) })
	s.tcp.WatchBackends(ctx, changed)
}

// Spec returns the spec that a balancer runs with, with its UDP ports last, or nil if there is no such balancer.
func (s *Split) Spec(id string) *provider.Spec {
	tcp, udp := s.tcp.Spec(id), s.udp.Spec(id)
	if tcp == nil || udp == nil {
		return cmp.Or(tcp, udp)
	}
	whole := *tcp
	whole.Listeners = slices.Concat(tcp.Listeners, udp.Listeners)
	return &whole
}

// Floating returns the floating addresses that balancers listen on, sorted and each once. It leaves
// out a balancer of which either part is parked, so that a host which can serve all of it gets the address.
func (s *Split) Floating() (addresses []netip.Addr) {
	parts, parked := slices.Concat(s.tcp.balancers(), s.udp.balancers()), sets.New[string]()
	for _, b := range parts {
		if b.Parked != nil {
			parked.Insert(b.ID)
		}
	}
	for _, b := range parts {
		if !parked.Has(b.ID) {
			addresses = append(addresses, slices.DeleteFunc(slices.Clone(b.Addresses), func(a netip.Addr) bool { return !b.Floats(a) })...)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}

// SetBindAddress implements Plane.
func (s *Split) SetBindAddress(address netip.Addr) {
	s.tcp.SetBindAddress(address)
	s.udp.SetBindAddress(address)
}

// Trouble is that of the TCP data plane. The one for UDP has none as a whole.
func (s *Split) Trouble() Trouble { return s.tcp.Trouble() }

// Answers asks the TCP data plane. The one for UDP runs whenever its caller does.
func (s *Split) Answers() error { return s.tcp.Answers() }

// Close closes both data planes.
func (s *Split) Close() error { return errors.Join(s.udp.Close(), s.tcp.Close()) }
