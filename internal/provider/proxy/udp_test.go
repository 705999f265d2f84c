package proxy

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// mirror is a UDP backend that answers with the address that each datagram came from, which names its flow.
func mirror(t *testing.T, name string) provider.Backend {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort("127.0.0.1:0")))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for {
			_, from, err := conn.ReadFromUDPAddrPort(make([]byte, 1))
			if err != nil {
				return
			}
			_, _ = conn.WriteToUDPAddrPort([]byte(from.String()), from)
		}
	}()
	return udpBackendAt(name, conn.LocalAddr().(*net.UDPAddr).AddrPort())
}

func udpBackendAt(name string, address netip.AddrPort) provider.Backend {
	backend := backendAt(name, address)
	backend.Ports[0].Protocol = v1alpha1.ProtocolUDP
	return backend
}

// newUDPFixture has room for this many flows.
func newUDPFixture(t *testing.T, flows int64, store *hostlb.Store) *fixture {
	f := newFixture(t)
	f.request.Spec.Listeners[0].Protocol = v1alpha1.ProtocolUDP
	f.open(flows, store)
	return f
}

func (f *fixture) open(capacity int64, store *hostlb.Store) {
	p, err := newWithLimit(Config{BindAddress: f.address.Addr().String(), Store: store}, capacity)
	must(f, err)
	f.Cleanup(func() { _ = p.Close() })
	f.Provider = p
}

func (f *fixture) dialUDP(address netip.AddrPort) *net.UDPConn {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(address))
	must(f, err)
	f.Cleanup(func() { _ = conn.Close() })
	return conn
}

// flowOf sends a datagram, and returns the mirror's name for its flow.
func (f *fixture) flowOf(conn *net.UDPConn) string {
	f.Helper()
	_, writeErr := conn.Write([]byte("?"))
	must(f, errors.Join(writeErr, conn.SetReadDeadline(time.Now().Add(patience))))
	answer := make([]byte, 100)
	n, err := conn.Read(answer)
	must(f, err)
	return string(answer[:n])
}

func TestAFloodEvictsOnlyItsOwnFlows(t *testing.T) {
	const limit, queries = 20, 500
	f := newUDPFixture(t, limit, nil)
	f.request.Spec.Listeners = append(f.request.Spec.Listeners, provider.Listener{Port: f.address.Port() + 1, Protocol: v1alpha1.ProtocolUDP})
	f.ensure(mirror(t, "a"))
	session, elsewhere := f.dialUDP(f.address), f.dialUDP(netip.AddrPortFrom(f.address.Addr(), f.address.Port()+1))
	f.flowOf(session)
	time.Sleep(lastingAfter)
	for range lastingDatagrams {
		f.flowOf(session)
	}
	before := [2]string{f.flowOf(session), f.flowOf(elsewhere)}

	for range queries {
		f.flowOf(f.dialUDP(f.address))
	}
	if after := [2]string{f.flowOf(session), f.flowOf(elsewhere)}; after != before {
		t.Errorf("a session and a query to another port had the flows %v, and now have %v", before, after)
	}
	if got, want := f.Flows(), (FlowCounts{Open: limit, Limit: limit, Evicted: queries + 2 - limit}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	must(t, f.Delete(t.Context(), f.request.Balancer))
	if got := f.Flows(); got.Open != 0 {
		t.Errorf("a deleted balancer left %+v", got)
	}
}

func TestOnlyAnIdleFlowExpires(t *testing.T) {
	f := newUDPFixture(t, 10, nil)
	f.request.Spec.IdleTimeoutSeconds = new(int32(2))
	f.ensure(mirror(t, "a"))
	busy := f.dialUDP(f.address)
	first := f.flowOf(busy)
	f.flowOf(f.dialUDP(f.address))
	eventually(t, "a flow to expire", func() bool { return f.flowOf(busy) != first || f.Flows().Expired > 0 })
	if got := f.Flows(); got.Open != 1 || f.flowOf(busy) != first {
		t.Errorf("got %+v, want only the busy flow, as it was", got)
	}
}

func TestNewFlowsAvoidABackendWhosePortIsClosed(t *testing.T) {
	for name, set := range map[string]func(*provider.Spec){
		"round robin":       func(*provider.Spec) {},
		"least connections": func(s *provider.Spec) { s.Algorithm = v1alpha1.AlgorithmLeastConnections },
		"affinity":          func(s *provider.Spec) { s.SessionAffinity = v1alpha1.SessionAffinityClientIP },
	} {
		t.Run(name, func(t *testing.T) {
			f := newUDPFixture(t, 10, nil)
			set(&f.request.Spec)
			f.ensure(udpBackendAt("a", netip.AddrPortFrom(f.address.Addr(), 7481)), mirror(t, "b"))
			conn := f.dialUDP(f.address)
			_, err := conn.Write([]byte("?"))
			must(t, err)
			eventually(t, "the refusal to end the flow", func() bool {
				servers, err := f.Observe(t.Context(), f.request.ID)
				must(t, err)
				return (servers[0].Errors > 0 || servers[1].Errors > 0) && f.Flows().Open == 0
			})
			f.flowOf(conn)
			for range 3 {
				f.flowOf(f.dialUDP(f.address))
			}
		})
	}
}

func TestAUDPPortOfAnotherProgramIsAConflictThatChangesNothing(t *testing.T) {
	f := newFixture(t)
	f.ensure(greeter(t, "a"))
	other, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(f.address))
	must(t, err)
	defer other.Close()

	request := f.request
	request.Backends = nil
	request.Spec.Listeners = []provider.Listener{request.Spec.Listeners[0], {Port: f.address.Port(), Protocol: v1alpha1.ProtocolUDP}}
	_, err = f.Ensure(t.Context(), request)
	want := f.address.String() + "/UDP is already in use on the balancer's host; choose another port, or stop what listens there"
	if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Reason != v1alpha1.ReasonConflict || refused.Message != want {
		t.Errorf("Ensure = %v, want the conflict %s", err, want)
	}
	if _, got := f.connect(); got != "a" {
		t.Errorf("after the refusal, TCP reaches %q", got)
	}
}

func TestUDPPortsAreStoredApartAndRestored(t *testing.T) {
	store := &hostlb.Store{Dir: t.TempDir(), Files: &statefile.Tracker{}}
	f := newUDPFixture(t, 10, store)
	f.ensure(mirror(t, "a"))
	must(t, f.Close())
	// The first release reads this directory, and would take the balancer for damage.
	if stored, _ := filepath.Glob(filepath.Join(store.Dir, "*.json")); len(stored) > 0 {
		t.Errorf("the UDP ports are in %v", stored)
	}
	f.open(10, store)
	f.flowOf(f.dialUDP(f.address))

	must(t, f.Delete(t.Context(), f.request.Balancer))
	if left, err := os.ReadDir(filepath.Join(store.Dir, udpDir)); len(left) > 0 || err != nil {
		t.Errorf("the deletion left %v, %v", left, err)
	}
}
