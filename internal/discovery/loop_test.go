package discovery

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	clienttesting "k8s.io/client-go/testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestSteadyMembersCauseNoRequests(t *testing.T) {
	inWorld(t, func(w *world) {
		stop := w.lead()
		w.expect("Success Success")
		if peer := w.peer("a"); peer.Spec.Version != "v1?" || peer.Labels[v1alpha1.LabelRole] != v1alpha1.RoleEtcd {
			w.Errorf("got %+v", peer)
		}
		w.client.ClearActions()
		stop()
		w.lead()
		w.after(time.Minute, func() {})
		for _, action := range w.client.Actions() {
			if action.GetVerb() != "list" && action.GetVerb() != "watch" {
				w.Fatalf("a new leader made the request %+v", action)
			}
		}
	})
}

func TestDeadOrFrozenMemberIsFoundInTimeAndAlone(t *testing.T) {
	inWorld(t, func(w *world) {
		w.lead()
		w.after(2*time.Second, func() { w.faults["a"] = hang })
		w.expect("Unreachable Success")
		w.after(time.Second, func() { w.faults["b"] = refuse })
		w.expect("Unreachable Failure")
		w.after(2*time.Second, func() { clear(w.faults) })
		w.expect("Success Success")
	})
}

func TestOneBadAnswerIsForgiven(t *testing.T) {
	inWorld(t, func(w *world) {
		w.lead()
		w.after(defaultTiming.checkPeriod, func() { w.faults["a"] = refuse })
		w.expect("Success Success")
	})
}

func TestChangingMessageIsNotWrittenAtEveryCheck(t *testing.T) {
	inWorld(t, func(w *world) {
		w.faults["a"] = func(context.Context) error { return fmt.Errorf("failed at %v", time.Now()) }
		w.lead()
		w.after(2*messageInterval, w.client.ClearActions)
		if writes := w.client.Actions(); len(writes) > 2 {
			w.Errorf("%d requests", len(writes))
		}
	})
}

func TestFailedListIsNotAnEmptyOne(t *testing.T) {
	for _, err := range []error{errors.New("no quorum"), nil} {
		inWorld(t, func(w *world) {
			stop := w.lead()
			stop()
			w.members, w.listErr = nil, err
			w.lead()
			w.after(keepGone+time.Minute, func() { w.faults["b"] = refuse })
			w.expect("Success Failure")
			w.expectLoggedOnce("Cannot list the members")
		})
	}
}

func TestGoneMemberLingersAcrossLeaders(t *testing.T) {
	inWorld(t, func(w *world) {
		stop := w.lead()
		w.after(keepGone-time.Minute, func() { w.members = w.members[:1] })
		w.expect("Success Failure")
		stop()
		w.lead()
		w.after(time.Minute+time.Second, func() {})
		w.expect("Success -")
	})
}

func TestOperatorsDrainAndLabelsAreKept(t *testing.T) {
	inWorld(t, func(w *world) {
		w.lead()
		w.edit("b", func(peer *v1alpha1.PeerEndpoint) { peer.Spec.Drain, peer.Labels["rack"] = true, "1" })
		w.after(keepGone+time.Minute, func() { w.members = []Member{member("a")} })
		back := member("b")
		back.Hostname = "back"
		w.after(2*time.Second, func() { w.members = []Member{member("a"), back} })
		w.expect("Success Success")
		if peer := w.peer("b"); !peer.Spec.Drain || peer.Labels["rack"] != "1" || peer.Spec.Hostname != "back" || len(peer.Annotations) > 0 {
			w.Errorf("got %+v", peer)
		}
	})
}

func TestSquatterIsNeverTrusted(t *testing.T) {
	inWorld(t, func(w *world) {
		peers := w.client.PeeringV1alpha1().PeerEndpoints(Namespace)
		_, _ = peers.Create(w.Context(), &v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, metav1.CreateOptions{})
		w.lead()
		w.after(time.Minute, func() {})
		w.expect("- Success")
		w.expectLoggedOnce("delete that object")
		_ = peers.Delete(w.Context(), "a", metav1.DeleteOptions{})
		w.after(defaultTiming.retryRefused+time.Second, func() {})
		w.expect("Success Success")
	})
}

func TestMemberAtARefusedAddressIsNotReadyAtItsOldOne(t *testing.T) {
	inWorld(t, func(w *world) {
		w.client.PrependReactor("update", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			return action.GetSubresource() == "", nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "a", errors.New("not allowed"))
		})
		w.lead()
		moved := member("a")
		moved.Addresses[0] = netip.MustParseAddr("192.0.2.2")
		w.after(2*time.Second, func() { w.members = []Member{moved, member("b")} })
		w.expect("Failure Success")
	})
}

func TestUnreachableClusterIsMentionedOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		w.faults["a"], w.faults["b"] = hang, hang
		w.lead()
		w.after(10*time.Minute, func() {})
		w.expect("Unreachable Unreachable")
		w.expectLoggedOnce("managed")
	})
}

func TestShortHostname(t *testing.T) {
	for name, want := range map[string]string{"CP-1.example.com": "cp-1", "cp-1": "cp-1", "192.0.2.1": "", "a_b": "", "": ""} {
		if got := ShortHostname(name); got != want {
			t.Errorf("%q: got %q, want %q", name, got, want)
		}
	}
}

func FuzzAShortHostnameIsTheFirstLabelOrNothing(f *testing.F) {
	for _, name := range []string{"CP-1.example.com", "192.0.2.1", "2001:db8::1", "-a.b", ".", "\u212a.example"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		got := ShortHostname(name)
		if got != "" && (len(validation.IsDNS1123Label(got)) > 0 || !strings.HasPrefix(strings.ToLower(name)+".", got+".")) {
			t.Errorf("got %q", got)
		}
	})
}
