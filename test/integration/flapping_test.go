package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// flapper sends the plain heartbeats of one holder, as the first release's client does.
type flapper struct {
	*testNamespace
	peer string
	beat v1alpha1.PeerLeaseSpec
}

// startFlapper takes the lease of a peer, and reports Ready.
func (s *testNamespace) startFlapper(peer, holder string) *flapper {
	s.Helper()
	f := &flapper{testNamespace: s, peer: peer, beat: v1alpha1.PeerLeaseSpec{Holder: holder, TakeOver: true}}
	f.say(v1alpha1.LeaseStateReady)
	f.beat.TakeOver = false
	return f
}

func (f *flapper) say(states ...v1alpha1.LeaseState) {
	f.Helper()
	for _, state := range states {
		f.beat.State = state
		f.beat.Sequence++
		must(f.T, f.heartbeat(f.peer, f.beat))
	}
}

// flap falls and returns that many times.
func (f *flapper) flap(times int) {
	f.Helper()
	for range times {
		f.say(v1alpha1.LeaseStateNotReady, v1alpha1.LeaseStateReady)
	}
}

// getHeldOut flaps until the peer is marked, and leaves it saying Ready.
func (f *flapper) getHeldOut() {
	f.Helper()
	f.flap(3)
	f.say(v1alpha1.LeaseStateNotReady)
	eventually(f.T, f.peerIs(f.peer, "Ready", "False/Flapping", "10 s"))
	f.say(v1alpha1.LeaseStateReady)
}

func (s *testNamespace) isUnmarked(name string) func() error {
	return func() error {
		peer, err := s.peers().Get(s.Context(), name, metav1.GetOptions{})
		if err == nil && peer.Status.Flapping != nil {
			err = fmt.Errorf("%s is marked: %+v", name, peer.Status.Flapping)
		}
		return err
	}
}

// awaitFlapController returns once the leader has dealt with every change so far. It takes changes
// in order, and lifts the mark of a drained peer.
func (s *testNamespace) awaitFlapController() {
	s.Helper()
	peer := newPeer("sentinel")
	peer.Labels, peer.Spec.Drain = nil, true
	_, err := s.peers().Create(s.Context(), peer, metav1.CreateOptions{})
	must(s.T, err)
	mark := `{"status":{"flapping":{"delaySeconds":30,"endTime":"9999-01-01T00:00:00Z"}}}`
	_, err = s.peers().Patch(s.Context(), peer.Name, types.MergePatchType, []byte(mark), metav1.PatchOptions{}, "status")
	must(s.T, err)
	eventually(s.T, s.isUnmarked(peer.Name))
	must(s.T, s.peers().Delete(s.Context(), peer.Name, metav1.DeleteOptions{}))
}

func TestFlappingPeersCostFewRevisions(t *testing.T) {
	t.Parallel()
	const peers, flaps = 5, 20
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("steady")
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	var flappers []*flapper
	for i := range peers {
		name := fmt.Sprint("flapping-", i)
		s.addPeer(name, leased(3600))
		flappers = append(flappers, s.startFlapper(name, "one"))
	}
	etcd := s.server.etcd(t)
	revisionsFor := func(flaps int) int64 {
		before, err := etcd.Get(t.Context(), "/")
		must(t, err)
		for range flaps {
			for _, f := range flappers {
				f.flap(1)
			}
		}
		after, err := etcd.Get(t.Context(), "/")
		must(t, err)
		return after.Header.Revision - before.Header.Revision
	}
	revisionsFor(5)
	eventually(t, func() error {
		// Undamped, each of a flap's two changes costs three revisions.
		if got, undamped := revisionsFor(flaps), int64(peers*flaps*6); got > undamped/10 {
			return fmt.Errorf("%d flaps made %d revisions", peers*flaps, got)
		}
		return nil
	})
	eventually(t, s.sendsTo("web", "steady"))
}

func TestAFlappingPeerReturnsAfterItsDelayHoweverLongItsLease(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("steady")
	s.addBinding("web")
	peer := s.addPeer("a", leased(3600))
	client, err := heartbeat.New(heartbeat.Config{Client: s.peers(), Peer: peer, Registration: heartbeat.LeaseOnly})
	must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = client.Run(ctx) })
	defer running.Wait()
	defer stop()
	for range 4 {
		client.SetReady(true)
		eventually(t, s.sendsTo("web", "a,steady"))
		client.SetNotReady("out of memory")
		eventually(t, s.sendsTo("web", "steady"))
	}
	eventually(t, s.peerIs("a", "Ready", "False/Flapping", "10 s", "out of memory"))

	start := time.Now()
	client.SetReady(true)
	// This waits for 30 s, which is the promise.
	eventually(t, s.sendsTo("web", "a,steady"))
	if waited := time.Since(start); waited < 10*time.Second {
		t.Errorf("the peer was back after %v, before its delay had passed", waited)
	}
	client.SetReady(false)
	eventually(t, s.peerIs("a", "Ready", "False/Flapping", "20 s"))
	eventually(t, s.sendsTo("web", "steady"))
}

