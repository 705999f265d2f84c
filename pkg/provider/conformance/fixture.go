package conformance

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/peer-apiserver/peer-apiserver/internal/testport"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// waitTimeout limits every wait. Only a failing test waits that long.
	waitTimeout  = 20 * time.Second
	pollInterval = 20 * time.Millisecond

	portName = "main"
)

// fixture is one subtest and its provider.
type fixture struct {
	*testing.T
	config   Config
	provider provider.Provider

	requests []provider.Request
	// names maps the addresses of backends that are never dialled to their names.
	names map[netip.Addr]string
}

// removeAll deletes the test's balancers. It runs before the t.Cleanup functions, which may
// stop the provider.
func (f *fixture) removeAll() {
	for _, request := range f.requests {
		f.remove(request)
	}
}

// backend returns a Ready backend. With Config.Traffic, it also starts a server at the
// backend's address.
func (f *fixture) backend(name string) provider.Backend {
	if f.config.Traffic {
		return f.serve(name, f.listen("127.0.0.1:0"))
	}
	address := netip.AddrFrom4([4]byte{192, 0, 2, byte(len(f.names) + 1)})
	f.names[address] = name
	return backendAt(name, netip.AddrPortFrom(address, 8080))
}

func backendAt(name string, address netip.AddrPort) provider.Backend {
	return provider.Backend{
		Name:      name,
		State:     provider.BackendReady,
		Weight:    1,
		Addresses: []netip.Addr{address.Addr()},
		Ports:     []v1alpha1.PeerPort{{Name: portName, Port: int32(address.Port()), Protocol: v1alpha1.ProtocolTCP}},
	}
}

func inState(state provider.BackendState, backend provider.Backend) provider.Backend {
	backend.State = state
	return backend
}

// request describes a new balancer, which is deleted when the test ends.
func (f *fixture) request(backends ...provider.Backend) provider.Request {
	id := string(uuid.NewUUID())
	request := provider.Request{Balancer: provider.Balancer{
		Ref:      provider.Ref{ID: id, Namespace: "default", Name: "conformance-" + id[:8]},
		Spec:     provider.Spec{Listeners: []provider.Listener{{Name: portName, Port: f.freePort(), Protocol: v1alpha1.ProtocolTCP}}},
		Backends: backends,
	}}
	f.requests = append(f.requests, request)
	return request
}

func (f *fixture) freePort() uint16 {
	listener, port := testport.Conformance.Listen(f.T)
	_ = listener.Close()
	return port
}

// retryWhilePending repeats a call for as long as it returns a RetryError.
func retryWhilePending(do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	for {
		err := do(ctx)
		retry, pending := errors.AsType[*provider.RetryError](err)
		if !pending || ctx.Err() != nil {
			return err
		}
		time.Sleep(min(max(retry.After, pollInterval), time.Second))
	}
}

func (f *fixture) tryEnsure(request provider.Request) (status provider.Status, err error) {
	before, err := json.Marshal(request)
	if err != nil {
		return status, err
	}
	err = retryWhilePending(func(ctx context.Context) error {
		if err := f.provider.Check(ctx, request.Spec); err != nil {
			return err
		}
		status, err = f.provider.Ensure(ctx, request)
		return err
	})
	if after, _ := json.Marshal(request); !slices.Equal(before, after) {
		f.Errorf("Ensure changed its argument from\n%s to\n%s", before, after)
	}
	return status, err
}

func (f *fixture) ensure(request provider.Request) provider.Status {
	f.Helper()
	status, err := f.tryEnsure(request)
	if err != nil {
		f.Fatalf("Ensure: %v", err)
	}
	return status
}

// setBackends ensures a balancer with other backends. It does not modify the old slice, which
// the provider may have kept.
func (f *fixture) setBackends(request provider.Request, backends ...provider.Backend) {
	f.Helper()
	request.Backends = backends
	f.ensure(request)
}

func (f *fixture) remove(request provider.Request) {
	f.Helper()
	if err := retryWhilePending(func(ctx context.Context) error { return f.provider.Delete(ctx, request.Balancer) }); err != nil {
		f.Errorf("Delete: %v", err)
	}
}

func (f *fixture) status(request provider.Request) provider.Status {
	f.Helper()
	status, err := f.get(request)
	if err != nil {
		f.Fatalf("Get: %v", err)
	}
	return status
}

func (f *fixture) get(request provider.Request) (status provider.Status, err error) {
	err = retryWhilePending(func(ctx context.Context) error {
		status, err = f.provider.Get(ctx, request.Balancer)
		return err
	})
	return status, err
}
