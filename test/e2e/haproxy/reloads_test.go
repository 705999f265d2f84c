//go:build e2e

package haproxy

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestHAProxyFollows200ChangesWithNoReload(t *testing.T) {
	t.Parallel()
	s, h := startWithHAProxy(t)
	s.addPeer(t, "peer-0", framework.Loopback)
	address := loopback(s.addBinding(t, "web"))
	longSession := framework.OpenSession(t, address)
	reloads := h.Reloads(t)
	load := framework.StartHTTPLoad(t, 200, "http://"+address)

	// Each change is seen in HAProxy before the next is made, so none is folded into another.
	awaitServers := func(count int) {
		t.Helper()
		framework.Must(t, wait.PollUntilContextTimeout(t.Context(), 2*time.Millisecond, framework.Timeout, true, func(context.Context) (bool, error) {
			return len(h.Servers(t)) == count, nil
		}))
	}
	for i := range 100 {
		s.addPeer(t, fmt.Sprint("peer-", i+1), framework.Loopback)
		awaitServers(2)
		if leaving := fmt.Sprint("peer-", i); i%2 == 0 {
			s.removePeer(t, leaving)
		} else {
			s.patchPeer(t, leaving, `{"drain":true}`)
		}
		awaitServers(1)
	}
	if got := h.Reloads(t) - reloads; got != 0 {
		t.Errorf("the changes took %d reloads", got)
	}
	longSession.Expect(t, "peer-0")
	want := h.Servers(t)
	// A change reaches HAProxy first and the file second, so wait for the status, which follows both.
	s.Kubectl(t, "wait", "--for=condition=Drained", "pep/peer-99", "--timeout=100s")

	// First an operator's reload, which has only the file to go by, and then one of ours.
	s.Freeze(t)
	framework.Must(t, syscall.Kill(h.Master(), syscall.SIGUSR2))
	framework.Eventually(t, "the reload", func() error {
		if workers := h.Workers(t); len(workers) != 2 {
			return fmt.Errorf("the workers are %v", workers)
		}
		return nil
	})
	awaitReaches(t, address, "peer-100")
	s.Resume(t)
	s.addBinding(t, "other")
	if got := h.Servers(t); len(got) != 2 || !slices.Contains(got, want[0]) {
		t.Errorf("after the reloads the servers are %q, want %q and the other binding's", got, want)
	}
	framework.Must(t, reaches(address, "peer-100"))
	longSession.Expect(t, "peer-0")
	result := load.StopClean(t)
	t.Logf("%d requests reached %d backends", result.Succeeded, len(result.Answers))
}

func TestHAProxyTakes200BindingsInAFewReloads(t *testing.T) {
	t.Parallel()
	const bindings, handful = 200, 10
	s, h := startWithHAProxy(t)
	s.addPeer(t, "a", framework.Loopback)
	load := framework.StartHTTPLoad(t, 50, "http://"+loopback(s.addBinding(t, "first")))
	before := h.Reloads(t)

	var ports []int
	var creates errgroup.Group
	creates.SetLimit(50)
	for i := range bindings {
		port := framework.FreePort()
		ports = append(ports, port)
		creates.Go(func() error { return s.createBinding(t, fmt.Sprint("web-", i), port) })
	}
	framework.Must(t, creates.Wait())
	for _, port := range ports {
		awaitReaches(t, loopback(port), "a")
	}
	framework.Eventually(t, "all to be Ready", func() error {
		list, err := s.bindings.List(t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, binding := range list.Items {
			if !meta.IsStatusConditionTrue(binding.Status.Conditions, v1alpha1.ConditionReady) {
				return fmt.Errorf("%s has %+v", binding.Name, binding.Status.Conditions)
			}
		}
		return nil
	})
	reloads := h.Reloads(t) - before
	if t.Logf("%d bindings took %d reloads", bindings, reloads); reloads > handful {
		t.Errorf("that is more than %d", handful)
	}
	load.StopClean(t)
}

func TestHAProxyRefusesAnOccupiedPortAndSparesTheNeighbour(t *testing.T) {
	t.Parallel()
	s, h := startWithHAProxy(t)
	s.addPeer(t, "a", framework.Loopback)
	load := framework.StartHTTPLoad(t, 200, "http://"+loopback(s.addBinding(t, "neighbour")))
	before := h.Reloads(t)

	port := framework.FreePort()
	squatter := occupy(t, port)
	framework.Must(t, s.createBinding(t, "late", port))
	accepted := s.awaitCondition(t, "late", v1alpha1.ConditionAccepted, metav1.ConditionFalse)
	if accepted.Reason != v1alpha1.ReasonConflict || !strings.Contains(accepted.Message, loopback(port)+" is already in use") {
		t.Errorf("Accepted is %+v", accepted)
	}
	if got := h.Reloads(t) - before; got != 0 {
		t.Errorf("the refused binding took %d reloads", got)
	}
	awaitReaches(t, loopback(s.addBinding(t, "meanwhile")), "a")

	framework.Must(t, squatter.Close())
	s.awaitCondition(t, "late", v1alpha1.ConditionReady, metav1.ConditionTrue)
	framework.Must(t, reaches(loopback(port), "a"))
	load.StopClean(t)
}
