package integration

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/testport"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func listen(t *testing.T) (net.Listener, int32) {
	t.Helper()
	listener, port := testport.Integration.Listen(t)
	t.Cleanup(func() { _ = listener.Close() })
	return listener, int32(port)
}

// addServer starts a TCP server and registers it as a peer. It sends its name and waits for the client to
// close.
func (s *testNamespace) addServer(name string, changes ...func(*v1alpha1.PeerEndpointSpec)) net.Listener {
	listener, port := listen(s.T)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = fmt.Fprintln(conn, name)
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
	s.addPeer(name, append(changes, func(spec *v1alpha1.PeerEndpointSpec) { spec.Ports[0].Port = port })...)
	return listener
}

func proxyOn(port int32) func(*v1alpha1.LBBindingSpec) {
	return func(spec *v1alpha1.LBBindingSpec) { spec.Provider, spec.Ports[0].Port = "", port }
}

func (s *testNamespace) addProxy(name string) (port int32) {
	listener, port := listen(s.T)
	must(s.T, listener.Close())
	s.addBinding(name, proxyOn(port))
	return port
}

func connect(port int32) (conn net.Conn, name string, err error) {
	if conn, err = net.Dial("tcp", fmt.Sprintf("127.0.0.1:%d", port)); err != nil {
		return nil, "", err
	}
	_ = conn.SetDeadline(time.Now().Add(waitTimeout))
	if name, err = bufio.NewReader(conn).ReadString('\n'); err != nil {
		_ = conn.Close()
	}
	return conn, strings.TrimSpace(name), err
}

func answeredBy(port int32, want ...string) func() error {
	return func() error {
		seen := map[string]bool{}
		for range 6 {
			conn, name, err := connect(port)
			if err != nil {
				return err
			}
			seen[name] = true
			_ = conn.Close()
		}
		if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, want) {
			return fmt.Errorf("answered by %v, want %v", got, want)
		}
		return nil
	}
}

func TestTrafficFollowsProbesAndDrains(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addServer("a")
	probed := s.addServer("b", func(spec *v1alpha1.PeerEndpointSpec) {
		spec.Probe = &v1alpha1.Probe{PeriodSeconds: 1, FailureThreshold: 1}
	})
	port := s.addProxy("web")
	eventually(t, answeredBy(port, "a", "b"))
	must(t, probed.Close())
	eventually(t, s.peerIs("b", "Ready", "False/NotReady", "refused"))
	eventually(t, answeredBy(port, "a"))

	conn, _, err := connect(port)
	must(t, err)
	s.addServer("c")
	s.patchPeer("a", `{"spec":{"drain":true}}`)
	eventually(t, answeredBy(port, "c"))
	eventually(t, s.peerIs("a", "Drained", "False/Draining", "connections through the binding web"))
	must(t, conn.Close())
	eventually(t, s.peerIs("a", "Drained", "True/Drained"))
	eventually(t, func() error {
		if got, want := *s.binding("web").Status.Backends, (v1alpha1.BackendCounts{Total: 3, Ready: 1, Draining: 1}); got != want {
			return fmt.Errorf("the counts are %+v, want %+v", got, want)
		}
		return nil
	})
}

func TestMistakesShowInStatus(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addServer("a")

	squatter, occupied := listen(t)
	s.addBinding("occupied", proxyOn(occupied))
	eventually(t, s.bindingIs("occupied", "Accepted", "False/Conflict", fmt.Sprint(occupied), "already in use", "choose another port"))
	must(t, squatter.Close())
	eventually(t, answeredBy(occupied, "a"))
	eventually(t, s.bindingIs("occupied", "Stalled", ""))

	s.addBinding("second", proxyOn(occupied))
	eventually(t, s.bindingIs("second", "Accepted", "False/Conflict"))
	s.patchBinding("occupied", `{"spec":{"ports":[{"port":`+fmt.Sprint(occupied)+`,"targetPort":"pg"}]}}`)
	eventually(t, s.bindingIs("occupied", "Ready", "False/NoReadyBackends", "a is skipped", "no TCP port"))
	if skipped := s.binding("occupied").Status.Skipped; len(skipped) != 1 || skipped[0].Reason != v1alpha1.ReasonNoTargetPort {
		t.Errorf("skipped is %v", skipped)
	}
	s.deleteBinding("occupied")
	eventually(t, s.bindingIs("second", "Ready", "True/Ready"))

	s.addBinding("unknown", func(spec *v1alpha1.LBBindingSpec) { spec.Provider = "f5" })
	eventually(t, s.bindingIs("unknown", "Accepted", "False/UnknownProvider", "f5", "fake, proxy"))
	s.deleteBinding("unknown")
	eventually(t, s.bindingGone("unknown"))

	s.addBinding("nodes", func(spec *v1alpha1.LBBindingSpec) {
		spec.NodeSelector, spec.PeerSelector = spec.PeerSelector, nil
		spec.Ports[0].TargetPort = new(intstr.FromString("8080"))
	})
	eventually(t, s.bindingIs("nodes", "Accepted", "False/Unsupported", "standalone"))
}

func TestProbedPeersThatFallSilentTogetherAreKept(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	var hanging atomic.Bool
	backend := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		if hanging.Load() {
			<-req.Context().Done()
		}
	}))
	defer backend.Close()
	s.addBinding("web")
	for _, name := range []string{"a", "b", "c"} {
		s.addPeer(name, func(spec *v1alpha1.PeerEndpointSpec) {
			spec.Ports[0].Port = int32(backend.Listener.Addr().(*net.TCPAddr).Port)
			spec.Probe = &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}, PeriodSeconds: 1, FailureThreshold: 3}
		})
	}
	eventually(t, s.sendsTo("web", "a,b,c"))
	hanging.Store(true)
	eventually(t, s.bindingIs("web", "Degraded", "True/LivenessLost", "3 of them"))
	must(t, s.sendsTo("web", "a,b,c")())
}
