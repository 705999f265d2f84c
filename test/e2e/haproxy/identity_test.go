//go:build e2e

package haproxy

// A backend is identified by where its traffic goes. A change to its health check or
// weight leaves its connections and clients alone, and a change of address or port drains it.

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	shortDrainSeconds = 1
	shortDrain        = shortDrainSeconds * time.Second
	// drainMargin is how long after the drain timeout a test still watches for a cut.
	drainMargin = 1500 * time.Millisecond
)

func TestAddingAHealthCheckToALiveBindingKeepsItsSessions(t *testing.T) {
	t.Parallel()
	s, _ := startWithHAProxy(t)
	s.addPeer(t, "db", framework.Loopback)
	health := framework.StartBackend(t, "db-health", framework.Loopback)
	address := loopback(s.addBinding(t, "db"))
	awaitReaches(t, address, "db")
	session := framework.OpenSession(t, address)

	patch := fmt.Appendf(nil, `{"spec":{"drainTimeoutSeconds":%d,"healthCheck":{"httpGet":{"port":%d}}}}`, shortDrainSeconds, health.Port)
	_, err := s.bindings.Patch(t.Context(), "db", types.MergePatchType, patch, metav1.PatchOptions{})
	framework.Must(t, err)
	s.awaitCondition(t, "db", v1alpha1.ConditionProgrammed, metav1.ConditionTrue)
	framework.Consistently(t, shortDrain+drainMargin, "the session to stay open", session.Check)
}

func TestCheckAndWeightEditsKeepSessionsAndAffinity(t *testing.T) {
	t.Parallel()
	var (
		onTraffic, onSecond, onThird          = peerCheck{port: trafficPort}, peerCheck{port: secondPort}, peerCheck{port: thirdPort}
		namedTraffic, namedSecond, namedThird = onTraffic.byName(), onSecond.byName(), onThird.byName()
		tcpOnSecond                           = peerCheck{port: secondPort, tcpSocket: true}
	)
	for _, test := range []struct {
		name     string
		from, to peerCheck
		// weight, if set, is the new weight of backend a. All backends start with 1.
		weight *int32
		// proxyProtocol makes the traffic port require a PROXY header, and the other ports reject one.
		proxyProtocol bool
	}{
		{name: "check added on another port", to: onSecond},
		{name: "check moved off the traffic port", from: onTraffic, to: onSecond},
		{name: "check moved to a third port", from: onSecond, to: onThird},
		{name: "check removed", from: onSecond},
		{name: "httpGet becomes tcpSocket", from: onSecond, to: tcpOnSecond},
		{name: "tcpSocket becomes httpGet on a third port", from: tcpOnSecond, to: onThird},
		{name: "named port changes", from: namedSecond, to: namedThird},
		{name: "named port leaves a PROXY protocol port", from: namedTraffic, to: namedSecond, proxyProtocol: true},
		{name: "named port becomes a PROXY protocol port", from: namedSecond, to: namedTraffic, proxyProtocol: true},
		{name: "weight raised", from: onSecond, to: onSecond, weight: new(int32(3))},
		{name: "weight set to zero", from: onSecond, to: onSecond, weight: new(int32(0))},
	} {
		forEachHostProvider(t, test.name, func(t *testing.T, p hostProvider) {
			b := newEditedBalancer(t, p, test.proxyProtocol)
			b.request.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
			b.setCheck(test.from)
			b.apply(t)
			clients := b.awaitClientsOfAll(t)
			sessions := b.openSessions(t, clients)

			weight := ptr.Deref(test.weight, 1)
			b.request.Backends[0].Weight = weight
			b.setCheck(test.to)
			b.apply(t)
			mayMove := func(from, to string) bool {
				// A hash can give a backend a larger share only by taking clients from the others.
				return weight == 0 && from == "a" || weight > 1 && p.hashesClients && to == "a"
			}
			expectSameBackends(t, clients, framework.BackendsByClient(t, b.address), mayMove)
			expectOpen(t, shortDrain, sessions)
			if test.from != noCheck && test.from != test.to {
				// Checks that were in flight during the edit have ended, so failing the old check must have no effect.
				for _, peer := range b.peers {
					peer.fail(test.from)
				}
			}
			expectOpen(t, drainMargin, sessions)
			expectSameBackends(t, clients, framework.BackendsByClient(t, b.address), mayMove)
			if weight == 0 {
				b.expectClientsOnlyOn(t, "b", "c")
			}
			framework.Must(t, sessions["c"].Close())
			b.awaitConnected(t, "a", "b")
			if test.to != noCheck && test.to != test.from {
				b.expectCheckInForce(t, test.to, sessions)
			}
		})
	}
}