func TestAPeerOnAStreamIsHeldOutAndLetInByItsRenewals(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(3600))
	stream := s.holdOnStream("a", v1alpha1.PeerLeaseSpec{Holder: "one"})
	var sequence int64
	say := func(changes int) {
		for range changes {
			sequence++
			state := []v1alpha1.LeaseState{v1alpha1.LeaseStateReady, v1alpha1.LeaseStateNotReady}[sequence%2]
			must(t, stream.heartbeat(v1alpha1.PeerLeaseSpec{Holder: "one", State: state, Sequence: sequence}))
		}
	}
	say(7)
	eventually(t, s.peerIs("a", "Ready", "False/Flapping"))
	version := s.resourceVersion("a")
	say(9)
	if now := s.resourceVersion("a"); now != version {
		t.Errorf("its changes took the peer from version %s to %s", version, now)
	}
	if answer := stream.last; answer.Spec.State != v1alpha1.LeaseStateNotReady || answer.Status.DurationSeconds != 2 {
		t.Errorf("while the peer waits, the answer is %+v", answer)
	}
	eventually(t, func() error { return errors.Join(stream.renew(), s.peerIs("a", "Ready", "True/Ready")()) })
	must(t, stream.renew())
	if answer := stream.last; answer.Status.DurationSeconds != 3600 {
		t.Errorf("after the wait, the answer is %+v", answer)
	}
}

func TestAPeerWhoseProbeFlapsReturnsAfterItsDelay(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	var failing atomic.Bool
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if failing.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer backend.Close()
	s.addPeer("a", func(spec *v1alpha1.PeerEndpointSpec) {
		spec.Ports[0].Port = int32(backend.Listener.Addr().(*net.TCPAddr).Port)
		spec.Probe = &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}, PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 1}
	})
	for _, reason := range []string{"NotReady", "NotReady", "NotReady", "Flapping"} {
		failing.Store(false)
		eventually(t, s.peerIs("a", "Ready", "True/Ready"))
		failing.Store(true)
		eventually(t, s.peerIs("a", "Ready", "False/"+reason))
	}
	start := time.Now()
	failing.Store(false)
	eventually(t, s.peerIs("a", "Ready", "True/Ready"))
	if waited := time.Since(start); waited < 10*time.Second {
		t.Errorf("the peer was back after %v, before its delay had passed", waited)
	}
}

