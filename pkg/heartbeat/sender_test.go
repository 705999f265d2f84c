package heartbeat

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const shortLease = 2 * time.Second

// fakeNetwork stands in for the replicas and the paths to them, so that faults can be timed on a
// fake clock. Each dial reaches a replica of its own.
type fakeNetwork struct {
	Client
	beat *Heartbeat
	stop func() error

	mu sync.Mutex
	faults
	streams []*fakeStream
	dials   []time.Time
	gets    int
	plain   int         // heartbeats
	arrived []time.Time // of all that renewed the lease
	state   v1alpha1.LeaseState
}

type faults struct {
	onlyReplica bool
	seconds     int32
	delay       time.Duration
	dialError   error
	// silentDials is how many of the next streams get no answer, and queued keeps handshakes waiting.
	silentDials int
	queued      bool
	// stuckUpgrades keeps a connection from becoming a stream.
	stuckUpgrades bool
	// status, if set, is the error that answers each message on a stream.
	status int32
	// plainError, if set, answers each plain heartbeat.
	plainError error
	// skip is in the answer to each renewal.
	skip uint8
	// slowGets makes each Get time out.
	slowGets bool
}

type fakeStream struct {
	network *fakeNetwork
	ctx     context.Context
	inbox   chan fakeMessage
	cut     chan struct{}
	silent  bool // guarded by network.mu
	state   v1alpha1.LeaseState
}

type fakeMessage struct {
	beat *v1alpha1.PeerLeaseSpec
	sent time.Time
}

// join starts a Heartbeat with so many URLs, and lets it settle.
func join(t *testing.T, urls int, initial faults) *fakeNetwork {
	n := &fakeNetwork{faults: initial}
	n.seconds = int32(shortLease / time.Second)
	var err error
	if n.beat, err = New(Config{Client: n, Peer: testPeer(), Registration: LeaseOnly}); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(klog.NewContext(t.Context(), klog.Logger{}))
	s := newSender(ctx, n.beat)
	s.dial, s.servers = n.dial, make([]backoff, urls)
	s.hasUnacknowledged = func(net.Conn) bool { return false }
	done := make(chan error, 1)
	go func() { done <- n.beat.run(ctx, s) }()
	n.stop = sync.OnceValue(func() error {
		n.after(0, cancel)
		return <-done
	})
	t.Cleanup(func() { _ = n.stop() })
	n.after(5*shortLease, func() {})
	return n
}

// after makes a change, and lets time pass. The network is then at rest, and may be read.
func (n *fakeNetwork) after(d time.Duration, change func()) {
	n.mu.Lock()
	change()
	n.mu.Unlock()
	time.Sleep(d)
	synctest.Wait()
}

func (n *fakeNetwork) longestGap() (gap time.Duration) {
	for i, next := range append(slices.Clone(n.arrived[1:]), time.Now()) {
		gap = max(gap, next.Sub(n.arrived[i]))
	}
	return gap
}

func (n *fakeNetwork) open() (count int) {
	for _, s := range n.streams {
		if s.ctx.Err() == nil {
			count++
		}
	}
	return count
}

func (n *fakeNetwork) lease() *v1alpha1.PeerLease {
	return &v1alpha1.PeerLease{Status: v1alpha1.PeerLeaseStatus{DurationSeconds: n.seconds, StreamOffered: true}}
}

func (n *fakeNetwork) Get(ctx context.Context, _ string, _ metav1.GetOptions) (*v1alpha1.PeerEndpoint, error) {
	n.mu.Lock()
	n.gets++
	n.mu.Unlock()
	if err := n.waitWhile(ctx, func() bool { return n.slowGets }); err != nil {
		return nil, err
	}
	peer := testPeer()
	peer.Status.Lease = &v1alpha1.LeaseRecord{Holder: n.beat.holder, AcquireTime: new(metav1.NowMicro())}
	return peer, nil
}

func (n *fakeNetwork) CreateLease(_ context.Context, _ string, beat *v1alpha1.PeerLease, _ metav1.CreateOptions) (*v1alpha1.PeerLease, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.plain++
	if n.plainError != nil {
		return nil, n.plainError
	}
	n.arrived, n.state = append(n.arrived, time.Now()), beat.Spec.State
	return n.lease(), nil
}

// waitWhile polls a condition under the lock, until it is false or ctx ends.
func (n *fakeNetwork) waitWhile(ctx context.Context, condition func() bool) error {
	for {
		n.mu.Lock()
		holds := condition()
		n.mu.Unlock()
		if !holds || !sleep(ctx, 10*time.Millisecond, nil) {
			return ctx.Err()
		}
	}
}