func TestEditsOfAGRPCCheckKeepSessionsAndAffinity(t *testing.T) {
	t.Parallel()
	forEachHostProvider(t, "added, moved, tuned and replaced", func(t *testing.T, p hostProvider) {
		b := newEditedBalancer(t, p, false)
		b.request.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
		b.apply(t)
		clients := b.awaitClientsOfAll(t)
		sessions := b.openSessions(t, clients)

		server := grpc.NewServer()
		grpc_health_v1.RegisterHealthServer(server, health.NewServer())
		t.Cleanup(server.Stop)
		onNewPort := func(successThreshold int32) *v1alpha1.Probe {
			port := framework.FreePort()
			for _, backend := range b.request.Backends {
				listener, err := net.Listen("tcp", framework.HostPort(backend.Addresses[0].String(), port))
				framework.Must(t, err)
				go func() { _ = server.Serve(listener) }()
			}
			return &v1alpha1.Probe{
				GRPC:          &v1alpha1.GRPCAction{Port: new(intstr.FromInt(port))},
				PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 1, SuccessThreshold: successThreshold,
			}
		}
		b.setCheck(peerCheck{port: secondPort})
		for _, check := range []*v1alpha1.Probe{onNewPort(1), onNewPort(1), onNewPort(10), b.request.Spec.HealthCheck} {
			b.request.Spec.HealthCheck = check
			b.apply(t)
			expectOpen(t, shortDrain+drainMargin, sessions)
			expectSameBackends(t, clients, framework.BackendsByClient(t, b.address), func(_, _ string) bool { return false })
		}
	})
}

func TestABackendThatMovesIsDrainedAndThenCut(t *testing.T) {
	t.Parallel()
	for name, address := range map[string]string{"to another port": "127.0.1.1", "to another address": "127.0.2.1"} {
		forEachHostProvider(t, name, func(t *testing.T, p hostProvider) {
			b := newEditedBalancer(t, p, false)
			b.setCheck(peerCheck{port: secondPort}.byName())
			b.apply(t)
			awaitReaches(t, b.address, "a", "b", "c")
			sessions := map[string]*framework.Session{}
			for range 2 * len(b.peers) {
				session := framework.OpenSession(t, b.address)
				if previous := sessions[session.Backend]; previous != nil {
					framework.Must(t, previous.Close())
				}
				sessions[session.Backend] = session
			}
			if len(sessions) != len(b.peers) {
				t.Fatalf("the sessions reached only %v", slices.Sorted(maps.Keys(sessions)))
			}

			// The old listener stays up and healthy, so only the balancer can end its session.
			moved := &b.request.Backends[0]
			if moved.Addresses[0].String() == address {
				port := framework.StartBackend(t, "moved", address).Port
				moved.Ports = []v1alpha1.PeerPort{tcpPort("http", port), tcpPort("health", b.ports[secondPort])}
			} else {
				startCheckedPeer(t, "moved", address, b.ports, false)
				moved.Addresses = []netip.Addr{netip.MustParseAddr(address)}
			}
			edited := time.Now()
			b.apply(t)
			framework.Within(t, 30*time.Second, "the session at the old place to be cut", func() error {
				if sessions["a"].Check() == nil {
					return errors.New("it is open")
				}
				return nil
			})
			if lasted := time.Since(edited); lasted < shortDrain {
				t.Errorf("the session was cut after %v, before the drain timeout of %v", lasted, shortDrain)
			}
			awaitReaches(t, b.address, "moved", "b", "c")
			sessions["b"].Expect(t, "b")
			b.awaitConnected(t, "b", "c")
		})
	}
}

type reportingProvider interface {
	provider.Provider
	provider.ConnectionReporter
}

// hostProvider is a provider whose balancers run on this machine.
type hostProvider struct {
	reportingProvider
	// hashesClients is true if ClientIP affinity is a hash of the address, and false if it is remembered.
	hashesClients bool
}

func forEachHostProvider(t *testing.T, name string, test func(*testing.T, hostProvider)) {
	t.Run("haproxy/"+name, func(t *testing.T) {
		t.Parallel()
		test(t, hostProvider{reportingProvider: startLocal(t), hashesClients: true})
	})
	t.Run("proxy/"+name, func(t *testing.T) {
		t.Parallel()
		p, err := proxy.New(proxy.Config{})
		framework.Must(t, err)
		t.Cleanup(func() { _ = p.Close() })
		test(t, hostProvider{reportingProvider: p})
	})
}

