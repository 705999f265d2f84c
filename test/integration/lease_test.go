package integration

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestSilentPeerLeavesAndReturnsWhenItRenews(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(2))
	s.addPeer("b", leased(3600))
	must(t, s.peerIs("a", "Ready", "False/Pending")())
	s.addBinding("web")
	must(t, s.heartbeat("b", v1alpha1.PeerLeaseSpec{Holder: "b"}))
	stop := s.keepRenewing("a")
	must(t, s.peerIs("a", "Ready", "True/Ready")())
	eventually(t, s.sendsTo("web", "a,b"))
	consistently(t, 3*time.Second, s.sendsTo("web", "a,b"))

	stop()
	eventually(t, s.sendsTo("web", "b"))
	must(t, s.peerIs("a", "Ready", "False/LeaseExpired")())
	s.keepRenewing("a")
	eventually(t, s.sendsTo("web", "a,b"))
}

func TestRenewalsWriteNothing(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a", leased(60))
	beat := v1alpha1.PeerLeaseSpec{Holder: "one", Sequence: 1}
	must(t, s.heartbeat("a", beat))
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	self := &testNamespace{T: t, server: s.server, name: "peer-system"}
	eventually(t, func() error {
		list, err := self.peers().List(t.Context(), metav1.ListOptions{})
		if err != nil || len(list.Items) != 1 {
			return fmt.Errorf("replicas: %v, %w", list, err)
		}
		return hasCondition(list.Items[0].Status.Conditions, "Ready", "True/Ready")
	})

	etcd := s.server.etcd(t)
	revision := func() int64 {
		response, err := etcd.Get(t.Context(), "/")
		must(t, err)
		return response.Header.Revision
	}
	// Events are stored a moment after the status that they tell of.
	eventually(t, func() error {
		was := revision()
		time.Sleep(time.Second)
		if is := revision(); is != was {
			return fmt.Errorf("the revision went from %d to %d", was, is)
		}
		return nil
	})
	before, calls := revision(), len(s.server.cloud.callsFor(s.key("web")))
	var clients sync.WaitGroup
	for range 4 {
		clients.Go(func() {
			for range 250 {
				if err := s.heartbeat("a", beat); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	clients.Wait()
	// On a busy machine the replica may say meanwhile that it is overloaded, with keys that belong to no peer.
	_, err := etcd.Put(t.Context(), "/end", "")
	must(t, err)
	for written := range etcd.Watch(t.Context(), "/", clientv3.WithPrefix(), clientv3.WithRev(before+1)) {
		end := slices.IndexFunc(written.Events, func(event *clientv3.Event) bool { return string(event.Kv.Key) == "/end" })
		for i, event := range written.Events {
			if key := string(event.Kv.Key); i != end && !strings.Contains(key, "/leases/overloaded/") && !strings.Contains(key, "/leases/replica/") {
				t.Errorf("during 1,000 renewals, %s was written", key)
			}
		}
		if end >= 0 {
			break
		}
	}
	if after := s.server.cloud.callsFor(s.key("web")); len(after) != calls {
		t.Errorf("1,000 renewals made the provider calls %v", after[calls:])
	}
}

func TestOnlyANewReasonForNotReadyIsWritten(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(600))
	var version string
	for _, step := range []struct {
		state   v1alpha1.LeaseState
		message string
		written bool
	}{
		{v1alpha1.LeaseStateNotReady, "starting", true},
		{v1alpha1.LeaseStateNotReady, "starting", false},
		{v1alpha1.LeaseStateNotReady, "replaying the log", true},
		{v1alpha1.LeaseStateReady, "up for 1s", true},
		{v1alpha1.LeaseStateReady, "up for 2s", false},
	} {
		must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "one", State: step.state, Message: step.message}))
		peer, err := s.peers().Get(t.Context(), "a", metav1.GetOptions{})
		must(t, err)
		if written := peer.ResourceVersion != version; written != step.written {
			t.Errorf("%s, %q: written is %v", step.state, step.message, written)
		}
		version = peer.ResourceVersion
	}
}

