package heartbeat_test

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peering "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// fixture gives a test its own namespace, with a configuration for the peer "a".
type fixture struct {
	*testing.T
	client peering.PeerEndpointInterface
	config heartbeat.Config
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	namespace := strings.ToLower(rand.Text())
	client := api.PeeringV1alpha1().PeerEndpoints(namespace)
	return &fixture{T: t, client: client, config: heartbeat.Config{Client: client, ReleaseTimeout: time.Minute, Peer: &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "a", Labels: map[string]string{"app.example/name": "web"}},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{"127.0.0.1"}, Zone: "ours", Lease: &v1alpha1.LeasePolicy{DurationSeconds: 2}},
	}}}
}

func (f *fixture) must(_ any, err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// run starts a Heartbeat. ended waits for Run to return.
func (f *fixture) run() (beat *heartbeat.Heartbeat, stop func(), ended func() error) {
	beat, err := heartbeat.New(f.config)
	f.must(nil, err)
	ctx, stop := context.WithTimeout(f.Context(), time.Minute)
	done := make(chan error, 1)
	go func() { done <- beat.Run(ctx) }()
	ended = sync.OnceValue(func() error { return <-done })
	f.Cleanup(func() { stop(); _ = ended() })
	return beat, stop, ended
}

func (f *fixture) await(want func(*v1alpha1.PeerEndpoint) bool) (peer *v1alpha1.PeerEndpoint) {
	f.Helper()
	if wait.PollUntilContextTimeout(f.Context(), 10*time.Millisecond, 30*time.Second, true, func(ctx context.Context) (done bool, err error) {
		peer, err = f.client.Get(ctx, "a", metav1.GetOptions{})
		return err == nil && want(peer), nil
	}) != nil {
		f.Fatalf("the peer stayed as %+v", peer)
	}
	return peer
}

func (f *fixture) awaitReason(reason string) *v1alpha1.PeerEndpoint {
	f.Helper()
	return f.await(func(peer *v1alpha1.PeerEndpoint) bool { return peer.Status.Conditions[0].Reason == reason })
}

func (f *fixture) createAsSomeoneElse(change func(*v1alpha1.PeerEndpoint)) {
	peer := f.config.Peer.DeepCopy()
	change(peer)
	f.must(f.client.Create(f.Context(), peer, metav1.CreateOptions{FieldManager: "git"}))
}

func TestStatesAreReportedAndCached(t *testing.T) {
	f := newFixture(t)
	var ready atomic.Bool
	f.config.WaitReady = func(context.Context) bool { return ready.Load() }
	peers, err := heartbeat.WatchPeers(t.Context(), f.client, labels.Everything())
	f.must(nil, err)
	beat, stop, ended := f.run()
	beat.SetReady(false)
	ready.Store(true)
	f.awaitReason(v1alpha1.ReasonNotReady)
	beat.SetReady(true)
	f.await(func(*v1alpha1.PeerEndpoint) bool { _, live := peers.Get("a"); return live })

	f.must(nil, beat.Drain(t.Context()))
	beat.SetReady(true)
	f.await(func(*v1alpha1.PeerEndpoint) bool { return len(peers.List()) == 0 })
	f.awaitReason(v1alpha1.ReasonDraining)
	stop()
	f.must(nil, ended())
	f.awaitReason(v1alpha1.ReasonReleased)
	if beat.Run(t.Context()) == nil {
		t.Error("it ran twice")
	}
}

func TestTheReasonForNotReadyShowsInTheCondition(t *testing.T) {
	f := newFixture(t)
	beat, _, _ := f.run()
	for _, step := range []struct{ reason, want string }{
		{"replaying the log", ": replaying the log"},
		{"two\r\nlines \x1b[31m\u202ein red\xff\n", ": two lines [31m in red"},
		{"x" + strings.Repeat("é", 5000), ": x" + strings.Repeat("é", 511)},
		{"", "."},
	} {
		beat.SetNotReady(step.reason)
		f.await(func(peer *v1alpha1.PeerEndpoint) bool {
			return peer.Status.Conditions[0].Message == "The holder reported that it is not ready"+step.want
		})
	}
	beat.SetNotReady("once more")
	beat.SetReady(true)
	if message := f.awaitReason(v1alpha1.ReasonReady).Status.Lease.Message; message != "" {
		t.Errorf("a Ready peer kept the message %q", message)
	}
}

func TestRegistersAgainWhenTheObjectVanishes(t *testing.T) {
	f := newFixture(t)
	f.run()
	f.awaitReason(v1alpha1.ReasonReady)
	f.must(nil, f.client.Delete(t.Context(), "a", metav1.DeleteOptions{}))
	f.awaitReason(v1alpha1.ReasonReady)
}

func TestNewAddressesAreRegisteredUnderTheSameLease(t *testing.T) {
	for name, registration := range map[string]heartbeat.Registration{"Apply": heartbeat.Apply, "Replace": heartbeat.Replace} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.config.Registration, f.config.Peer.Spec.Lease.DurationSeconds = registration, 600
			beat, _, _ := f.run()
			before := f.awaitReason(v1alpha1.ReasonReady)
			f.must(nil, beat.SetAddresses("127.0.0.2"))
			after := f.await(func(peer *v1alpha1.PeerEndpoint) bool { return peer.Spec.Addresses[0] == "127.0.0.2" })
			if after.UID != before.UID || !after.Status.Lease.AcquireTime.Equal(before.Status.Lease.AcquireTime) {
				t.Errorf("the lease went from %+v to %+v", before.Status.Lease, after.Status.Lease)
			}
			if beat.SetAddresses() == nil {
				t.Error("an empty list was accepted")
			}
		})
	}
}

