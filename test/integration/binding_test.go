package integration

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestOneFailingBalancerDoesNotBlockOthers(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		fail          func(healed <-chan struct{}) error
		reason, words string
	}{
		"fails":  {func(<-chan struct{}) error { return errors.New("quota exceeded") }, "ProviderError", "quota exceeded"},
		"panics": {func(<-chan struct{}) error { panic("nil map") }, "ProviderError", "panicked: nil map"},
		"ignores its deadline": {func(healed <-chan struct{}) error {
			<-healed
			return errors.New("too late")
		}, "ProviderError", "provider"},
		"is provisioning": {func(<-chan struct{}) error {
			return &provider.RetryError{After: 100 * time.Millisecond, Message: "still provisioning"}
		}, "Pending", "still provisioning"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := shared.newNamespace(t)
			healed := make(chan struct{})
			shared.cloud.inject(s.key("bad"), fault{do: func(context.Context, string) error { return test.fail(healed) }})
			s.addPeer("a")
			s.addBinding("bad")
			s.addBinding("good")
			eventually(t, s.bindingIs("bad", "Programmed", "False/"+test.reason, test.words))
			s.addPeer("b")
			eventually(t, s.sendsTo("good", "a,b"))
			must(t, shared.client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(t.Context()).Error())

			shared.cloud.inject(s.key("bad"), fault{})
			close(healed)
			eventually(t, s.sendsTo("bad", "a,b"))
			eventually(t, s.bindingIs("bad", "Ready", "True/Ready"))
			shared.cloud.mu.Lock()
			defer shared.cloud.mu.Unlock()
			if shared.cloud.overlaps > 0 {
				t.Errorf("%d calls overlapped another for the same balancer", shared.cloud.overlaps)
			}
		})
	}
}

func TestPeerChangesNeverBypassABackoff(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	shared.cloud.inject(s.key("web"), fault{do: func(context.Context, string) error {
		return fmt.Errorf("wrapped: %w", &provider.RetryError{After: time.Hour, Message: "throttled"})
	}})
	s.addPeer("a")
	s.addBinding("web")
	s.addBinding("witness")
	eventually(t, s.bindingIs("web", "Programmed", "False/Pending"))
	s.addPeer("b")
	eventually(t, s.sendsTo("witness", "a,b"))
	if calls := shared.cloud.callsFor(s.key("web")); len(calls) != 1 {
		t.Errorf("got the calls %v, want one", calls)
	}

	// An edit to the spec may fix the error, so it skips the backoff.
	shared.cloud.inject(s.key("web"), fault{})
	s.patchBinding("web", `{"spec":{"ports":[{"port":81}]}}`)
	eventually(t, s.sendsTo("web", "a,b"))
}

func TestResyncRepairsDrift(t *testing.T) {
	t.Parallel()
	s := newServer(t, func(o *options.Options) { o.ResyncPeriod = time.Second }).newNamespace(t)
	s.addPeer("a")
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	version := s.binding("web").ResourceVersion
	for range 2 {
		s.server.cloud.mu.Lock()
		clear(s.server.cloud.balancers)
		s.server.cloud.mu.Unlock()
		eventually(t, s.sendsTo("web", "a"))
	}
	if now := s.binding("web").ResourceVersion; now != version {
		t.Error("a resync that found nothing to report wrote the binding")
	}
}

func TestRefusedSpecLeavesTheAppliedOneInForce(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a")
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))

	s.patchBinding("web", `{"spec":{"algorithm":"LeastConnections","ports":[{"port":81}],"peerSelector":{"matchLabels":{"app":"other"}}}}`)
	eventually(t, s.bindingIs("web", "Accepted", "False/Unsupported", "spec.algorithm"))
	must(t, s.bindingIs("web", "Stalled", "True/Unsupported")())
	s.addPeer("b")
	eventually(t, s.sendsTo("web", "a,b"))
	if port := s.binding("web").Status.AppliedSpec.Ports[0].Port; port != 80 {
		t.Errorf("appliedSpec has the port %d", port)
	}

	s.deleteBinding("web")
	eventually(t, s.bindingGone("web"))
	calls := shared.cloud.callsFor(s.key("web"))
	if diff := cmp.Diff([]string{"delete 80", "delete 81"}, calls[len(calls)-2:]); diff != "" {
		t.Errorf("deletion must use both specs:\n%s", diff)
	}
}