// portRole names one of the three ports that each checkedPeer listens on.
type portRole string

const (
	trafficPort portRole = "traffic"
	secondPort  portRole = "second"
	thirdPort   portRole = "third"
)

// peerCheck describes a health check of the checkedPeers.
type peerCheck struct {
	port portRole
	// named makes the check refer to the peers' port "health", so that moving it edits the peers and not the spec.
	named bool
	// tcpSocket makes it a TCP check. Otherwise it gets /ready over HTTP.
	tcpSocket bool
}

var noCheck peerCheck

func (c peerCheck) byName() peerCheck {
	c.named = true
	return c
}

// checkedPeer answers with its name, and passes every health check until fail is called.
type checkedPeer struct {
	listeners map[portRole]net.Listener
	unready   map[portRole]*atomic.Bool
}

// fail makes one check fail from now on. It closes no open connection.
func (p checkedPeer) fail(check peerCheck) {
	if check.tcpSocket {
		_ = p.listeners[check.port].Close()
	} else {
		p.unready[check.port].Store(true)
	}
}

func startCheckedPeer(t *testing.T, name, address string, ports map[portRole]int, proxyProtocol bool) checkedPeer {
	t.Helper()
	peer := checkedPeer{listeners: map[portRole]net.Listener{}, unready: map[portRole]*atomic.Bool{}}
	for role, port := range ports {
		listener, err := net.Listen("tcp", framework.HostPort(address, port))
		framework.Must(t, err)
		if proxyProtocol && role == trafficPort {
			listener = &proxyproto.Listener{
				Listener:   listener,
				ConnPolicy: func(proxyproto.ConnPolicyOptions) (proxyproto.Policy, error) { return proxyproto.REQUIRE, nil },
			}
		}
		unready := new(atomic.Bool)
		peer.listeners[role], peer.unready[role] = listener, unready
		server := httpServer(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/ready" && unready.Load():
				w.WriteHeader(http.StatusServiceUnavailable)
			case r.URL.Path != "/ready" && role != trafficPort:
				t.Errorf("%s got traffic on its %s port", name, role)
			}
			_, _ = io.WriteString(w, name)
		})
		t.Cleanup(func() { _ = server.Close() })
		go func() { _ = server.Serve(listener) }()
	}
	return peer
}

// editedBalancer is a balancer with the backends a, b and c. A test edits request, and calls apply.
type editedBalancer struct {
	provider hostProvider
	request  provider.Request
	address  string
	// ports are the same on every peer, since each has an address of its own.
	ports map[portRole]int
	peers map[string]checkedPeer
}

func newEditedBalancer(t *testing.T, p hostProvider, proxyProtocol bool) *editedBalancer {
	t.Helper()
	b := &editedBalancer{
		provider: p,
		ports:    map[portRole]int{trafficPort: framework.FreePort(), secondPort: framework.FreePort(), thirdPort: framework.FreePort()},
		peers:    map[string]checkedPeer{},
	}
	b.request, b.address = newRequest()
	b.request.Spec.Listeners[0].TargetPort = new(intstr.FromString("http"))
	b.request.Spec.DrainTimeoutSeconds = new(int32(shortDrainSeconds))
	b.request.Spec.ProxyProtocol = &proxyProtocol
	for i, name := range []string{"a", "b", "c"} {
		address := fmt.Sprintf("127.0.1.%d", i+1)
		b.peers[name] = startCheckedPeer(t, name, address, b.ports, proxyProtocol)
		backend := backendAt(name, address, b.ports[trafficPort])
		backend.Ports[0].Name = "http"
		b.request.Backends = append(b.request.Backends, backend)
	}
	return b
}

func tcpPort(name string, port int) v1alpha1.PeerPort {
	return v1alpha1.PeerPort{Name: name, Port: int32(port), Protocol: v1alpha1.ProtocolTCP}
}

func (b *editedBalancer) setCheck(check peerCheck) {
	if check == noCheck {
		b.request.Spec.HealthCheck = nil
		return
	}
	port := intstr.FromInt(b.ports[check.port])
	if check.named {
		port = intstr.FromString("health")
		for i := range b.request.Backends {
			b.request.Backends[i].Ports = []v1alpha1.PeerPort{tcpPort("http", b.ports[trafficPort]), tcpPort("health", b.ports[check.port])}
		}
	}
	// One failure is enough to cut a session, so the test notices even one check on the wrong port.
	probe := &v1alpha1.Probe{PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 1}
	if check.tcpSocket {
		probe.TCPSocket = &v1alpha1.TCPSocketAction{Port: &port}
	} else {
		probe.HTTPGet = &v1alpha1.HTTPGetAction{Port: &port, Path: "/ready"}
	}
	b.request.Spec.HealthCheck = probe
}

