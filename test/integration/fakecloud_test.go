package integration

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// fakeCloud is an in-memory provider that records its calls and can be made to fail. Like a real cloud, it
// keeps its balancers when the server restarts.
type fakeCloud struct {
	mu        sync.Mutex
	balancers map[string]provider.Balancer
	calls     map[string][]string
	faults    map[string]fault
	inCall    map[string]bool
	// overlaps counts the calls that began while another call for the same binding was in flight.
	overlaps int
}

// fault is injected into every provider call for one binding. An error from do fails the call.
type fault struct {
	// after runs do once the call has taken effect, and not before.
	after bool
	do    func(ctx context.Context, verb string) error
}

func newFakeCloud() *fakeCloud {
	return &fakeCloud{balancers: map[string]provider.Balancer{}, calls: map[string][]string{}, faults: map[string]fault{}, inCall: map[string]bool{}}
}

func keyOf(ref provider.Ref) string { return ref.Namespace + "/" + ref.Name }

func (f *fakeCloud) call(ctx context.Context, ref provider.Ref, verb, detail string, work func() error) error {
	key := keyOf(ref)
	f.mu.Lock()
	f.calls[key] = append(f.calls[key], strings.TrimSpace(verb+" "+detail))
	if f.inCall[key] {
		f.overlaps++
	}
	f.inCall[key] = true
	injected := f.faults[key]
	f.mu.Unlock()
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.inCall, key)
	}()

	if injected.do != nil && !injected.after {
		if err := injected.do(ctx, verb); err != nil {
			return err
		}
	}
	f.mu.Lock()
	err := work()
	f.mu.Unlock()
	if injected.do != nil && injected.after && err == nil {
		return injected.do(ctx, verb)
	}
	return err
}

func (f *fakeCloud) Check(_ context.Context, spec provider.Spec) error {
	if spec.Algorithm != "" {
		return provider.Unsupported("spec.algorithm is beyond this cloud")
	}
	return nil
}

var fakeStatus = provider.Status{Ingress: []v1alpha1.Ingress{{Hostname: "lb.example.com"}}}

func (f *fakeCloud) Get(ctx context.Context, balancer provider.Balancer) (provider.Status, error) {
	return fakeStatus, f.call(ctx, balancer.Ref, "get", "", func() error {
		if _, ok := f.balancers[balancer.ID]; !ok {
			return provider.ErrNotFound
		}
		return nil
	})
}

func (f *fakeCloud) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	return fakeStatus, f.call(ctx, request.Ref, "ensure", readyNames(request.Backends), func() error {
		if old, ok := f.balancers[request.ID]; ok && request.PreserveBackends {
			request.Backends = old.Backends
		}
		f.balancers[request.ID] = request.Balancer
		return nil
	})
}

func (f *fakeCloud) Delete(ctx context.Context, balancer provider.Balancer) error {
	return f.call(ctx, balancer.Ref, "delete", fmt.Sprint(balancer.Spec.Listeners[0].Port), func() error {
		delete(f.balancers, balancer.ID)
		return nil
	})
}

func readyNames(backends []provider.Backend) string {
	var names []string
	for _, backend := range backends {
		if backend.State == provider.BackendReady {
			names = append(names, backend.Name)
		}
	}
	return strings.Join(names, ",")
}

func (f *fakeCloud) inject(key string, injected fault) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.faults[key] = injected
}

func (f *fakeCloud) callsFor(key string) []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.calls[key])
}

// find returns the balancers made for a binding, of which there should be at most one.
func (f *fakeCloud) find(key string) (found []provider.Balancer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, balancer := range f.balancers {
		if keyOf(balancer.Ref) == key {
			found = append(found, balancer)
		}
	}
	return found
}