func TestASoleBackendIsNeverHeldOut(t *testing.T) {
	t.Parallel()
	for name, setUp := range map[string]func(*testNamespace){
		"alone": func(s *testNamespace) {
			s.addPeer("a", leased(3600))
			s.addBinding("db")
		},
		"beside a peer of weight 0": func(s *testNamespace) {
			s.addPeer("a", leased(3600))
			s.addPeer("b", func(spec *v1alpha1.PeerEndpointSpec) { spec.Weight = new(int32(0)) })
			s.addBinding("db")
		},
		"a primary beside a replica that fails the check": func(s *testNamespace) {
			s.addDatabase("a", true, leased(3600))
			s.addDatabase("b", false)
			s.addPrimaryProxy(v1alpha1.LivenessLossRemoveBackends)
			eventually(s.T, s.countsAre("db", v1alpha1.BackendCounts{Total: 2, Failing: 1}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := shared.newNamespace(t)
			setUp(s)
			f := s.startFlapper("a", "one")
			eventually(t, s.bindingIs("db", "Ready", "True/Ready"))
			for range 3 {
				f.flap(4)
				s.awaitFlapController()
				must(t, errors.Join(s.peerIs("a", "Ready", "True/Ready")(), s.isUnmarked("a")()))
			}
		})
	}
}

func TestAHeldPeerReturnsWhenTheLastOtherBackendGoes(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	passing := s.addDatabase("steady", true)
	s.addDatabase("a", true, leased(3600))
	s.addPrimaryProxy(v1alpha1.LivenessLossKeepBackends)
	f := s.startFlapper("a", "one")
	eventually(t, s.countsAre("db", v1alpha1.BackendCounts{Total: 2, Ready: 2}))
	f.getHeldOut()

	s.patchPeer("steady", `{"spec":{"drain":true}}`)
	eventually(t, s.isUnmarked("a"))
	eventually(t, func() error { return errors.Join(s.heartbeat("a", f.beat), s.peerIs("a", "Ready", "True/Ready")()) })

	// The peer is still known to flap, so it is marked again as soon as it can be spared.
	s.patchPeer("steady", `{"spec":{"drain":false}}`)
	f.say(v1alpha1.LeaseStateNotReady)
	eventually(t, s.peerIs("a", "Ready", "False/Flapping"))

	passing.Store(false)
	eventually(t, s.isUnmarked("a"))
	must(t, s.heartbeat("a", f.beat))
	must(t, s.peerIs("a", "Ready", "False/NotReady")())
	f.say(v1alpha1.LeaseStateReady)
	eventually(t, func() error { return errors.Join(s.heartbeat("a", f.beat), s.bindingIs("db", "Ready", "True/Ready")()) })
}

func TestAHeldPeerOnAStreamReplacesTheLastBackendWithNoFurtherMessage(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("steady")
	s.addPeer("a", leased(3600))
	s.addBinding("web")
	f := s.startFlapper("a", "one")
	eventually(t, s.sendsTo("web", "a,steady"))
	f.getHeldOut()
	stream := s.holdOnStream("a", f.beat)
	eventually(t, s.sendsTo("web", "steady"))

	s.patchPeer("steady", `{"spec":{"drain":true}}`)
	eventually(t, s.peerIs("a", "Ready", "True/Ready"))
	if must(t, stream.renew()); stream.last.Spec.State != v1alpha1.LeaseStateReady || stream.last.Status.DurationSeconds != 3600 {
		t.Errorf("the client was last told %+v", stream.last)
	}
}

func TestARollingRestartIsNotFlapping(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("steady")
	s.addPeer("a", leased(3600))
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	f := s.startFlapper("a", "first")
	for i, stop := range [][]v1alpha1.LeaseState{
		{v1alpha1.LeaseStateDraining, v1alpha1.LeaseStateReleased},
		{v1alpha1.LeaseStateNotReady, v1alpha1.LeaseStateReleased},
		{v1alpha1.LeaseStateNotReady},
	} {
		for round := range 6 {
			f.say(stop...)
			f = s.startFlapper("a", fmt.Sprint(i, "-", round))
		}
		s.awaitFlapController()
		must(t, errors.Join(s.peerIs("a", "Ready", "True/Ready")(), s.isUnmarked("a")()))
	}
}

func TestAHeldPeerCanBeDrainedAndReplacedAtOnce(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(3600))
	first := s.startFlapper("a", "one")
	first.getHeldOut()
	second := s.startFlapper("a", "two")
	must(t, s.peerIs("a", "Ready", "True/Ready")())
	wantError(t, s.heartbeat("a", first.beat), nil, `belongs to "two"`)
	eventually(t, s.isUnmarked("a"))

	second.getHeldOut()
	second.say(v1alpha1.LeaseStateDraining)
	must(t, s.peerIs("a", "Ready", "False/Draining")())
	second.say(v1alpha1.LeaseStateReleased)
	must(t, s.peerIs("a", "Ready", "False/Released")())
}

func TestAHeldPeerIsNotKeptWhenItIsLost(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addDatabase("steady", true)
	s.addDatabase("a", true, leased(3600))
	s.addPrimaryProxy(v1alpha1.LivenessLossTrustHealthCheck)
	f := s.startFlapper("a", "one")
	eventually(t, s.countsAre("db", v1alpha1.BackendCounts{Total: 2, Ready: 2}))
	f.getHeldOut()
	s.patchPeer("a", `{"spec":{"lease":{"durationSeconds":2}}}`)
	// This starts the shorter lease, and the break makes sure that the delay has not passed.
	f.flap(1)
	eventually(t, s.peerIs("a", "Ready", "False/LeaseExpired", "flapping"))
	eventually(t, s.countsAre("db", v1alpha1.BackendCounts{Total: 2, Ready: 1}))
	consistently(t, time.Second, s.countsAre("db", v1alpha1.BackendCounts{Total: 2, Ready: 1}))
}

func TestAMarkOutlastsARestartOfTheServer(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a", leased(3600))
	// A new server answers before it leads, and falls that no leader has seen do not count.
	s.awaitFlapController()
	s.startFlapper("a", "one").getHeldOut()
	s.server.restart(t)
	s.awaitFlapController()
	must(t, s.peerIs("a", "Ready", "False/Flapping")())
	s.patchPeer("a", `{"spec":{"drain":true}}`)
	eventually(t, s.isUnmarked("a"))
}