func TestOnlyTheCurrentHolderCanChangeALease(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(600))
	type beat = v1alpha1.PeerLeaseSpec
	const released, notReady = v1alpha1.LeaseStateReleased, v1alpha1.LeaseStateNotReady
	for _, step := range []struct {
		what    string
		beat    beat
		refusal metav1.CauseType
		ready   string
	}{
		{"anyone takes a free lease", beat{Holder: "old", Sequence: 1}, "", "True/Ready"},
		{"a stranger", beat{Holder: "new"}, v1alpha1.CauseLeaseHeld, "True/Ready"},
		{"a takeover", beat{Holder: "new", TakeOver: true, Sequence: 1}, "", "True/Ready"},
		{"the old holder renews", beat{Holder: "old", Sequence: 1}, v1alpha1.CauseLeaseHeld, "True/Ready"},
		{"the old holder releases", beat{Holder: "old", State: released, Sequence: 2}, v1alpha1.CauseLeaseHeld, "True/Ready"},
		{"a change of state", beat{Holder: "new", State: notReady, Sequence: 2}, "", "False/NotReady"},
		{"a late heartbeat", beat{Holder: "new", Sequence: 1}, v1alpha1.CauseStaleSequence, "False/NotReady"},
		{"a release", beat{Holder: "new", State: released, Sequence: 3}, "", "False/Released"},
		{"a repeated release", beat{Holder: "new", State: released, Sequence: 3}, "", "False/Released"},
		{"a late first heartbeat", beat{Holder: "new", TakeOver: true, Sequence: 1}, v1alpha1.CauseStaleSequence, "False/Released"},
		{"a late heartbeat with no sequence", beat{Holder: "new"}, v1alpha1.CauseLeaseHeld, "False/Released"},
		{"a restart", beat{Holder: "newer", TakeOver: true, Sequence: 1}, "", "True/Ready"},
	} {
		err := s.heartbeat("a", step.beat)
		if step.refusal == "" && err != nil || step.refusal != "" && (!apierrors.IsConflict(err) || !apierrors.HasStatusCause(err, step.refusal)) {
			t.Fatalf("%s: got %v, want the refusal %q", step.what, err, step.refusal)
		}
		if err := s.peerIs("a", "Ready", step.ready)(); err != nil {
			t.Fatalf("%s: %v", step.what, err)
		}
	}
	lease, err := s.peers().GetLease(t.Context(), "a", metav1.GetOptions{})
	must(t, err)
	if lease.Spec.Holder != "newer" || lease.Status.RemainingSeconds < 500 || lease.Status.RemainingSeconds > 600 {
		t.Errorf("the lease reads %+v", lease)
	}
}

func TestRejectedHeartbeatsSayWhy(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("static")
	s.addPeer("a", leased(600))
	wantError(t, s.heartbeat("absent", v1alpha1.PeerLeaseSpec{Holder: "x"}), apierrors.IsNotFound)
	wantError(t, s.heartbeat("static", v1alpha1.PeerLeaseSpec{Holder: "x"}), apierrors.IsBadRequest, "spec.lease")
	wantError(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{}), apierrors.IsInvalid, "spec.holder")
	wantError(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "x", State: "Fine"}), apierrors.IsInvalid, "spec.state", "Draining")

	_, err := s.peers().CreateLease(t.Context(), "a", &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "x"}}, metav1.CreateOptions{DryRun: []string{"All"}})
	must(t, err)
	must(t, s.peerIs("a", "Ready", "False/Pending")())
}

