package hostlb

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const modelDrainSeconds = 5

// model is what the engine should do, worked out from the requests alone.
type model struct {
	*fixture
	random *rand.Rand
	// ports has each balancer's port, and ready the servers that get new connections.
	ports map[string]uint16
	ready sets.Set[connection]
	// deadlines has every open connection, and when it must be cut, or zero.
	deadlines map[connection]time.Time
	// seen has every snapshot that was seen, and its JSON at the time.
	seen map[*Balancer]string
}

func TestRandomHistoriesFollowTheModel(t *testing.T) {
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := &model{
					fixture: startEngine(t, nil), random: rand.New(rand.NewPCG(seed, 0)),
					ports: map[string]uint16{}, ready: sets.New[connection](), deadlines: map[connection]time.Time{}, seen: map[*Balancer]string{},
				}
				for range 150 {
					m.step(fmt.Sprint("lb", m.random.IntN(3)))
					m.checkConnections()
				}
				time.Sleep(time.Minute)
				m.checkConnections()
				m.checkNothingIsLeft()
			})
		})
	}
}

func (m *model) step(id string) {
	switch n := m.random.IntN(20); {
	case n < 9:
		m.randomRequest(id)
	case n < 13:
		for c := range m.ready {
			m.deadlines[c] = time.Time{}
			m.withPlane(func(d *fakeDriver) { d.open.Insert(c) })
		}
	case n < 14:
		m.closeConnections(id)
	case n < 15:
		if err := m.Delete(m.Context(), healthy(id).Balancer); err != nil {
			m.Fatal(err)
		}
		delete(m.ports, id)
		m.setReady(id, nil)
		m.closeConnections(id)
	default:
		time.Sleep(time.Duration(m.random.IntN(4000)) * time.Millisecond)
	}
}

func (m *model) randomRequest(id string) {
	states := []provider.BackendState{provider.BackendReady, provider.BackendReady, provider.BackendNotReady, provider.BackendDraining}
	port := uint16(80 + m.random.IntN(3))
	request := healthy(id, onPort(port), unlist)
	request.Spec.DrainTimeoutSeconds = new(int32(modelDrainSeconds))
	if checkPort := m.random.Int32N(3); checkPort > 0 {
		checkedOn(checkPort)(&request)
	}
	var ready []connection
	for _, n := range m.random.Perm(4)[:m.random.IntN(5)] {
		backend := readyBackend(fmt.Sprint("b", n), fmt.Sprint("192.0.2.", 1+m.random.IntN(5)/4))
		backend.State, backend.Weight = states[m.random.IntN(len(states))], m.random.Int32N(3)
		request.Backends = append(request.Backends, backend)
		if backend.State == provider.BackendReady {
			ready = append(ready, connection{id, ServerID{port, backend.Name, netip.AddrPortFrom(backend.Addresses[0], 8080)}})
		}
	}

	taken := m.ports[id] != port && slices.Contains(slices.Collect(maps.Values(m.ports)), port)
	_, err := m.Ensure(m.Context(), request)
	if (err != nil) != taken || taken && reasonOf(err) != v1alpha1.ReasonConflict {
		m.Fatalf("%s asked for port %d of %v, and got error %v", id, port, m.ports, err)
	}
	if !taken {
		m.ports[id] = port
		m.setReady(id, ready)
	}
}

func (m *model) setReady(id string, ready []connection) {
	maps.DeleteFunc(m.ready, func(c connection, _ sets.Empty) bool { return c.balancer == id })
	m.ready.Insert(ready...)
	for c, deadline := range m.deadlines {
		if m.ready.Has(c) {
			m.deadlines[c] = time.Time{}
		} else if deadline.IsZero() {
			m.deadlines[c] = time.Now().Add(modelDrainSeconds * time.Second)
		}
	}
}

func (m *model) closeConnections(id string) {
	maps.DeleteFunc(m.deadlines, func(c connection, _ time.Time) bool { return c.balancer == id })
	m.withPlane(func(d *fakeDriver) {
		maps.DeleteFunc(d.open, func(c connection, _ sets.Empty) bool { return c.balancer == id })
	})
}

// checkConnections wants each connection cut exactly at its deadline, and reported until then.
func (m *model) checkConnections() {
	m.withPlane(func(d *fakeDriver) {
		for c, deadline := range m.deadlines {
			due := !deadline.IsZero() && !time.Now().Before(deadline)
			if due == d.open.Has(c) || due && !d.cutAt[c].Equal(deadline) {
				m.Fatalf("%v has the deadline %v; at %v it is open: %v, and was last cut at %v", c, deadline, time.Now(), d.open.Has(c), d.cutAt[c])
			}
			if due {
				delete(m.deadlines, c)
			}
		}
	})
	for id := range m.ports {
		want := sets.New[string]()
		for c := range m.deadlines {
			if c.balancer == id {
				want.Insert(c.Backend)
			}
		}
		if got, err := m.Connected(m.Context(), provider.Ref{ID: id}); err != nil || !slices.Equal(got, sets.List(want)) {
			m.Fatalf("Connected(%s) = %v, %v; want %v", id, got, err, sets.List(want))
		}
		if b := m.get(id); m.seen[b] == "" {
			m.seen[b] = m.encode(b)
		}
	}
}

func (m *model) checkNothingIsLeft() {
	if refs, _ := m.List(m.Context()); len(refs) != len(m.ports) {
		m.Errorf("the balancers are %v, want %v", refs, m.ports)
	}
	for id := range m.ports {
		if b := m.get(id); len(b.Servers) != len(b.Backends) || !b.Deadline().IsZero() {
			m.Errorf("long after the last request, the servers are %+v", b.Servers)
		}
	}
	for b, before := range m.seen {
		if after := m.encode(b); after != before {
			m.Errorf("a snapshot changed from %s to %s", before, after)
		}
	}
}

func (m *model) encode(b *Balancer) string {
	encoded, err := json.Marshal(b)
	if err != nil {
		m.Fatal(err)
	}
	return string(encoded)
}