// expectCheckInForce fails the check on a and then on b. Each must lose its session and its clients.
func (b *editedBalancer) expectCheckInForce(t *testing.T, check peerCheck, sessions map[string]*framework.Session) {
	t.Helper()
	b.peers["a"].fail(check)
	sessions["a"].AwaitCut(t)
	b.expectClientsOnlyOn(t, "b", "c")
	sessions["b"].Expect(t, "b")

	// Adding a balancer makes HAProxy reload, and its new worker must run the same check.
	other, _ := newRequest()
	_, err := b.provider.Ensure(t.Context(), other)
	framework.Must(t, err)
	b.peers["b"].fail(check)
	sessions["b"].AwaitCut(t)
	b.expectClientsOnlyOn(t, "c")
}

func (b *editedBalancer) apply(t *testing.T) {
	t.Helper()
	// A provider may keep its arguments, so the test's later edits must not reach them.
	request := b.request
	request.Backends = slices.Clone(request.Backends)
	status, err := b.provider.Ensure(t.Context(), request)
	if err != nil || len(status.Skipped) > 0 || status.Degraded != "" {
		t.Fatalf("Ensure = %+v, %v", status, err)
	}
}

// awaitClientsOfAll waits until every backend gets connections, and returns the backend of each client.
func (b *editedBalancer) awaitClientsOfAll(t *testing.T) map[string]string {
	t.Helper()
	// The proxy uses a backend only after its first check, and keeps a client where it
	// first sent it. So each try comes from a new address.
	reached, tries := map[string]bool{}, 0
	framework.Within(t, 30*time.Second, "every backend to get connections", func() error {
		tries++
		name, err := framework.GetFrom(fmt.Sprintf("127.1.%d.%d", tries/250, tries%250+1), "http://"+b.address)
		if err != nil {
			return err
		}
		if reached[name] = true; len(reached) < len(b.peers) {
			return fmt.Errorf("only %v did", reached)
		}
		return nil
	})
	return framework.BackendsByClient(t, b.address)
}

// openSessions returns a session to each backend, by the backend's name.
func (b *editedBalancer) openSessions(t *testing.T, clients map[string]string) map[string]*framework.Session {
	t.Helper()
	sessions := map[string]*framework.Session{}
	for client, backend := range clients {
		if sessions[backend] == nil {
			sessions[backend] = framework.OpenSessionFrom(t, client, b.address)
			sessions[backend].Expect(t, backend)
		}
	}
	if len(sessions) != len(b.peers) {
		t.Fatalf("some backend has no client: %v", clients)
	}
	return sessions
}

func (b *editedBalancer) expectClientsOnlyOn(t *testing.T, want ...string) {
	t.Helper()
	got := slices.Compact(slices.Sorted(maps.Values(framework.BackendsByClient(t, b.address))))
	if !slices.Equal(got, want) {
		t.Fatalf("new connections go to %q, want %q", got, want)
	}
}

func (b *editedBalancer) awaitConnected(t *testing.T, want ...string) {
	t.Helper()
	framework.Within(t, 30*time.Second, "Connected to name the backends with sessions", func() error {
		got, err := b.provider.Connected(t.Context(), b.request.Ref)
		if slices.Sort(got); err == nil && !slices.Equal(got, want) {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return err
	})
}

func expectOpen(t *testing.T, period time.Duration, sessions map[string]*framework.Session) {
	t.Helper()
	framework.Consistently(t, period, "the sessions to stay open", func() (err error) {
		for _, session := range sessions {
			err = errors.Join(err, session.Check())
		}
		return err
	})
}

// expectSameBackends fails the test if a client has changed backend, unless mayMove allows that.
func expectSameBackends(t *testing.T, before, after map[string]string, mayMove func(from, to string) bool) {
	t.Helper()
	var moves []string
	for client, from := range before {
		if to := after[client]; to != from && !mayMove(from, to) {
			moves = append(moves, fmt.Sprintf("%s from %s to %s", client, from, to))
		}
	}
	if len(moves) > 0 {
		t.Errorf("%d of %d clients moved to another backend, such as %s", len(moves), len(before), slices.Min(moves))
	}
}
