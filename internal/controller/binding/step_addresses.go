package binding

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// lostAddressError means that no spec may be sent, not even the applied one, because another
// balancer has its address. Only a restore from an older backup leads to that.
type lostAddressError struct{ refusal error }

func (e *lostAddressError) Error() string { return e.refusal.Error() }
func (e *lostAddressError) Unwrap() error { return e.refusal }

// needsAddresses tells whether the pool has a say in the spec. With no hosts there is nothing to allocate for.
func (s *state) needsAddresses(in *input) bool {
	return s.env.hasPool && !s.env.noHosts && len(s.env.poolEntries)+len(in.binding.Status.Addresses)+len(s.appliedFloating) > 0
}

func (s *state) afterAllocate(in *input) decision {
	waited := s.awaitsAddresses
	switch s.awaitsAddresses = in.err != nil; {
	case in.err == nil:
		if s.floating = in.floating; waited {
			s.retry.until = time.Time{}
		}
		return s.askForPlan(in, s.spec)
	case errors.Is(in.err, pool.ErrBlind) && s.applied == nil, isA[*lostAddressError](in.err):
		s.refusal, s.refusalRetry = nil, backoff{}
		return s.finish(in, in.err, time.Time{})
	case isRefusal(in.err):
		return s.refuse(in, in.err)
	case s.applied == nil && s.appliedSpec != nil:
		// A new leader leaves the balancer and its status alone until it knows that the addresses are still the binding's.
		return decision{wake: retryWriteAt(in)}
	}
	// The wait for the hosts, or for a write, must not hold up the backends.
	s.refusalRetry.until = retryWriteAt(in)
	return s.useAppliedSpec(in)
}

func (s *state) afterConfirmAddresses(in *input) decision {
	switch {
	case in.err == nil:
		return s.askForPlan(in, s.appliedSpec)
	case in.restore:
		// The first ordinary sync asks again, and reports.
		return decision{}
	case errors.Is(in.err, pool.ErrAwaited):
		return decision{wake: retryWriteAt(in)}
	}
	return s.finish(in, in.err, time.Time{})
}

// hasAppliedAddresses tells whether the last allocation gave the addresses that the balancer has.
func (s *state) hasAppliedAddresses() bool {
	return !s.awaitsAddresses && slices.Equal(s.floating, s.appliedFloating)
}

// floatingInUse returns the pool's addresses for the spec that the calls under way are for.
func (s *state) floatingInUse() []netip.Addr {
	switch {
	case !s.env.hasPool:
		// The server's configuration has taken the provider's name.
		return nil
	case s.usingApplied:
		return s.appliedFloating
	}
	return s.floating
}

// withFloating adds addresses from the pool to a spec.
func withFloating(spec provider.Spec, floating []netip.Addr) provider.Spec {
	for _, address := range floating {
		if !slices.Contains(spec.Addresses, address) {
			spec.Addresses = append(slices.Clip(spec.Addresses), address)
		}
	}
	spec.Floating = floating
	return spec
}

// appliedFloating returns the pool's addresses on which an earlier leader left the balancer listening.
func appliedFloating(status *v1alpha1.LBBindingStatus) []netip.Addr {
	if status.AppliedSpec == nil || len(status.Addresses) == 0 {
		return nil
	}
	// An address is recorded before the hosts are asked, and they may have refused it.
	has := slices.DeleteFunc(slices.Clone(status.Addresses), func(address string) bool {
		return len(status.Ingress) > 0 && !slices.ContainsFunc(status.Ingress, func(in v1alpha1.Ingress) bool { return in.IP == address })
	})
	return nilIfEmpty(pool.AddressesOf(status.AppliedSpec, convert.Addresses(has)))
}

// nilIfEmpty is for lists in a provider.Spec, which reflect.DeepEqual compares.
func nilIfEmpty(addresses []netip.Addr) []netip.Addr {
	if len(addresses) == 0 {
		return nil
	}
	return addresses
}