func (n *fakeNetwork) dial(ctx context.Context) (stream, error) {
	n.mu.Lock()
	n.dials = append(n.dials, time.Now())
	now := n.faults
	s := &fakeStream{network: n, ctx: ctx, inbox: make(chan fakeMessage, maxUnansweredChanges), cut: make(chan struct{}), silent: n.silentDials > 0}
	if now.dialError == nil {
		n.silentDials--
		n.streams = append(n.streams, s)
	}
	n.mu.Unlock()
	if now.dialError != nil {
		return nil, now.dialError
	}
	trace := httptrace.ContextClientTrace(ctx)
	trace.ConnectDone("", "", nil)
	sleep(ctx, 2*now.delay, nil)
	if err := n.waitWhile(ctx, func() bool { return n.queued }); err != nil {
		return nil, err
	}
	trace.GotConn(httptrace.GotConnInfo{Conn: struct{ net.Conn }{}})
	return s, n.waitWhile(ctx, func() bool { return n.stuckUpgrades })
}

func (s *fakeStream) send(beat *v1alpha1.PeerLeaseSpec) error {
	select {
	case s.inbox <- fakeMessage{beat, time.Now()}:
		return nil
	default:
		panic("too many messages are unanswered")
	}
}

func (s *fakeStream) receive() (answer leasestream.Answer, _ error) {
	n := s.network
	var m fakeMessage
	select {
	case <-s.ctx.Done():
		return answer, s.ctx.Err()
	case <-s.cut:
		return answer, io.EOF
	case m = <-s.inbox:
	}
	if err := n.waitWhile(s.ctx, func() bool { return s.silent || time.Since(m.sent) < n.delay }); err != nil {
		return answer, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if m.beat != nil {
		s.state = m.beat.State
	}
	if n.status != 0 {
		return leasestream.Answer{Error: &metav1.Status{Code: n.status}}, nil
	}
	n.arrived, n.state = append(n.arrived, time.Now()), s.state
	if m.beat != nil {
		answer = leasestream.Answer{Lease: n.lease(), OnlyReplica: n.onlyReplica}
	} else {
		answer.Skip = n.skip
	}
	return answer, nil
}

func TestOneStreamCarriesRenewalsChangesAndTheRelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 3, faults{})
		n.after(10*shortLease, func() { n.arrived = nil })
		if len(n.arrived) != 30 {
			t.Errorf("ten durations had %d renewals", len(n.arrived))
		}
		n.beat.SetReady(false)
		if synctest.Wait(); n.state != v1alpha1.LeaseStateNotReady {
			t.Errorf("straight after SetReady, the state is %s", n.state)
		}
		if err := n.stop(); err != nil || n.state != v1alpha1.LeaseStateReleased || n.plain != 1 || len(n.dials) != 1 || n.open() != 0 {
			t.Errorf("got %v in the state %s, after %d plain heartbeats and %d dials", err, n.state, n.plain, len(n.dials))
		}
	})
}

func TestRenewalsAreSkippedOnlyWhileTheServerAsks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{})
		n.after(10*shortLease, func() { n.arrived, n.skip = nil, 4 })
		if len(n.arrived) != 6 || len(n.dials) != 1 {
			t.Errorf("ten durations had %d renewals and %d dials, want a fifth of 30 and no new one", len(n.arrived), len(n.dials))
		}

		// A change goes at once, and its answer gives no extra time.
		n.after(shortLease/3, func() {})
		n.after(0, func() { n.arrived, n.skip = nil, 0 })
		n.beat.SetReady(false)
		if n.after(2*shortLease, func() {}); n.state != v1alpha1.LeaseStateNotReady || n.longestGap() > shortLease/3 {
			t.Errorf("the state is %s, with renewals up to %v apart", n.state, n.longestGap())
		}
	})
}

func TestAChangedDurationAppliesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{})
		n.after(time.Minute, func() { n.seconds = 600; n.beat.SetReady(false) })
		n.after(time.Minute, func() { n.seconds, n.arrived = 3, nil; n.beat.SetReady(true) })
		if gap := n.longestGap(); gap != time.Second {
			t.Errorf("on a 3s lease, renewals were %v apart", gap)
		}
	})
}

