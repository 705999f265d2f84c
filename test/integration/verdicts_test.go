package integration

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// addDatabase is addServer with a second port, whose HTTP server says whether it is the primary.
func (s *testNamespace) addDatabase(name string, isPrimary bool, changes ...func(*v1alpha1.PeerEndpointSpec)) (primary *atomic.Bool) {
	primary = &atomic.Bool{}
	primary.Store(isPrimary)
	role := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if !primary.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	s.Cleanup(role.Close)
	s.addServer(name, append(changes, func(spec *v1alpha1.PeerEndpointSpec) {
		spec.Ports = append(spec.Ports, v1alpha1.PeerPort{Name: "role", Port: int32(role.Listener.Addr().(*net.TCPAddr).Port)})
	})...)
	return primary
}

// addPrimaryProxy adds the binding db, which sends to the primary among the peers of addDatabase.
func (s *testNamespace) addPrimaryProxy(policy v1alpha1.LivenessLossPolicy) (port int32) {
	listener, port := listen(s.T)
	must(s.T, listener.Close())
	s.addBinding("db", proxyOn(port), func(spec *v1alpha1.LBBindingSpec) {
		spec.Ports[0].TargetPort, spec.OnLivenessLoss = new(intstr.FromString("http")), policy
		spec.HealthCheck = &v1alpha1.Probe{
			HTTPGet: &v1alpha1.HTTPGetAction{Port: new(intstr.FromString("role"))}, PeriodSeconds: 1, TimeoutSeconds: 5, FailureThreshold: 1,
		}
	})
	return port
}

func (s *testNamespace) countsAre(binding string, want v1alpha1.BackendCounts) func() error {
	return func() error {
		if got := s.binding(binding).Status.Backends; got == nil || *got != want {
			return fmt.Errorf("the counts are %+v, want %+v", got, want)
		}
		return nil
	}
}

func TestStatusFollowsTheBalancersCheck(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	a := s.addDatabase("a", false)
	s.addDatabase("b", false)
	s.addDatabase("c", false)
	port := s.addPrimaryProxy("")
	eventually(t, func() error {
		counts := s.binding("db").Status.Backends
		if counts != nil && counts.Ready > 0 {
			t.Fatalf("no backend has ever passed, but the counts are %+v", counts)
		}
		return s.countsAre("db", v1alpha1.BackendCounts{Total: 3, Failing: 3})()
	})
	must(t, s.bindingIs("db", "Ready", "False/ChecksFailing", "a: ", "503")())

	a.Store(true)
	eventually(t, s.countsAre("db", v1alpha1.BackendCounts{Total: 3, Ready: 1, Failing: 2}))
	must(t, s.bindingIs("db", "Ready", "True/Ready")())
	must(t, s.bindingIs("db", "Degraded", "")())
	must(t, answeredBy(port, "a")())
	eventually(t, s.eventsAre("involvedObject.name=db,reason=BackendPassing", "BackendPassing"))
	eventually(t, s.eventsAre("involvedObject.name=db,reason=BackendFailing", "BackendFailing,BackendFailing,BackendFailing"))
}

func TestATrustedCheckOutlastsTheAgents(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	a := s.addDatabase("a", true, leased(2), func(spec *v1alpha1.PeerEndpointSpec) { spec.Lease.DeleteAfterExpirySeconds = new(int32(0)) })
	b := s.addDatabase("b", false, leased(2))
	killAgentA, killAgentB := s.keepRenewing("a"), s.keepRenewing("b")
	port := s.addPrimaryProxy(v1alpha1.LivenessLossTrustHealthCheck)
	oneOfTwo := s.countsAre("db", v1alpha1.BackendCounts{Total: 2, Ready: 1, Failing: 1})
	eventually(t, answeredBy(port, "a"))

	killAgentA()
	eventually(t, s.peerIs("a", "Ready", "False/LeaseExpired"))
	consistently(t, time.Second, answeredBy(port, "a"))
	must(t, oneOfTwo())
	must(t, s.bindingIs("db", "Degraded", "")())

	killAgentB()
	eventually(t, s.peerIs("b", "Ready", "False/LeaseExpired"))
	s.server.restart(t)
	eventually(t, answeredBy(port, "a"))
	eventually(t, oneOfTwo)

	// The replica is promoted without its agent, and the old primary can go once it fails.
	a.Store(false)
	b.Store(true)
	eventually(t, answeredBy(port, "b"))
	eventually(t, s.peerGone("a"))
	eventually(t, s.countsAre("db", v1alpha1.BackendCounts{Total: 1, Ready: 1}))
}

func TestATrustedCheckThatIsNotReportedDegradesTheBinding(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(2))
	s.addPeer("b")
	killAgent := s.keepRenewing("a")
	s.addBinding("db", func(spec *v1alpha1.LBBindingSpec) {
		spec.OnLivenessLoss, spec.HealthCheck = v1alpha1.LivenessLossTrustHealthCheck, &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{}}
	})
	eventually(t, s.sendsTo("db", "a,b"))
	killAgent()
	eventually(t, s.bindingIs("db", "Degraded", "True/ChecksUnknown"))
	must(t, s.sendsTo("db", "a,b")())
}

func TestTheViewOfAProviderWithoutReportsSaysWhatADrainWaitsFor(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a")
	s.addPeer("b")
	s.addBinding("web")
	eventually(t, s.sendsTo("web", "a,b"))
	s.patchPeer("a", `{"spec":{"drain":true}}`)
	eventually(t, func() error {
		view, err := s.bindings().GetBackends(t.Context(), "web", metav1.GetOptions{})
		if err != nil {
			return err
		}
		if a, b := view.Backends[0], view.Backends[1]; a.Ready || a.Reason != v1alpha1.ReasonDraining || !strings.Contains(a.DrainWaitsFor, "does not report connections") ||
			!b.Ready || b.DrainWaitsFor != "" || b.Connections != nil {
			return fmt.Errorf("the view is %+v", view.Backends)
		}
		return nil
	})
}