func TestSupersededProcessDoesNotRedirectItsSuccessor(t *testing.T) {
	f := newFixture(t)
	f.config.Peer.Spec.Lease.DurationSeconds = 600
	beat, _, ended := f.run()
	f.awaitReason(v1alpha1.ReasonReady)
	// Once a second state is stored, the process has stopped setting takeOver.
	beat.SetReady(false)
	f.awaitReason(v1alpha1.ReasonNotReady)
	f.run()
	f.awaitReason(v1alpha1.ReasonReady)
	f.must(nil, beat.SetAddresses("127.0.0.2"))
	if err := ended(); !errors.Is(err, heartbeat.ErrSuperseded) {
		t.Errorf("Run returned %v", err)
	}
	if got := f.awaitReason(v1alpha1.ReasonReady).Spec.Addresses; got[0] != "127.0.0.1" {
		t.Errorf("the addresses are %v", got)
	}
}

func TestSuccessorEndsTheRunAndRemovesFieldsThatItDoesNotSet(t *testing.T) {
	f := newFixture(t)
	beat, _, ended := f.run()
	f.awaitReason(v1alpha1.ReasonReady)
	// Once a second state is stored, the process has stopped setting takeOver.
	beat.SetReady(false)
	f.awaitReason(v1alpha1.ReasonNotReady)
	f.config.Peer.Spec.Zone = ""
	f.run()
	if err := ended(); !errors.Is(err, heartbeat.ErrSuperseded) {
		t.Errorf("Run returned %v", err)
	}
	if zone := f.awaitReason(v1alpha1.ReasonReady).Spec.Zone; zone != "" {
		t.Errorf("the zone is still %q", zone)
	}
}

func TestHolderFromARestoredBackupIsNoSuccessor(t *testing.T) {
	f := newFixture(t)
	beat, _, _ := f.run()
	f.awaitReason(v1alpha1.ReasonReady)
	// Once a second state is stored, the process has finished its first heartbeat.
	beat.SetReady(false)
	holder := f.awaitReason(v1alpha1.ReasonNotReady).Status.Lease.Holder
	const earlier = `{"status": {"lease": {"holder": "earlier", "acquireTime": "2001-01-01T00:00:00.000000Z"}}}`
	f.must(f.client.Patch(t.Context(), "a", types.MergePatchType, []byte(earlier), metav1.PatchOptions{}, "status"))
	f.await(func(peer *v1alpha1.PeerEndpoint) bool { return peer.Status.Lease.Holder == holder })
}

func TestWhatEachRegistrationLeavesToOthers(t *testing.T) {
	for name, test := range map[string]struct {
		registration heartbeat.Registration
		want         string
	}{
		"Apply":     {heartbeat.Apply, "theirs theirs 1"},
		"Replace":   {heartbeat.Replace, "web ours 1"},
		"LeaseOnly": {heartbeat.LeaseOnly, "theirs theirs "},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.createAsSomeoneElse(func(peer *v1alpha1.PeerEndpoint) {
				peer.Labels["app.example/name"], peer.Labels["rack"] = "theirs", "r"
				peer.Spec.Zone, peer.Spec.Drain, peer.Spec.Lease.DurationSeconds = "theirs", true, 30
			})
			f.config.Registration, f.config.Peer.Spec.Version = test.registration, "1"
			f.run()
			peer := f.await(func(peer *v1alpha1.PeerEndpoint) bool { return peer.Status.Lease != nil })
			if got := peer.Labels["app.example/name"] + " " + peer.Spec.Zone + " " + peer.Spec.Version; got != test.want || !peer.Spec.Drain || peer.Labels["rack"] != "r" {
				t.Errorf("got %+v, want %q, the drain and the other label", peer, test.want)
			}
		})
	}
}

// The process's own first heartbeat can arrive late, between a refusal and the read that follows it.
func TestAProcessIsNotItsOwnSuccessor(t *testing.T) {
	f := newFixture(t)
	f.config.Peer.Spec.Lease.DurationSeconds = 600
	setHolder := func(holder string) error {
		patch := `{"status": {"lease": {"holder": "` + holder + `"}}}`
		_, err := f.client.Patch(t.Context(), "a", types.MergePatchType, []byte(patch), metav1.PatchOptions{}, "status")
		return err
	}
	var lateHolder atomic.Pointer[string]
	client := &pausingClient{Client: f.client, beforeGet: func() {
		if holder := lateHolder.Swap(nil); holder != nil {
			if err := setHolder(*holder); err != nil {
				t.Error(err)
			}
		}
	}}
	f.config.Client = client
	beat, _, _ := f.run()
	// The process reads its object once, after its first heartbeat.
	holder := f.await(func(peer *v1alpha1.PeerEndpoint) bool {
		return peer.Status.Lease != nil && client.gets.Load() > 0
	}).Status.Lease.Holder

	f.must(nil, setHolder("rival"))
	const rivalsObject = `{"apiVersion": "peering.peer-apiserver.io/v1alpha1", "kind": "PeerEndpoint",
		"metadata": {"name": "a"}, "spec": {"addresses": ["127.0.0.9"], "lease": {"durationSeconds": 600}}}`
	f.must(f.client.Patch(t.Context(), "a", types.ApplyPatchType, []byte(rivalsObject), metav1.PatchOptions{FieldManager: "peer-heartbeat"}))
	lateHolder.Store(&holder)
	beat.SetReady(false)
	f.awaitReason(v1alpha1.ReasonNotReady)
	f.await(func(peer *v1alpha1.PeerEndpoint) bool {
		return slices.Equal(peer.Spec.Addresses, f.config.Peer.Spec.Addresses)
	})
}
