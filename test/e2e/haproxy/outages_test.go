//go:build e2e

package haproxy

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// powerOff ends a balancer host's peer-balancer and its HAProxy at once.
func powerOff(t testing.TB, e *framework.Balancer, port int) {
	t.Helper()
	e.Kill(t)
	framework.Must(t, e.HAProxy.Signal(syscall.SIGKILL))
	framework.Eventually(t, "HAProxy to end", func() error {
		if framework.Dial(e.At(port)) == nil {
			return errors.New("it still listens")
		}
		return nil
	})
}

func TestBalancerOutlivesTheServerAndItself(t *testing.T) {
	t.Parallel()
	e := framework.NewBalancer(t, nil)
	s := startWithEdges(t, e)
	s.addPeer(t, "a", framework.Loopback)
	port := s.addBinding(t, "web")
	address := e.At(port)
	longSession := framework.OpenSession(t, address)
	workers := e.HAProxy.Workers(t)
	load := framework.StartHTTPLoad(t, 100, "http://"+address)

	for _, process := range []*framework.Process{s.Process, e.Process} {
		process.Kill(t)
		framework.Consistently(t, 500*time.Millisecond, "traffic", func() error { return reaches(address, "a") })
	}
	e.Start(t)
	s.Start(t)
	s.WaitReady(t)
	s.addPeer(t, "b", framework.Loopback)
	awaitReaches(t, address, "a", "b")
	s.awaitCondition(t, "web", v1alpha1.ConditionDegraded, metav1.ConditionFalse)
	if got := e.HAProxy.Workers(t); !slices.Equal(got, workers) {
		t.Errorf("HAProxy's workers are %v, and were %v: it was not adopted as it ran", got, workers)
	}
	longSession.Expect(t, "a")
	load.StopClean(t)

	// A reboot of the balancer host, with no server in reach.
	s.removePeer(t, "a")
	awaitReaches(t, address, "b")
	s.Kill(t)
	if code := e.Stop(t); code != 0 {
		t.Errorf("peer-balancer exited with status %d on SIGTERM", code)
	}
	framework.Must(t, reaches(address, "b"))
	e.Start(t)
	powerOff(t, e, port)
	e.Start(t)
	awaitReaches(t, address, "b")
}

func TestBalancerHostsConvergeAfterAPartition(t *testing.T) {
	t.Parallel()
	backendAddress, cutHost := framework.NewAddress(t), framework.NewHost(t)
	// The balancer host that will be cut off is listed first, where it could delay calls to the other.
	cut, well := framework.NewBalancer(t, cutHost), framework.NewBalancer(t, framework.NewHost(t))
	s := startWithEdges(t, cut, well)
	s.addPeer(t, "a", backendAddress)
	web, doomed := s.addBinding(t, "web"), s.addBinding(t, "doomed")
	awaitEqual := func(servers int) {
		t.Helper()
		framework.Within(t, 30*time.Second, "the hosts to be equal", func() error {
			if a, b := cut.HAProxy.Servers(t), well.HAProxy.Servers(t); !slices.Equal(a, b) || len(a) != servers {
				return fmt.Errorf("one has %q and the other %q, want %d servers", a, b, servers)
			}
			return nil
		})
		s.awaitCondition(t, "web", v1alpha1.ConditionDegraded, metav1.ConditionFalse)
	}
	awaitEqual(2)
	load := framework.StartHTTPLoad(t, 50, "http://"+well.At(web))

	cutHost.Cut(t)
	s.addPeer(t, "b", backendAddress)
	awaitReaches(t, well.At(web), "a", "b")
	s.removePeer(t, "a")
	awaitReaches(t, well.At(web), "b")
	degraded := s.awaitCondition(t, "web", v1alpha1.ConditionDegraded, metav1.ConditionTrue)
	if !strings.Contains(degraded.Message, cut.URL()) || strings.Contains(degraded.Message, well.URL()) {
		t.Errorf("Degraded says %q, and should name only %s", degraded.Message, cut.URL())
	}
	late := s.addBinding(t, "late")
	framework.Must(t, s.bindings.Delete(t.Context(), "doomed", metav1.DeleteOptions{}))
	framework.Eventually(t, "the deletion on the host in reach", func() error {
		if framework.Dial(well.At(doomed)) == nil {
			return errors.New("it still listens")
		}
		return nil
	})
	framework.Eventually(t, "the binding to stay, and say why", func() error {
		if got := s.awaitCondition(t, "doomed", v1alpha1.ConditionReady, metav1.ConditionFalse); !strings.Contains(got.Message, cut.URL()) {
			return fmt.Errorf("it has %+v", got)
		}
		return nil
	})

	cutHost.Heal(t)
	healed := time.Now()
	awaitEqual(2)
	t.Logf("equal %v after the healing", time.Since(healed))
	awaitReaches(t, cut.At(late), "b")
	framework.Eventually(t, "the deletion to finish", func() error {
		if _, err := s.bindings.Get(t.Context(), "doomed", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return fmt.Errorf("getting the binding: %v", fmt.Sprint(err))
		}
		return nil
	})

	// The balancer host is reinstalled, and comes back with no state.
	powerOff(t, cut, web)
	framework.Must(t, os.RemoveAll(cut.StateDir))
	cut.Start(t)
	awaitEqual(2)
	awaitReaches(t, cut.At(web), "b")
	load.StopClean(t)
}