func TestTwoSilentReplicasOfThreeCostNeitherTheLeaseNorAChange(t *testing.T) {
	for _, urls := range []int{1, 3} {
		for phase := time.Duration(0); phase < shortLease/3; phase += 50 * time.Millisecond {
			for _, ready := range []bool{true, false} {
				synctest.Test(t, func(t *testing.T) {
					n := join(t, urls, faults{delay: 20 * time.Millisecond})
					n.after(phase, func() {})
					n.after(phase, func() { n.streams[0].silent, n.silentDials = true, 1 })
					n.after(5*shortLease, func() { n.beat.SetReady(ready) })
					if gap := n.longestGap(); gap > shortLease*4/5 || (n.state == v1alpha1.LeaseStateReady) != ready || len(n.dials) != 3 || n.open() != 1 || n.plain != 1 {
						t.Errorf("%d URLs: a gap of %v, the state %s, %d dials, %d open streams and %d plain heartbeats", urls, gap, n.state, len(n.dials), n.open(), n.plain)
					}
				})
			}
		}
	}
}

func TestASlowLinkIsKept(t *testing.T) {
	for _, urls := range []int{1, 3} {
		for _, delay := range []time.Duration{300 * time.Millisecond, 900 * time.Millisecond, 1500 * time.Millisecond} {
			synctest.Test(t, func(t *testing.T) {
				n := join(t, urls, faults{})
				n.after(5*shortLease, func() { n.delay = delay })
				n.after(time.Minute, func() { n.dials, n.arrived = nil, nil })
				if gap := n.longestGap(); n.streams[0].ctx.Err() != nil || n.open() != 1 || len(n.dials) > 0 || gap > shortLease/2 {
					t.Errorf("%d URLs, %v away: %d more dials, %d open streams and a gap of %v", urls, delay, len(n.dials), n.open(), gap)
				}
			})
		}
	}
}

func TestAFrozenLoneServerIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{onlyReplica: true})
		before := n.arrived[len(n.arrived)-1]
		n.after(7*time.Second, func() { n.streams[0].silent = true })
		n.after(5*shortLease, func() { n.streams[0].silent = false })
		if shift := n.arrived[len(n.arrived)-1].Sub(before) % (shortLease / 3); len(n.dials) != 1 || shift != 0 {
			t.Errorf("%d dials, and the renewals have shifted by %v", len(n.dials), shift)
		}
		n.after(maxSilence+shortLease, func() { n.streams[0].silent = true })
		if len(n.dials) != 2 || n.open() != 1 {
			t.Errorf("after a long silence there were %d dials, and %d streams are open", len(n.dials), n.open())
		}
	})
}

func TestARestartCostsOneHandshakeAndNoPlainHeartbeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{})
		n.after(10*time.Second, func() { n.dialError = syscall.ECONNREFUSED; close(n.streams[0].cut) })
		n.after(time.Minute, func() { n.dials = nil })
		for i := 1; i < len(n.dials); i++ {
			if gap := n.dials[i].Sub(n.dials[i-1]); gap < shortLease/4 || gap > shortLease/2 {
				t.Errorf("two dials were %v apart", gap)
			}
		}
		n.after(time.Minute, func() { n.dials, n.dialError, n.queued = nil, nil, true })
		n.after(20*time.Millisecond, func() { n.arrived, n.queued = nil, false })
		if len(n.dials) != 1 || n.plain != 1 || len(n.arrived) == 0 {
			t.Errorf("%d dials, %d plain heartbeats and %d renewals", len(n.dials), n.plain, len(n.arrived))
		}
	})
}

// A balancer that restarts refuses connections too, and the lease is running meanwhile.
func TestARefusedConnectionIsSoonTriedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{})
		n.after(shortLease, func() { n.dials, n.dialError = nil, syscall.ECONNREFUSED; close(n.streams[0].cut) })
		if gap := n.dials[1].Sub(n.dials[0]); gap > 200*time.Millisecond {
			t.Errorf("the first two dials were %v apart", gap)
		}
	})
}

func TestALongLeaseNoticesASilenceThatFollowsAQueuedHandshake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{onlyReplica: true})
		n.after(shortLease, func() { n.seconds = 3600; close(n.streams[0].cut) })
		n.after(10*time.Second, func() { n.queued, n.stuckUpgrades = true, true; close(n.streams[1].cut) })
		n.after(maxSilence+5*time.Second, func() { n.dials, n.queued = nil, false })
		if len(n.dials) != 1 {
			t.Errorf("%d further dials, want 1", len(n.dials))
		}
	})
}

