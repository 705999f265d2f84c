package cloud

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/intstr"
	cloudprovider "k8s.io/cloud-provider"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

var registered atomic.Int32

// register returns a new name for the factory. Names cannot be unregistered.
func register(factory cloudprovider.Factory) string {
	name := fmt.Sprintf("cloud-%d", registered.Add(1))
	cloudprovider.RegisterCloudProvider(name, factory)
	return name
}

func open(t *testing.T, cloud cloudprovider.Interface, config Config, cluster Cluster) *Provider {
	t.Helper()
	config.Name = register(func(io.Reader) (cloudprovider.Interface, error) { return cloud, nil })
	p, err := New(config, cluster)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Close() })
	return p
}

// fixture is a provider for a recording cloud, and a valid request.
type fixture struct {
	*testing.T
	cloud    *recordingcloud.Cloud
	provider *Provider
	request  provider.Request
	seen     int
}

func newFixture(t *testing.T, config Config) *fixture {
	f := &fixture{T: t, cloud: recordingcloud.New()}
	f.provider = open(t, f.cloud.Provider(), config, Cluster{Name: "prod"})
	f.request.Balancer = provider.Balancer{
		Ref: provider.Ref{ID: "0b1c", Namespace: "team", Name: "db"},
		Spec: provider.Spec{Listeners: []provider.Listener{
			{Name: "pg", Port: 15432, Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromString("pg"))},
		}},
		Backends: []provider.Backend{backend(1, 5432), backend(2, 5432)},
	}
	return f
}

func backend(n int, port int32) provider.Backend {
	return provider.Backend{
		Name: fmt.Sprintf("db-%d", n), State: provider.BackendReady, Weight: 1,
		Addresses:  []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, byte(n)})},
		Ports:      []v1alpha1.PeerPort{{Name: "pg", Port: port, Protocol: v1alpha1.ProtocolTCP}},
		ProviderID: fmt.Sprintf("recording://i-%d", n),
	}
}

// editBackend changes a copy, since a provider may keep what it was given.
func (f *fixture) editBackend(edit func(*provider.Backend)) {
	f.request.Backends = append([]provider.Backend(nil), f.request.Backends...)
	edit(&f.request.Backends[0])
}

func (f *fixture) ensure() provider.Status {
	f.Helper()
	status, err := f.provider.Ensure(f.Context(), f.request)
	if err != nil {
		f.Fatalf("Ensure: %v", err)
	}
	return status
}

func (f *fixture) failWith(err error) {
	f.cloud.Intercept(func(context.Context, recordingcloud.Call) error { return err })
}

// expectCalls checks the calls made since it last ran.
func (f *fixture) expectCalls(want ...recordingcloud.Verb) {
	f.Helper()
	var got []recordingcloud.Verb
	for _, record := range f.cloud.Records()[f.seen:] {
		got = append(got, record.Verb)
		f.seen++
	}
	expect(f.T, "calls", want, got)
}

func (f *fixture) balancer() recordingcloud.Balancer {
	f.Helper()
	all := f.cloud.Balancers()
	if len(all) != 1 {
		f.Fatalf("the cloud has %d balancers, want 1", len(all))
	}
	return all[0]
}

func expect[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}
