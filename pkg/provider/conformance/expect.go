package conformance

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func (f *fixture) eventually(check func() error) {
	f.Helper()
	for deadline := time.Now().Add(waitTimeout); ; time.Sleep(pollInterval) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			f.Fatalf("after %s: %v", waitTimeout, err)
		}
	}
}

// expectTargets waits until new connections go to exactly these backends. want must be sorted.
func (f *fixture) expectTargets(request provider.Request, want ...string) {
	f.Helper()
	if !f.config.Traffic && f.config.Targets == nil {
		return
	}
	f.eventually(func() error {
		var got []string
		if f.config.Traffic {
			address := f.address(request)
			for range 10 * max(len(want), 1) {
				if backend, err := tryBackend(netip.Addr{}, address); err == nil {
					got = append(got, backend)
				} else if len(want) > 0 {
					return err
				}
			}
		} else {
			for _, address := range f.config.Targets(f.T, request.Ref) {
				got = append(got, f.names[address])
			}
		}
		slices.Sort(got)
		if got = slices.Compact(got); !slices.Equal(got, want) {
			return fmt.Errorf("new connections go to %q, want %q", got, want)
		}
		return nil
	})
}

func unlessUnsupported(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// expectListed waits until a Lister has the balancer this many times.
func (f *fixture) expectListed(request provider.Request, want int) {
	f.Helper()
	lister, ok := f.provider.(provider.Lister)
	if !ok {
		return
	}
	f.eventually(func() error {
		refs, err := lister.List(f.Context())
		if err != nil {
			return unlessUnsupported(err)
		}
		if refs = slices.DeleteFunc(refs, func(ref provider.Ref) bool { return ref != request.Ref }); len(refs) != want {
			return fmt.Errorf("the balancer is listed %d times, want %d", len(refs), want)
		}
		return nil
	})
}

// expectConnected waits until a ConnectionReporter names exactly these backends. want must be
// sorted.
func (f *fixture) expectConnected(request provider.Request, want ...string) {
	f.Helper()
	reporter, ok := f.provider.(provider.ConnectionReporter)
	if !ok {
		return
	}
	f.eventually(func() error {
		got, err := reporter.Connected(f.Context(), request.Ref)
		if err != nil {
			return unlessUnsupported(err)
		}
		if got = slices.Sorted(slices.Values(got)); !slices.Equal(got, want) {
			return fmt.Errorf("the connected backends are %q, want %q", got, want)
		}
		return nil
	})
}