func TestBalancerRefusesADeposedLeader(t *testing.T) {
	t.Parallel()
	e := framework.NewBalancer(t, nil)
	s := startWithEdges(t, e)
	s.addPeer(t, "a", framework.Loopback)
	address := e.At(s.addBinding(t, "web"))

	// A replica with the right certificate, and the term of the leader before the restart.
	deposed, err := remote.New(remote.Config{URLs: []string{e.URL()}, CAFile: s.PKI("balancer-ca.crt"), CertFile: filepath.Join(s.DataDir, "run", "replica.pem")})
	framework.Must(t, err)
	content, err := os.ReadFile(filepath.Join(e.StateDir, "term"))
	framework.Must(t, err)
	term, err := strconv.ParseInt(strings.TrimSpace(string(content)), 10, 64)
	framework.Must(t, err)
	ctx := fencing.WithTerm(t.Context(), term)
	refs, err := deposed.List(ctx)
	if err != nil || len(refs) != 1 {
		t.Fatalf("List = %v, %v", refs, err)
	}

	s.Restart(t)
	s.WaitReady(t)
	s.addPeer(t, "b", framework.Loopback)
	awaitReaches(t, address, "a", "b")
	// The balancer host must remember the term without help from the server.
	s.Kill(t)
	e.Restart(t)
	e.WaitListening(t)

	emptied, _ := newRequest()
	emptied.Ref = refs[0]
	_, ensureErr := deposed.Ensure(ctx, emptied)
	for _, err := range []error{ensureErr, deposed.Delete(ctx, emptied.Balancer)} {
		if err == nil || !strings.Contains(err.Error(), fmt.Sprintf("term %d is over", term)) {
			t.Errorf("the deposed leader's call gave error %v", err)
		}
	}
	framework.Must(t, reaches(address, "a", "b"))
}

func TestBalancerWithNoBindingIsReportedAndKept(t *testing.T) {
	t.Parallel()
	e := framework.NewBalancer(t, nil)
	s := startWithEdges(t, e)
	s.addPeer(t, "a", framework.Loopback)
	port := s.addBinding(t, "web")
	s.Kubectl(t, "patch", "lbbinding", "web", "--type=merge", `--patch={"spec":{"deletionPolicy":"Retain"}}`)
	s.Kubectl(t, "delete", "lbbinding", "web")
	s.SetFlags("--resync-period=1s")
	s.Restart(t)
	s.WaitReady(t)
	awaitOrphans := func(want float64) {
		t.Helper()
		framework.Eventually(t, "the count of balancers with no binding", func() error {
			if got := s.Metric(t, "peer_apiserver_orphaned_balancers", `provider="edge"`); got != want {
				return fmt.Errorf("it is %v, want %v", got, want)
			}
			return nil
		})
	}
	awaitOrphans(1)
	if !regexp.MustCompile(`has no binding.*default/web`).MatchString(s.Log()) {
		t.Error("the log does not name the balancer")
	}
	framework.Must(t, reaches(e.At(port), "a"))

	framework.Must(t, s.createBinding(t, "web", port))
	awaitOrphans(0)
	s.awaitCondition(t, "web", v1alpha1.ConditionReady, metav1.ConditionTrue)
}
