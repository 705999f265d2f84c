package heartbeat

import (
	"context"
	"errors"
	"math/rand"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/quick"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const testDuration = 6 * time.Second

// faultyServer stands in for a server, so that faults can be timed on a fake clock.
type faultyServer struct {
	Client

	mu sync.Mutex
	// patch and lease, if set, make Patch and CreateLease fail.
	patch, lease func(context.Context) error
	stored       *v1alpha1.PeerEndpoint
	beats        []v1alpha1.PeerLeaseSpec
	times        []time.Time
}

func hang(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func refuse(context.Context) error { return errors.New("connection refused") }

func (f *faultyServer) Get(context.Context, string, metav1.GetOptions) (*v1alpha1.PeerEndpoint, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.stored.DeepCopy(), nil
}

func (f *faultyServer) Patch(ctx context.Context, name string, _ types.PatchType, _ []byte, _ metav1.PatchOptions, _ ...string) (*v1alpha1.PeerEndpoint, error) {
	if f.patch != nil {
		return nil, f.patch(ctx)
	}
	return f.Get(ctx, name, metav1.GetOptions{})
}

func (f *faultyServer) CreateLease(ctx context.Context, _ string, beat *v1alpha1.PeerLease, _ metav1.CreateOptions) (*v1alpha1.PeerLease, error) {
	f.mu.Lock()
	f.beats, f.times = append(f.beats, beat.Spec), append(f.times, time.Now())
	fault := f.lease
	f.mu.Unlock()
	if fault != nil {
		return nil, fault(ctx)
	}
	return &v1alpha1.PeerLease{Status: v1alpha1.PeerLeaseStatus{DurationSeconds: int32(testDuration / time.Second)}}, nil
}

// during lets time pass under a fault, and returns the heartbeats sent meanwhile.
func (f *faultyServer) during(d time.Duration, fault func(context.Context) error) ([]v1alpha1.PeerLeaseSpec, []time.Time) {
	f.mu.Lock()
	f.lease, f.beats, f.times = fault, nil, nil
	f.mu.Unlock()
	time.Sleep(d)
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.beats), slices.Clone(f.times)
}

func testPeer() *v1alpha1.PeerEndpoint {
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "a"},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{"192.0.2.1"}, Lease: &v1alpha1.LeasePolicy{}},
	}
}

// start runs a Heartbeat. stop cancels Run, and returns its error.
func start(t *testing.T, config Config) (beat *Heartbeat, stop func() error) {
	t.Helper()
	if config.Peer == nil {
		config.Peer = testPeer()
	}
	beat, err := New(config)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(klog.NewContext(t.Context(), klog.Logger{}))
	done := make(chan error, 1)
	go func() { done <- beat.Run(ctx) }()
	synctest.Wait()
	stop = sync.OnceValue(func() error { cancel(); return <-done })
	t.Cleanup(func() { _ = stop() })
	return beat, stop
}

func TestRenewsAtAThirdOfTheServersDuration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &faultyServer{stored: testPeer()}
		beat, _ := start(t, Config{Client: server})
		if beats, _ := server.during(10*testDuration, nil); len(beats) != 30 || len(slices.Compact(beats)) != 1 || beats[0].TakeOver {
			t.Errorf("ten durations had the heartbeats %+v", beats)
		}
		beat.SetReady(false)
		synctest.Wait()
		if last := server.beats[len(server.beats)-1]; last.State != v1alpha1.LeaseStateNotReady || last.Sequence != 2 {
			t.Errorf("straight after SetReady, the last heartbeat is %+v", last)
		}
	})
}

func TestRenewsWithinOneDurationAfterAnyOutage(t *testing.T) {
	for name, fault := range map[string]func(context.Context) error{"refusing": refuse, "frozen": hang} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := &faultyServer{stored: testPeer()}
				start(t, Config{Client: server})
				beats, times := server.during(time.Hour, fault)
				if times[1].Sub(times[0]) >= testDuration*2/3 || len(beats) > 3700 {
					t.Errorf("%d attempts in an hour, the first two %v apart", len(beats), times[1].Sub(times[0]))
				}
				if slices.ContainsFunc(beats, func(beat v1alpha1.PeerLeaseSpec) bool { return beat.TakeOver }) {
					t.Error("a retry would displace a successor")
				}
				if beats, _ := server.during(testDuration, nil); len(beats) == 0 {
					t.Error("no heartbeat within one duration of the server's return")
				}
			})
		})
	}
}

func TestStoppingIsBoundedWhileTheServerIsFrozen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &faultyServer{stored: testPeer(), lease: hang}
		beat, stop := start(t, Config{Client: server, ReleaseTimeout: time.Second})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := beat.Drain(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Drain returned %v", err)
		}
		began := time.Now()
		if err := stop(); err == nil || time.Since(began) != time.Second {
			t.Errorf("Run returned %v after %v", err, time.Since(began))
		}
		if last := server.beats[len(server.beats)-1]; last.State != v1alpha1.LeaseStateReleased || last.TakeOver {
			t.Errorf("the last heartbeat is %+v", last)
		}
	})
}

func TestNoCallOfTheClientOutlastsRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		_, stop := start(t, Config{Client: &faultyServer{stored: testPeer(), lease: func(ctx context.Context) error {
			calls.Add(1)
			defer calls.Add(-1)
			defer time.Sleep(time.Millisecond)
			return hang(ctx)
		}}})
		if _ = stop(); calls.Load() != 0 {
			t.Errorf("%d calls are under way", calls.Load())
		}
		time.Sleep(time.Second)
	})
}

func TestPeerThatNeverBecameReadySendsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &faultyServer{patch: func(context.Context) error { t.Error("it registered"); return nil }}
		beat, stop := start(t, Config{Client: server, WaitReady: func(context.Context) bool { return false }})
		time.Sleep(time.Minute)
		if err := errors.Join(beat.Drain(t.Context()), stop()); err != nil || len(server.beats) > 0 {
			t.Errorf("got error %v and the heartbeats %+v", err, server.beats)
		}
	})
}

func TestDeadWebhookKeepsOutOnlyAPeerThatHasMoved(t *testing.T) {
	failed := func(context.Context) error { return apierrors.NewInternalError(errors.New("failed calling webhook")) }
	for _, fault := range []func(context.Context) error{failed, hang} {
		for address, want := range map[string]bool{"192.0.2.1": true, "192.0.2.2": false} {
			synctest.Test(t, func(t *testing.T) {
				server := &faultyServer{stored: testPeer(), patch: fault}
				server.stored.Spec.Addresses[0] = address
				start(t, Config{Client: server})
				if beats, _ := server.during(time.Minute, nil); (len(beats) > 0) != want {
					t.Errorf("stored at %s, it sent %d heartbeats", address, len(beats))
				}
			})
		}
	}
}

func TestRetriesStayWithinHalfOfTheLease(t *testing.T) {
	property := func(failures uint32, seconds uint16) bool {
		duration := time.Duration(seconds%3599+2) * time.Second
		delay := retryDelay(int(failures>>(failures%32)), duration)
		return delay > 0 && delay <= duration/2
	}
	if err := quick.Check(property, &quick.Config{MaxCount: 2000, Rand: rand.New(rand.NewSource(1))}); err != nil {
		t.Error(err)
	}
}

func TestBadConfigIsRefused(t *testing.T) {
	for name, change := range map[string]func(*Config){
		"no client":            func(c *Config) { c.Client = nil },
		"no peer":              func(c *Config) { c.Peer = nil },
		"no namespace":         func(c *Config) { c.Peer.Namespace = "" },
		"no address":           func(c *Config) { c.Peer.Spec.Addresses = nil },
		"drain":                func(c *Config) { c.Peer.Spec.Drain = true },
		"unknown registration": func(c *Config) { c.Registration = LeaseOnly + 1 },
		"negative timeout":     func(c *Config) { c.ReleaseTimeout = -1 },
	} {
		config := Config{Client: &faultyServer{}, Peer: testPeer()}
		change(&config)
		if _, err := New(config); err == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

func TestAFailedWriteIsRetriedWithoutDelayingHeartbeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attempts atomic.Int32
		server := &faultyServer{stored: testPeer(), patch: func(ctx context.Context) error {
			attempts.Add(1)
			return hang(ctx)
		}}
		start(t, Config{Client: server})
		server.during(maxTimeout, nil)
		if beats, _ := server.during(10*testDuration, nil); len(beats) != 30 || attempts.Load() < 3 {
			t.Errorf("%d attempts to write, and %d heartbeats", attempts.Load(), len(beats))
		}
	})
}

func TestNoHeartbeatIsSentIfTheStoredPortsDiffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, peer := &faultyServer{stored: testPeer()}, testPeer()
		server.stored.Spec.Ports, peer.Spec.Ports = []v1alpha1.PeerPort{{Port: 1}}, []v1alpha1.PeerPort{{Port: 2}}
		start(t, Config{Client: server, Peer: peer})
		if beats, _ := server.during(time.Minute, nil); len(beats) > 0 {
			t.Errorf("it sent %d heartbeats", len(beats))
		}
	})
}

func TestFailuresNameTheProxy(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://proxy.test:3128")
	t.Setenv("NO_PROXY", "other.test")
	synctest.Test(t, func(t *testing.T) {
		server := &faultyServer{stored: testPeer(), lease: func(context.Context) error {
			return &url.Error{Op: "Post", URL: "https://server.test/apis", Err: errors.New("Forbidden")}
		}}
		beat, err := New(Config{Client: server, Peer: testPeer()})
		if err != nil {
			t.Fatal(err)
		}
		var log strings.Builder
		logger := textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(&log)))
		ctx, cancel := context.WithTimeout(klog.NewContext(t.Context(), logger), time.Second)
		defer cancel()
		err = beat.Run(ctx)
		if err == nil || !strings.Contains(err.Error(), "proxy.test:3128") || !strings.Contains(log.String(), "proxy.test:3128") {
			t.Errorf("Run returned %v, and logged:\n%s", err, &log)
		}
	})
}