func TestReaperFollowsThePolicyAndKeepsDrainedPeers(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	policy := func(expiry, release *int32) func(*v1alpha1.PeerEndpointSpec) {
		return func(spec *v1alpha1.PeerEndpointSpec) {
			spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 2, DeleteAfterExpirySeconds: expiry, DeleteAfterReleaseSeconds: release}
		}
	}
	now := ptr.To[int32](0)
	s.addPeer("expires", policy(ptr.To[int32](1), nil))
	s.addPeer("releases", policy(nil, now))
	s.addPeer("kept", policy(nil, now))
	s.addPeer("drained", policy(now, now), func(spec *v1alpha1.PeerEndpointSpec) { spec.Drain = true })
	for _, name := range []string{"drained", "kept", "releases", "expires"} {
		must(t, s.heartbeat(name, v1alpha1.PeerLeaseSpec{Holder: "x"}))
	}
	must(t, s.heartbeat("releases", v1alpha1.PeerLeaseSpec{Holder: "x", State: v1alpha1.LeaseStateReleased}))
	eventually(t, s.peerGone("releases"))
	eventually(t, s.peerGone("expires"))
	must(t, s.peerIs("kept", "Ready", "False/LeaseExpired")())
	must(t, s.peerIs("drained", "Ready", "False/Draining")())

	s.patchPeer("drained", `{"spec":{"drain":false}}`)
	eventually(t, s.peerGone("drained"))
}

func TestLosingEveryLeaseKeepsTheBackends(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	reaped := func(spec *v1alpha1.PeerEndpointSpec) {
		spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 3, DeleteAfterExpirySeconds: ptr.To[int32](0)}
	}
	s.addBinding("web")
	s.addBinding("strict", func(spec *v1alpha1.LBBindingSpec) { spec.OnLivenessLoss = v1alpha1.LivenessLossRemoveBackends })
	var stops []func()
	for _, name := range []string{"a", "b", "c"} {
		s.addPeer(name, reaped)
		stops = append(stops, s.keepRenewing(name))
	}
	eventually(t, s.sendsTo("web", "a,b,c"))
	for _, stop := range stops {
		stop()
	}
	eventually(t, s.bindingIs("web", "Degraded", "True/LivenessLost", "3 of them"))
	eventually(t, s.sendsTo("strict", ""))
	must(t, s.sendsTo("web", "a,b,c")())

	// A new leader also keeps the lost peers as backends, and does not let the reaper delete them.
	s.server.restart(t)
	consistently(t, 5*time.Second, s.sendsTo("web", "a,b,c"))
	must(t, s.peerIs("c", "Ready", "False/LeaseExpired")())

	returned := time.Now()
	calls := len(s.server.cloud.callsFor(s.key("web")))
	s.keepRenewing("a")
	eventually(t, s.sendsTo("web", "a"))
	if kept := time.Since(returned); kept < 3*time.Second {
		t.Errorf("the others were kept for %v after the first returned, want one lease duration", kept)
	}
	for _, call := range s.server.cloud.callsFor(s.key("web"))[calls:] {
		if call != "ensure a,b,c" && call != "ensure a" {
			t.Errorf("meanwhile the provider had the call %q", call)
		}
	}
	eventually(t, s.sendsTo("strict", "a"))
	eventually(t, s.bindingIs("web", "Degraded", ""))
	eventually(t, s.peerGone("b"))
}

func TestLastReleaseEmptiesTheBalancerButKeepsItsAddress(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addBinding("web")
	s.addPeer("dead", leased(2))
	s.addPeer("last", leased(600))
	for _, name := range []string{"last", "dead"} {
		must(t, s.heartbeat(name, v1alpha1.PeerLeaseSpec{Holder: "x"}))
	}
	eventually(t, s.peerIs("dead", "Ready", "False/LeaseExpired"))
	eventually(t, s.sendsTo("web", "last"))

	must(t, s.heartbeat("last", v1alpha1.PeerLeaseSpec{Holder: "x", State: v1alpha1.LeaseStateReleased}))
	eventually(t, s.bindingIs("web", "Ready", "False/NoReadyBackends"))
	must(t, s.sendsTo("web", "")())
	must(t, s.bindingIs("web", "Programmed", "True/Programmed")())
	must(t, s.bindingIs("web", "Degraded", "")())
	if ingress := s.binding("web").Status.Ingress; len(ingress) != 1 {
		t.Errorf("the ingress is %v", ingress)
	}
}
