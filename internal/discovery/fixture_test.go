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

// fixture is a Source whose faults a test scripts, on a fake clock.
type fixture struct {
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

func (f *fixture) List(context.Context, []Member) ([]Member, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.members, f.listErr
}

type scriptedChecker struct {
	*fixture
	name string
}

func (f *fixture) Checker(m Member) Checker { return scriptedChecker{f, m.Name} }

func (scriptedChecker) Close() {}

func (c scriptedChecker) Check(ctx context.Context) (string, error) {
	c.mu.Lock()
	fault := c.faults[c.name]
	c.mu.Unlock()
	if fault != nil {
		return "", fault(ctx)
	}
	return "v1\x1b", nil
}

// withFixture runs a test with the healthy members a and b. The loop has not started.
func withFixture(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		test(&fixture{
			T: t, client: fake.NewSimpleClientset(), logger: ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(0))),
			members: []Member{member("a"), member("b")}, faults: map[string]func(context.Context) error{},
		})
	})
}

// lead starts the loop, as a new leader does, and lets a second pass.
func (f *fixture) lead() (stop func()) {
	ctx, cancel := context.WithCancel(klog.NewContext(f.Context(), f.logger))
	var running sync.WaitGroup
	running.Go(func() {
		_ = New(Config{Client: f.client, Source: f, Role: v1alpha1.RoleEtcd, ListPeriod: time.Second, KeepGone: keepGone}).Run(ctx)
	})
	stop = func() { cancel(); running.Wait() }
	f.Cleanup(stop)
	f.after(time.Second, func() {})
	return stop
}

// after makes a change and lets time pass.
func (f *fixture) after(d time.Duration, change func()) {
	f.mu.Lock()
	change()
	f.mu.Unlock()
	time.Sleep(d)
	synctest.Wait()
}

func (f *fixture) peer(name string) *v1alpha1.PeerEndpoint {
	peer, _ := f.client.PeeringV1alpha1().PeerEndpoints(Namespace).Get(f.Context(), name, metav1.GetOptions{})
	return peer
}

func (f *fixture) edit(name string, change func(*v1alpha1.PeerEndpoint)) {
	peer := f.peer(name)
	change(peer)
	if _, err := f.client.PeeringV1alpha1().PeerEndpoints(Namespace).Update(f.Context(), peer, metav1.UpdateOptions{}); err != nil {
		f.Fatal(err)
	}
	synctest.Wait()
}

// expect checks the probe results of a and b, such as "Success Failure". "-" means that there is
// none.
func (f *fixture) expect(want string) {
	f.Helper()
	var got []string
	for _, name := range []string{"a", "b"} {
		if peer := f.peer(name); peer != nil && peer.Status.Probe != nil {
			got = append(got, string(peer.Status.Probe.Result))
		} else {
			got = append(got, "-")
		}
	}
	if strings.Join(got, " ") != want {
		f.Errorf("the verdicts are %v, want %s", got, want)
	}
}

func (f *fixture) expectLoggedOnce(text string) {
	f.Helper()
	log := f.logger.GetSink().(ktesting.Underlier).GetBuffer().String()
	if strings.Count(log, text) != 1 || strings.Contains(log, "ERROR") {
		f.Errorf("want %q once, and no error, in:\n%s", text, log)
	}
}
