package events

import (
	"context"
	"errors"
	"fmt"
	"math/rand"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/quick"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2/textlogger"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// fixture is a running Recorder, with what it has logged and stored. Use it under synctest.
type fixture struct {
	*Recorder
	stop func()

	mu     sync.Mutex
	log    strings.Builder
	stored []*corev1.Event
}

// start stores each Event for which fault, if there is one, returns nil.
func start(t *testing.T, fault Sink) *fixture {
	f := &fixture{}
	f.Recorder = NewRecorder(textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(f))), func(ctx context.Context, event *corev1.Event) error {
		if fault != nil {
			if err := fault(ctx, event); err != nil {
				return err
			}
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		f.stored = append(f.stored, event)
		return nil
	})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = f.Run(ctx) })
	f.stop = func() { cancel(); running.Wait() }
	t.Cleanup(f.stop)
	return f
}

func (f *fixture) Write(line []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.Write(line)
}

func (f *fixture) wantLogged(t *testing.T, text string, want int) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if got := strings.Count(f.log.String(), text); got != want {
		t.Errorf("%q was logged %d times, want %d", text, got, want)
	}
}

// messages returns those of the stored Events with this reason, in the order of a list.
func (f *fixture) messages(reason string) (found []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	slices.SortFunc(f.stored, func(a, b *corev1.Event) int { return strings.Compare(a.Name, b.Name) })
	for _, event := range f.stored {
		if event.Reason == reason {
			found = append(found, event.Message)
		}
	}
	return found
}

func (f *fixture) wantStored(t *testing.T, reason string, want int) {
	t.Helper()
	if got := len(f.messages(reason)); got != want {
		t.Errorf("%d Events with the reason %s were stored, want %d", got, reason, want)
	}
}

func named(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "prod", Name: name, UID: types.UID(name)}
}
func peer(i int) *v1alpha1.PeerEndpoint {
	return &v1alpha1.PeerEndpoint{ObjectMeta: named(fmt.Sprint("peer-", i))}
}
func binding(name string) *v1alpha1.LBBinding { return &v1alpha1.LBBinding{ObjectMeta: named(name)} }

func TestAMassExpiryIsLoggedInFullAndStoredInPart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, nil)
		for i := range 5000 {
			f.Event(peer(i), corev1.EventTypeWarning, "LeaseExpired", "")
		}
		f.Event(binding("db"), corev1.EventTypeWarning, "NoReadyBackends", "")
		time.Sleep(100 * time.Millisecond)
		f.wantStored(t, "NoReadyBackends", 1)
		time.Sleep(time.Hour)
		f.wantLogged(t, `reason="LeaseExpired"`, 5000)
		f.wantStored(t, "LeaseExpired", peerBurst)
		f.wantLogged(t, "dropped=", 1)
		f.wantLogged(t, `kind="PeerEndpoint" dropped=4800`, 1)
		if got := f.messages(reasonDropped); len(got) != 1 || !strings.HasPrefix(got[0], "4800 Events of PeerEndpoints") {
			t.Errorf("the drops were reported as %q", got)
		}
	})
}

// The store of a standalone server trims to 10,000. Below that, peers' Events never displace bindings'.
func TestAnHourOfFloodStoresUnderTenThousand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, nil)
		for i := range 2 * 3720 {
			f.Event(peer(i), corev1.EventTypeNormal, "Flood", "")
			f.Event(binding(fmt.Sprint(i)), corev1.EventTypeNormal, "Flood", "")
			time.Sleep(500 * time.Millisecond)
		}
		if got := len(f.messages("Flood")) + len(f.messages(reasonDropped)); got < 7200 || got >= 10_000 {
			t.Errorf("%d Events were stored", got)
		}
	})
}

func TestTwentySwitchoversAreStoredInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, nil)
		var want []string
		for range 20 {
			for _, step := range []string{"a fails", "none passes", "degraded", "b passes", "ready", "recovered"} {
				f.Eventf(binding("db"), corev1.EventTypeNormal, "Switchover", "%s", step)
				want = append(want, step)
			}
			time.Sleep(time.Second)
		}
		if diff := cmp.Diff(want, f.messages("Switchover")); diff != "" {
			t.Error(diff)
		}
	})
}

func TestAFlappingObjectLeavesRoomForOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, nil)
		for range 5000 {
			f.Event(peer(0), corev1.EventTypeNormal, "Flap", "")
		}
		for i := range peerBurst / 2 {
			f.Event(peer(i+1), corev1.EventTypeNormal, "Other", "")
		}
		time.Sleep(time.Minute)
		f.wantStored(t, "Flap", peerBurst/topicsPerBurst)
		f.wantStored(t, "Other", peerBurst/2)
	})
}

func TestABindingWhoseBackendsAllFailStillSaysThatItIsNotReady(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, nil)
		for range 5000 {
			f.Event(binding("web"), corev1.EventTypeWarning, "BackendFailing", "")
		}
		f.Event(binding("web"), corev1.EventTypeWarning, v1alpha1.ReasonChecksFailing, "")
		time.Sleep(time.Minute)
		f.wantStored(t, v1alpha1.ReasonChecksFailing, 1)
	})
}

func TestARefusalIsLoggedOnceAndHoldsNothingUp(t *testing.T) {
	terminating := apierrors.NewForbidden(corev1.Resource("events"), "", errors.New("terminating"))
	terminating.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: corev1.NamespaceTerminatingCause}}
	for refusal, logged := range map[error]int{
		apierrors.NewForbidden(corev1.Resource("events"), "", errors.New("no role")): 1,
		apierrors.NewNotFound(corev1.Resource("namespaces"), "prod"):                 1,
		apierrors.NewAlreadyExists(corev1.Resource("events"), ""):                    0,
		terminating: 0,
	} {
		synctest.Test(t, func(t *testing.T) {
			f := start(t, func(_ context.Context, event *corev1.Event) error {
				if event.Reason == "Refused" {
					return refusal
				}
				return nil
			})
			for i := range 10 {
				f.Event(peer(i), corev1.EventTypeNormal, "Refused", "")
				f.Event(peer(i), corev1.EventTypeNormal, "Taken", "")
			}
			time.Sleep(time.Second)
			f.wantStored(t, "Taken", 10)
			f.stop()
			f.wantLogged(t, "Cannot store", logged)
			f.wantLogged(t, "dropped=", 0)
		})
	}
}

func TestAFrozenStoreBlocksNoCallerAndIsRetried(t *testing.T) {
	for outage, want := range map[time.Duration]int{time.Minute: 10, time.Hour: 0} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			f := start(t, func(ctx context.Context, _ *corev1.Event) error {
				if time.Since(began) < outage {
					<-ctx.Done()
				}
				return ctx.Err()
			})
			for i := range 10 {
				f.Event(peer(i), corev1.EventTypeNormal, "Early", "")
			}
			if waited := time.Since(began); waited != 0 {
				t.Errorf("recording took %v", waited)
			}
			time.Sleep(2 * outage)
			f.wantStored(t, "Early", want)
			f.wantLogged(t, "Cannot store", 1)
		})
	}
}

func TestTheEndOfATermCountsWhatWasNotStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, func(context.Context, *corev1.Event) error { return errors.New("no etcd") })
		for i := range 1000 {
			f.Event(peer(i), corev1.EventTypeNormal, "Late", "")
		}
		time.Sleep(time.Second)
		f.stop()
		f.wantLogged(t, "dropped=1000", 1)
	})
}

func TestAMessageIsOneBoundedLineOfText(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, nil)
		f.Event(binding("db"), corev1.EventTypeWarning, "Text", "100%\n\x1b[2Jgone")
		time.Sleep(time.Second)
		f.wantLogged(t, "\n", 1)
		if diff := cmp.Diff([]string{"100%  [2Jgone"}, f.messages("Text")); diff != "" {
			t.Error(diff)
		}
	})
	err := quick.Check(func(part []byte, times uint8) bool {
		line := oneLine(strings.Repeat(string(part), int(times)))
		return len(line) <= bounds.Message && utf8.ValidString(line) && !strings.ContainsFunc(line, unicode.IsControl)
	}, &quick.Config{Rand: rand.New(rand.NewSource(1))})
	if err != nil {
		t.Error(err)
	}
}