func TestPlainHeartbeatsHoldTheLeaseWhereStreamsDoNotWork(t *testing.T) {
	for name, fault := range map[string]faults{
		"forbidden": {dialError: refusedError{http.StatusForbidden}},
		"too many":  {dialError: refusedError{http.StatusTooManyRequests}},
		"swallowed": {silentDials: 1000},
		"ended":     {status: http.StatusForbidden},
		// The plain heartbeats have a connection already.
		"barred by a transport": {dialError: errors.New("this request is not allowed")},
		"no second connection":  {queued: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := join(t, 1, fault)
				n.after(time.Hour, func() {})
				if gap := n.longestGap(); gap > shortLease*2/3 || len(n.dials) > 25*maxFruitless {
					t.Errorf("a gap of %v, and %d dials in an hour", gap, len(n.dials))
				}
				n.after(11*time.Minute, func() { n.faults = faults{seconds: n.seconds} })
				if n.after(time.Minute, func() { n.plain = 0 }); n.plain > 0 || n.open() != 1 {
					t.Errorf("once streams work, it sent %d plain heartbeats, and has %d streams", n.plain, n.open())
				}
			})
		})
	}
}

func TestAChangeIsSentAgainOnTheStreamThatRefusedIt(t *testing.T) {
	for _, status := range []int32{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		synctest.Test(t, func(t *testing.T) {
			// Only a 5xx is a reason to look for another replica.
			n := join(t, 1, faults{onlyReplica: status != http.StatusTooManyRequests})
			n.after(10*time.Second, func() { n.status = status; n.beat.SetReady(false) })
			n.after(shortLease/2, func() { n.status = 0 })
			if n.state != v1alpha1.LeaseStateNotReady || len(n.dials) != 1 || n.plain != 1 {
				t.Errorf("after %d: the state %s, %d dials and %d plain heartbeats", status, n.state, len(n.dials), n.plain)
			}
		})
	}
}

func TestANewStateDoesNotWaitOutTheRefusalOfTheLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{})
		n.after(time.Second, func() { n.seconds = 600; n.beat.SetReady(false) })
		n.after(0, func() { n.status = http.StatusTooManyRequests; n.beat.SetReady(true) })
		n.after(0, func() { n.status = 0; n.beat.setState(v1alpha1.LeaseStateDraining, "") })
		if n.state != v1alpha1.LeaseStateDraining {
			t.Errorf("the state is %s", n.state)
		}
	})
}

func TestWaitingForADeletedPeerOpensNoStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{})
		n.after(time.Minute, func() {
			n.dials, n.status, n.plainError = nil, http.StatusNotFound, apierrors.NewNotFound(v1alpha1.Resource("peerendpoints"), "a")
		})
		if len(n.dials) != 0 {
			t.Errorf("%d dials, each with a handshake", len(n.dials))
		}
		if n.after(2*shortLease, func() { n.faults = faults{seconds: n.seconds} }); n.open() != 1 {
			t.Errorf("with the peer back, %d streams are open", n.open())
		}
	})
}

// Beside a stream, each Get that times out costs the server a connection.
func TestReadingTheAcquireTimeBacksOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{slowGets: true})
		if n.after(time.Minute, func() {}); n.gets > 7 || n.longestGap() > shortLease*2/3 {
			t.Errorf("%d reads, and a gap of %v", n.gets, n.longestGap())
		}
		if n.after(time.Hour, func() { n.slowGets = false; n.gets = 0 }); n.gets > 1 {
			t.Errorf("%d reads after they began to work", n.gets)
		}
	})
}

func TestTheReleaseGetsPastASilentStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := join(t, 1, faults{onlyReplica: true})
		n.after(0, func() { n.streams[0].silent, n.dialError = true, errors.New("no stream is needed") })
		if err := n.stop(); err != nil || n.state != v1alpha1.LeaseStateReleased {
			t.Errorf("got %v, in the state %s", err, n.state)
		}
	})
}

func TestPeersThatStartTogetherRenewApart(t *testing.T) {
	const peers, slots = 200, 4
	var counts [slots]int
	for range peers {
		synctest.Test(t, func(t *testing.T) {
			n := join(t, 1, faults{})
			const interval = shortLease / 3
			counts[n.arrived[len(n.arrived)-1].Sub(n.arrived[0])%interval*slots/interval]++
		})
	}
	if slices.Min(counts[:]) < 15 {
		t.Errorf("the quarters of the interval have %v renewals", counts)
	}
}
