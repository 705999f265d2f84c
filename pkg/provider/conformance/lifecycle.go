package conformance

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"sync"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func (f *fixture) expectAbsent(request provider.Request) {
	f.Helper()
	f.eventually(func() error {
		if status, err := f.get(request); !errors.Is(err, provider.ErrNotFound) {
			return fmt.Errorf("got %+v and error %q from Get, want ErrNotFound", status, fmt.Sprint(err))
		}
		return nil
	})
	f.expectListed(request, 0)
	f.expectConnected(request)
}

func (f *fixture) expectSameBalancer(got, want provider.Status) {
	f.Helper()
	if got.Name != want.Name || !reflect.DeepEqual(got.Ingress, want.Ingress) {
		f.Errorf("the balancer is now %+v, and was %+v", got, want)
	}
}

func absentBalancer(f *fixture) {
	request := f.request()
	f.expectAbsent(request)
	f.remove(request)
	f.expectAbsent(request)
}

func idempotence(f *fixture) {
	request := f.request(f.backend("a"), f.backend("b"))
	first := f.ensure(request)
	f.expectSameBalancer(f.ensure(request), first)
	request.Resync = true
	f.expectSameBalancer(f.ensure(request), first)
	f.expectSameBalancer(f.status(request), first)
	f.expectTargets(request, "a", "b")
	f.expectListed(request, 1)

	var address netip.AddrPort
	if f.config.Traffic {
		address = f.address(request)
	}
	f.remove(request)
	f.remove(request)
	f.expectAbsent(request)
	if f.config.Traffic {
		f.expectRefused(netip.Addr{}, address)
	}

	f.ensure(request)
	f.expectTargets(request, "a", "b")
}

func emptySet(f *fixture) {
	request := f.request()
	first := f.ensure(request)
	if len(first.Ingress) == 0 {
		f.Error("a balancer with no backends has no ingress")
	}
	f.expectTargets(request)
	f.setBackends(request, f.backend("a"))
	f.expectTargets(request, "a")
	f.expectSameBalancer(f.ensure(request), first)
	f.expectTargets(request)
}

func missingTargetPort(f *fixture) {
	withoutPort := f.backend("b")
	withoutPort.Ports[0].Name = "other"
	request := f.request(f.backend("a"), withoutPort)
	request.Spec.Listeners[0].TargetPort = new(intstr.FromString(portName))
	skipped := f.ensure(request).Skipped
	if len(skipped) != 1 || skipped[0].Name != "b" || skipped[0].Reason != v1alpha1.ReasonNoTargetPort {
		f.Errorf("skipped %+v, want b for reason %s", skipped, v1alpha1.ReasonNoTargetPort)
	}
	f.expectTargets(request, "a")
}

func concurrentBalancers(f *fixture) {
	requests := make([]provider.Request, 8)
	for i := range requests {
		requests[i] = f.request(f.backend(fmt.Sprint("b", i)))
	}
	var calls sync.WaitGroup
	for i, request := range requests {
		calls.Go(func() {
			if _, err := f.tryEnsure(request); err != nil {
				f.Errorf("Ensure: %v", err)
			}
			if i%2 == 1 {
				f.remove(request)
			}
		})
	}
	calls.Wait()
	for i, request := range requests {
		if i%2 == 1 {
			f.expectAbsent(request)
			continue
		}
		f.expectListed(request, 1)
		f.expectTargets(request, fmt.Sprint("b", i))
	}
}

func adoption(f *fixture) {
	request := f.request(f.backend("a"))
	// There is nothing to preserve yet, so the backends apply.
	request.PreserveBackends = true
	first := f.ensure(request)
	f.expectTargets(request, "a")

	var existing *client
	if f.config.Traffic {
		existing = f.connect(netip.Addr{}, f.address(request))
	}
	if f.config.Restart != nil {
		f.provider = f.config.Restart(f.T, f.provider)
	}
	f.expectSameBalancer(f.status(request), first)

	request.Backends = nil
	f.expectSameBalancer(f.ensure(request), first)
	f.expectTargets(request, "a")
	f.expectListed(request, 1)

	request.PreserveBackends = false
	f.setBackends(request, f.backend("b"))
	f.expectTargets(request, "b")
	if existing != nil {
		f.expectOpen(existing)
	}
}

func backendStates(f *fixture) {
	a, b, c, d := f.backend("a"), f.backend("b"), f.backend("c"), f.backend("d")
	request := f.request(a, b, c, d)
	f.ensure(request)
	f.expectTargets(request, "a", "b", "c", "d")

	weightless := d
	weightless.Weight = 0
	f.setBackends(request, a, inState(provider.BackendNotReady, b), inState(provider.BackendDraining, c), weightless)
	f.expectTargets(request, "a")

	f.setBackends(request, b, c, d)
	f.expectTargets(request, "b", "c", "d")

	// The same name at another address is another target.
	moved := f.backend("moved")
	moved.Name = "b"
	f.setBackends(request, moved)
	f.expectTargets(request, "moved")
}
