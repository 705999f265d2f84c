package proxy

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/testport"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// noAnswer is the status of a checked backend that keeps its checks waiting.
const noAnswer = 0

// checked is a greeter with a second port, which answers HTTP checks with status.
type checked struct {
	provider.Backend
	status atomic.Int32
}

func newChecked(t *testing.T, name string, status int32) *checked {
	c := &checked{Backend: greeter(t, name)}
	c.status.Store(status)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for c.status.Load() == noAnswer && r.Context().Err() == nil && t.Context().Err() == nil {
			time.Sleep(time.Millisecond)
		}
		w.WriteHeader(max(int(c.status.Load()), http.StatusOK))
	}))
	t.Cleanup(server.Close)
	c.Ports = append(c.Ports, v1alpha1.PeerPort{Name: "health", Port: int32(server.Listener.Addr().(*net.TCPAddr).Port), Protocol: v1alpha1.ProtocolTCP})
	return c
}

func (f *fixture) addCheck() {
	f.request.Spec.HealthCheck = &v1alpha1.Probe{
		HTTPGet:       &v1alpha1.HTTPGetAction{Port: new(intstr.FromString("health"))},
		PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1,
	}
}

// expectNoAnswer checks that a client reaches no backend, whether it is turned away or kept waiting.
func (f *fixture) expectNoAnswer() {
	f.Helper()
	conn, err := net.Dial("tcp", f.address.String())
	must(f, err)
	defer conn.Close()
	must(f, conn.SetDeadline(time.Now().Add(300*time.Millisecond)))
	first := make([]byte, 1)
	if n, _ := conn.Read(first); n > 0 {
		f.Errorf("a client reached %s", first)
	}
}

func (f *fixture) awaitAnswer(want string) (conn net.Conn) {
	f.Helper()
	eventually(f.T, "the answer "+want, func() bool {
		var got string
		conn, got = f.connect()
		return got == want
	})
	return conn
}

func TestARetryNeverGoesToABackendThatHasNotPassed(t *testing.T) {
	f := newFixture(t)
	f.addCheck()
	// Its check passes, and nothing listens on its traffic port.
	dead := newChecked(t, "a", http.StatusOK)
	closed, port := testport.Conformance.Listen(t)
	must(t, closed.Close())
	dead.Ports[0].Port = int32(port)
	f.ensure(dead.Backend, newChecked(t, "b", noAnswer).Backend, newChecked(t, "c", http.StatusServiceUnavailable).Backend)
	for range 3 {
		f.expectNoAnswer()
	}
}

func TestABackendThatIsListedAgainMustPassAgain(t *testing.T) {
	f := newFixture(t)
	f.addCheck()
	f.request.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
	a := newChecked(t, "a", http.StatusOK)
	f.ensure(a.Backend)
	f.awaitAnswer("a")
	f.ensure()
	a.status.Store(noAnswer)
	f.ensure(a.Backend)
	f.expectNoAnswer()
	a.status.Store(http.StatusOK)
	f.awaitAnswer("a")
}

func TestAFailingBackendStaysOut(t *testing.T) {
	for name, change := range map[string]func(*fixture, provider.Backend){
		"not ready": func(f *fixture, b provider.Backend) { b.State = provider.BackendNotReady; f.ensure(b) },
		"weight 0":  func(f *fixture, b provider.Backend) { b.Weight = 0; f.ensure(b) },
		"unlisted":  func(f *fixture, _ provider.Backend) { f.ensure() },
		"new check": func(f *fixture, _ provider.Backend) { f.addCheck(); f.request.Spec.HealthCheck.HTTPGet.Path = "/other" },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.addCheck()
			a := newChecked(t, "a", http.StatusServiceUnavailable)
			f.ensure(a.Backend)
			f.awaitAnswer("")
			a.status.Store(noAnswer)
			change(f, a.Backend)
			f.ensure(a.Backend)
			f.expectNoAnswer()
		})
	}
}

func TestAnAddedCheckSparesOnlyTheBackendsThatHaveTraffic(t *testing.T) {
	f := newFixture(t)
	a, b := newChecked(t, "a", noAnswer), newChecked(t, "b", noAnswer)
	b.State = provider.BackendNotReady
	f.ensure(a.Backend, b.Backend)
	f.addCheck()
	b.State = provider.BackendReady
	f.ensure(a.Backend, b.Backend)
	for range 4 {
		if _, got := f.connect(); got != "a" {
			t.Fatalf("read %q", got)
		}
	}
}

func TestAClientWaitsForTheFirstCheck(t *testing.T) {
	f := newFixture(t)
	f.addCheck()
	a := newChecked(t, "a", noAnswer)
	f.ensure(a.Backend)
	if _, got := f.connect(); got != "" {
		t.Fatalf("a client reached %s, whose check has not ended", got)
	}

	conn, err := net.Dial("tcp", f.address.String())
	must(t, err)
	defer conn.Close()
	// Clients are accepted in order, so the first is waiting by the time this one gives up.
	f.expectNoAnswer()
	a.status.Store(http.StatusOK)
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	if _, err := conn.Read(make([]byte, 1)); err != nil {
		t.Errorf("a client that came before the first pass read: %v", err)
	}
}

func TestTheMessageFollowsTheCause(t *testing.T) {
	f := newFixture(t)
	f.addCheck()
	a := newChecked(t, "a", http.StatusServiceUnavailable)
	f.ensure(a.Backend)
	for _, status := range []int32{http.StatusServiceUnavailable, http.StatusNotFound} {
		a.status.Store(status)
		eventually(t, "the message", func() bool { return strings.Contains(f.observe("a").Message, fmt.Sprint(" ", status)) })
	}
}
