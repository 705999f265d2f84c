package haproxy

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func checkOn(port intstr.IntOrString) func(*provider.Request) {
	return func(r *provider.Request) {
		r.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{Port: &port}}
	}
}

// identities returns what HAProxy knows each server by: its name for sessions, and its number for affinity.
func identities(b *balancer) (all []string) {
	for _, s := range b.Servers {
		all = append(all, fmt.Sprint(b.key(&s), " ", s.Number, " ", s.State))
	}
	return all
}

func restarted(t *testing.T, b *balancer) *balancer {
	t.Helper()
	all, err := decodeState(encodeState(balancers{b.ID: b}))
	if err != nil {
		t.Fatal(err)
	}
	return all[b.ID]
}

func TestNoEditOfACheckOrWeightMakesANewServer(t *testing.T) {
	edits := map[string]func(*provider.Request){
		"no check":         nil,
		"the traffic port": func(r *provider.Request) { r.Spec.HealthCheck = &v1alpha1.Probe{} },
		"a numbered port":  checkOn(intstr.FromInt32(9000)),
		"a named port":     checkOn(intstr.FromString("health")),
		"a named port that moved": func(r *provider.Request) {
			checkOn(intstr.FromString("health"))(r)
			r.Backends[0].Ports[1].Port++
		},
		"gRPC": func(r *provider.Request) {
			r.Spec.HealthCheck = &v1alpha1.Probe{GRPC: &v1alpha1.GRPCAction{Port: new(intstr.FromInt32(9001))}}
		},
		"other weights": func(r *provider.Request) { r.Backends[0].Weight, r.Backends[1].Weight = 0, 7 },
	}
	for from, before := range edits {
		for to, after := range edits {
			old := mustBuild(t, nil, healthy(before), epoch)
			edited := restarted(t, mustBuild(t, old, healthy(after), epoch))
			if diff := cmp.Diff(identities(old), identities(edited)); diff != "" {
				t.Errorf("from %s to %s (-before +after):\n%s", from, to, diff)
			}
			undone := mustBuild(t, edited, healthy(before), epoch)
			if diff := cmp.Diff(string(old.appendEntry(nil)), string(undone.appendEntry(nil))); diff != "" {
				t.Errorf("from %s to %s and back, the stored state differs:\n%s", from, to, diff)
			}
		}
	}
}

// The figures are the first release's. Balancer hosts of both versions must hash clients alike.
func TestANewServerGetsTheReleasedNameAndNumber(t *testing.T) {
	for want, change := range map[string]func(*provider.Request){
		"id:15432/a:f1395f22 442456 Ready": nil,
		"id:15432/a:e36b49ae 264353 Ready": checkOn(intstr.FromString("health")),
		"id:15432/a:021b1d07 901988 Ready": checkOn(intstr.FromInt32(9000)),
	} {
		b := mustBuild(t, nil, healthy(change), epoch)
		if got := identities(b)[0]; got != want || strings.Contains(string(b.appendEntry(nil)), "firstCheckPort") {
			t.Errorf("got %s, want %s; stored as %s", got, want, b.appendEntry(nil))
		}
	}
}

// The first release stored two servers for one backend after its check had moved.
func TestBothReleasedServersOfOneBackendKeepTheirNames(t *testing.T) {
	moved := checkOn(intstr.FromInt32(9000))
	stored := mustBuild(t, nil, healthy(moved), epoch)
	replaced := mustBuild(t, nil, healthy(nil), epoch).Servers[0]
	replaced.State, replaced.DrainingSince = hostlb.Unlisted, epoch
	stored.Servers = append([]hostlb.Server{replaced}, stored.Servers...)
	if diff := cmp.Diff(identities(stored), identities(mustBuild(t, stored, healthy(moved), epoch))); diff != "" {
		t.Errorf("-stored +after a request:\n%s", diff)
	}
}

func TestAServerReplacedByTheReleaseDrainsOnlyWithItsBackend(t *testing.T) {
	moved := checkOn(intstr.FromInt32(9000))
	stored := mustBuild(t, nil, healthy(moved), epoch).Balancer
	replaced := mustBuild(t, nil, healthy(nil), epoch).Servers[0]
	replaced.State, replaced.DrainingSince = hostlb.Unlisted, epoch
	stored.Servers = append(stored.Servers, replaced)
	b, err := newBalancer(stored, nil)
	if err != nil {
		t.Fatal(err)
	}
	later := epoch.Add(time.Hour)
	if again := mustBuild(t, b, healthy(moved), later); !b.Deadline().IsZero() || !again.Deadline().IsZero() {
		t.Errorf("a Ready backend would be cut at %v, or after a request at %v", b.Deadline(), again.Deadline())
	}
	request := healthy(moved)
	request.Backends[0].State = provider.BackendDraining
	for _, s := range mustBuild(t, b, request, later).Servers {
		if s.ServerID == replaced.ServerID && !s.DrainingSince.Equal(later) {
			t.Errorf("the drain of %s began at %v, want %v", serverName(&s), s.DrainingSince, later)
		}
	}
}

func TestAMovedCheckNeedsAReloadOnlyToSwitchTheProxyHeader(t *testing.T) {
	const traffic = 5432
	for _, test := range []struct {
		from, to              int32
		proxyProtocol, reload bool
	}{
		{from: traffic, to: 9000},
		{from: 9000, to: traffic},
		{from: 9000, to: 9001, proxyProtocol: true},
		{from: traffic, to: 9000, proxyProtocol: true, reload: true},
		{from: 9000, to: traffic, proxyProtocol: true, reload: true},
	} {
		request := func(port int32) *provider.Request {
			r := healthy(checkOn(intstr.FromInt32(port)))
			r.Spec.ProxyProtocol, r.Backends = &test.proxyProtocol, r.Backends[:1]
			return r
		}
		old := mustBuild(t, nil, request(test.from), epoch)
		l := liveServer{key: old.slots[0].key, exists: true, address: "192.0.2.1", port: "5432", checkPort: "0", weight: 1, checking: true}
		if test.from != traffic {
			l.checkPort = fmt.Sprint(test.from)
		}
		live, next := liveServers{l.key: l}, mustBuild(t, old, request(test.to), epoch)
		if err := checkHeadersMatch(next, live); errors.Is(err, errRefused) != test.reload || next.static != old.static || checkHeadersMatch(old, live) != nil {
			t.Errorf("%+v: got error %v", test, err)
		}
		want := []step{{fmt.Sprintf("set server %s check-port %d", l.key, test.to)}}
		if diff := cmp.Diff(want, serverSteps(next, live)); diff != "" && !test.reload {
			t.Errorf("%+v (-want +got):\n%s", test, diff)
		}
	}
}
