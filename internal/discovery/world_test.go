package discovery

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/fake"
)

const keepGone = 10 * time.Minute

// world is a source whose faults a test scripts, on a fake clock.
type world struct {
	*testing.T
	client *fake.Clientset
	logger klog.Logger

	mu      sync.Mutex
	members []Member
	listErr error
	faults  map[string]func(context.Context) error
}

func member(name string) Member {
	return Member{Name: name, Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.1")}, Ports: []v1alpha1.PeerPort{{Name: "https", Port: 443}}}
}

func hang(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func refuse(context.Context) error { return errors.New("refused") }

func (w *world) List(context.Context, []Member) ([]Member, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.members, w.listErr
}

type scripted struct {
	*world
	name string
}

func (w *world) Checker(m Member) Checker { return scripted{w, m.Name} }

func (scripted) Close() {}

func (c scripted) Check(ctx context.Context) (string, error) {
	c.mu.Lock()
	fault := c.faults[c.name]
	c.mu.Unlock()
	if fault != nil {
		return "", fault(ctx)
	}
	return "v1\x1b", nil
}

// inWorld runs a test with the healthy members a and b, before the loop starts.
func inWorld(t *testing.T, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		test(&world{
			T: t, client: fake.NewSimpleClientset(), logger: ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(0))),
			members: []Member{member("a"), member("b")}, faults: map[string]func(context.Context) error{},
		})
	})
}

// lead runs the loop for a second, and on until stop.
func (w *world) lead() (stop func()) {
	ctx, cancel := context.WithCancel(klog.NewContext(w.Context(), w.logger))
	var running sync.WaitGroup
	running.Go(func() {
		_ = New(Config{Client: w.client, Source: w, Role: v1alpha1.RoleEtcd, ListPeriod: time.Second, KeepGone: keepGone}).Run(ctx)
	})
	stop = func() { cancel(); running.Wait() }
	w.Cleanup(stop)
	w.after(time.Second, func() {})
	return stop
}

// after makes a change and lets time pass.
func (w *world) after(d time.Duration, change func()) {
	w.mu.Lock()
	change()
	w.mu.Unlock()
	time.Sleep(d)
	synctest.Wait()
}

func (w *world) peer(name string) *v1alpha1.PeerEndpoint {
	peer, _ := w.client.PeeringV1alpha1().PeerEndpoints(Namespace).Get(w.Context(), name, metav1.GetOptions{})
	return peer
}

func (w *world) edit(name string, change func(*v1alpha1.PeerEndpoint)) {
	peer := w.peer(name)
	change(peer)
	if _, err := w.client.PeeringV1alpha1().PeerEndpoints(Namespace).Update(w.Context(), peer, metav1.UpdateOptions{}); err != nil {
		w.Fatal(err)
	}
	synctest.Wait()
}

// expect takes the verdicts on a and b.
func (w *world) expect(want string) {
	w.Helper()
	var got []string
	for _, name := range []string{"a", "b"} {
		if peer := w.peer(name); peer != nil && peer.Status.Probe != nil {
			got = append(got, string(peer.Status.Probe.Result))
		} else {
			got = append(got, "-")
		}
	}
	if strings.Join(got, " ") != want {
		w.Errorf("the verdicts are %v, want %s", got, want)
	}
}

func (w *world) expectLoggedOnce(text string) {
	w.Helper()
	log := w.logger.GetSink().(ktesting.Underlier).GetBuffer().String()
	if strings.Count(log, text) != 1 || strings.Contains(log, "ERROR") {
		w.Errorf("want %q once, and no error, in:\n%s", text, log)
	}
}