func TestRetainedBalancerIsAdoptedWithItsBackends(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a")
	s.addBinding("web", func(spec *v1alpha1.LBBindingSpec) { spec.DeletionPolicy = v1alpha1.DeletionPolicyRetain })
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	id := s.binding("web").Status.LoadBalancerID
	s.deleteBinding("web")
	eventually(t, s.bindingGone("web"))
	// The controller watches peers and bindings separately. The binding "witness" shows when it has seen that
	// peer a is gone.
	s.addBinding("witness")
	eventually(t, s.sendsTo("witness", "a"))
	must(t, s.peers().Delete(t.Context(), "a", metav1.DeleteOptions{}))
	eventually(t, s.sendsTo("witness", ""))

	s.addPeer("b", leased(600))
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Degraded", "True/Adopted"))
	calls := len(s.server.cloud.callsFor(s.key("web")))
	s.server.restart(t)
	eventually(t, s.called("web", calls+1))
	consistently(t, 300*time.Millisecond, s.sendsTo("web", "a"))
	if got := s.binding("web").Status.LoadBalancerID; got != id {
		t.Errorf("the ID changed from %s to %s", id, got)
	}

	must(t, s.heartbeat("b", v1alpha1.PeerLeaseSpec{Holder: "b"}))
	eventually(t, s.sendsTo("web", "b"))
	eventually(t, s.bindingIs("web", "Degraded", ""))
}

func (s *testNamespace) called(binding string, atLeast int) func() error {
	return func() error {
		if calls := s.server.cloud.callsFor(s.key(binding)); len(calls) < atLeast {
			return fmt.Errorf("the calls are %v, want %d", calls, atLeast)
		}
		return nil
	}
}

func TestFailedDeleteKeepsTheBindingUntilItWorks(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Programmed", "True/Programmed"))
	var failing atomic.Bool
	failing.Store(true)
	shared.cloud.inject(s.key("web"), fault{do: func(context.Context, string) error {
		if failing.Load() {
			return errors.New("still attached")
		}
		return nil
	}})
	s.patchBinding("web", `{"metadata":{"finalizers":null}}`)
	if finalizers := s.binding("web").Finalizers; !slices.Contains(finalizers, v1alpha1.FinalizerLoadBalancer) {
		t.Fatalf("the finalizer could be removed before deletion: %v", finalizers)
	}
	foreground := metav1.DeletePropagationForeground
	must(t, s.bindings().Delete(t.Context(), "web", metav1.DeleteOptions{PropagationPolicy: &foreground}))
	eventually(t, s.bindingIs("web", "Programmed", "False/ProviderError", "still attached"))
	failing.Store(false)
	eventually(t, s.bindingGone("web"))
	if left := shared.cloud.find(s.key("web")); len(left) > 0 {
		t.Errorf("leaked %v", left)
	}
}

func TestDrainWithoutConnectionCountsWaitsOutTheTimeout(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a")
	s.addPeer("b")
	s.addPeer("unbound")
	s.patchPeer("unbound", `{"metadata":{"labels":{"app":"other"}}}`)
	s.addBinding("web", func(spec *v1alpha1.LBBindingSpec) { spec.DrainTimeoutSeconds = new(int32(2)) })
	eventually(t, s.sendsTo("web", "a,b"))

	var failing atomic.Bool
	failing.Store(true)
	shared.cloud.inject(s.key("web"), fault{do: func(context.Context, string) error {
		if failing.Load() {
			return &provider.RetryError{After: 100 * time.Millisecond}
		}
		return nil
	}})
	s.patchPeer("a", `{"spec":{"drain":true},"metadata":{"labels":{"app":"moved"}}}`)
	s.patchPeer("unbound", `{"spec":{"drain":true}}`)
	eventually(t, s.peerIs("unbound", "Drained", "True/Drained"))
	eventually(t, s.peerIs("a", "Drained", "False/Draining", "the binding web to apply"))

	applied := time.Now()
	failing.Store(false)
	eventually(t, s.peerIs("a", "Drained", "True/Drained"))
	if waited := time.Since(applied); waited < 2*time.Second {
		t.Errorf("Drained came %v after the drain was applied", waited)
	}
	s.patchPeer("a", `{"spec":{"drain":false}}`)
	must(t, s.peerIs("a", "Drained", "")())
}
