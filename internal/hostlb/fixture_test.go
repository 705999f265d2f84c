package hostlb

import (
	"context"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// The engine's tests run in a synctest bubble. Its clock is fake, so time.Sleep
// only advances it, and timers fire exactly on time. No socket is ever opened.

// connection stands for all the connections to one server of one balancer.
type connection struct {
	balancer string
	ServerID
}

// fakeDriver is a data plane that only records connections.
type fakeDriver struct {
	state *State[*Balancer]

	mu   sync.Mutex
	open sets.Set[connection]
	// cutAt has the time at which a drain cut each connection.
	cutAt map[connection]time.Time
	// broken stops sweeps, and unbindable parks every balancer.
	broken     bool
	unbindable error
}

func (*fakeDriver) Check(provider.Spec) error { return nil }
func (*fakeDriver) Close() error              { return nil }

func (d *fakeDriver) Apply(_ context.Context, batch []*Change[*Balancer]) {
	for _, c := range batch {
		if d.state.Admit(c) {
			d.state.Commit(c)
			c.Finish(nil)
		}
	}
}

func (d *fakeDriver) Tick(ctx context.Context) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for id := range d.state.All() {
		_ = d.state.Park(ctx, id, d.unbindable)
	}
	d.state.Report(Trouble{Failing: d.broken})
	return !d.broken
}

func (d *fakeDriver) Sweep(b *Balancer, drains []Drain) (drained []Server, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, drain := range drains {
		if c := (connection{b.ID, drain.ServerID}); !d.open.Has(c) {
			drained = append(drained, drain.Server)
		} else if drain.Overdue {
			d.open.Delete(c)
			d.cutAt[c] = time.Now()
		}
	}
	return drained, nil
}

func (d *fakeDriver) Connected(b *Balancer) (names []string, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range b.Servers {
		if d.open.Has(connection{b.ID, s.ServerID}) {
			names = append(names, s.Backend)
		}
	}
	return names, nil
}

func (d *fakeDriver) Observe(b *Balancer) (all []Observation, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range b.Servers {
		seen := Observation{ServerID: s.ServerID}
		if s.State != Unlisted {
			seen.Check = v1alpha1.CheckUnchecked
		}
		if d.open.Has(connection{b.ID, s.ServerID}) {
			seen.Open = 1
		}
		all = append(all, seen)
	}
	return all, nil
}

type fixture struct {
	*testing.T
	*Engine[*Balancer]
	plane *fakeDriver
}

// startEngine must be called in a bubble. store may be nil.
func startEngine(t *testing.T, store *Store) *fixture {
	t.Helper()
	host, err := NewHost("192.0.2.100", []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")})
	if err != nil {
		t.Fatal(err)
	}
	state := NewState(host, &statefile.Tracker{}, func(b Balancer) (*Balancer, error) { return &b, nil })
	if store != nil {
		if err := state.Restore(t.Context(), store); err != nil {
			t.Fatal(err)
		}
	}
	plane := &fakeDriver{state: state, open: sets.New[connection](), cutAt: map[connection]time.Time{}}
	f := &fixture{T: t, Engine: Start(t.Context(), state, plane, time.Second), plane: plane}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// withPlane lets the engine finish what is due, and then reads or changes the data plane.
func (f *fixture) withPlane(do func(*fakeDriver)) {
	synctest.Wait()
	f.plane.mu.Lock()
	defer f.plane.mu.Unlock()
	do(f.plane)
}

func (f *fixture) ensure(request provider.Request) provider.Status {
	f.Helper()
	status, err := f.Ensure(f.Context(), request)
	if err != nil {
		f.Fatal(err)
	}
	return status
}

func readyBackend(name, address string) provider.Backend {
	return provider.Backend{
		Name: name, State: provider.BackendReady, Weight: 1, Addresses: addresses(address),
		Ports: []v1alpha1.PeerPort{{Name: "web", Port: 8080, Protocol: v1alpha1.ProtocolTCP}},
	}
}

// healthy returns a balancer on port 80 with the Ready backend "a", after the edits.
func healthy(id string, edits ...func(*provider.Request)) provider.Request {
	request := provider.Request{Balancer: provider.Balancer{
		Ref: provider.Ref{ID: id}, Spec: webSpec(), Backends: []provider.Backend{readyBackend("a", "192.0.2.1")},
	}}
	for _, edit := range edits {
		edit(&request)
	}
	return request
}
