package hostlb

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

type edit = func(*provider.Request)

func inState(state provider.BackendState) edit {
	return func(r *provider.Request) { r.Backends[0].State = state }
}

func onPort(port uint16) edit { return func(r *provider.Request) { r.Spec.Listeners[0].Port = port } }

func onAddress(address string) edit {
	return func(r *provider.Request) { r.Spec.Addresses = addresses(address) }
}

func checkedOn(port int32) edit {
	return func(r *provider.Request) {
		r.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{Port: new(intstr.FromInt32(port))}}
	}
}

func unlist(r *provider.Request)  { r.Backends = nil }
func unchanged(*provider.Request) {}

func TestWhenAConnectionIsCut(t *testing.T) {
	const (
		step    = 7300 * time.Millisecond
		timeout = provider.DefaultDrainTimeout
		never   = time.Duration(-1)
	)
	draining, notReady := inState(provider.BackendDraining), inState(provider.BackendNotReady)
	drainingFor := func(seconds int32) edit {
		return func(r *provider.Request) {
			r.Backends[0].State, r.Spec.DrainTimeoutSeconds = provider.BackendDraining, &seconds
		}
	}
	// Each edit applies to the healthy balancer, one step after the last. want counts from the first.
	for name, test := range map[string]struct {
		edits []edit
		want  time.Duration
	}{
		"no change":                        {[]edit{unchanged}, never},
		"a check added, moved and removed": {[]edit{checkedOn(81), checkedOn(82), unchanged}, never},
		"weight 0":                         {[]edit{func(r *provider.Request) { r.Backends[0].Weight = 0 }}, never},
		"preserved backends":               {[]edit{func(r *provider.Request) { r.Backends, r.PreserveBackends = nil, true }}, never},
		"Ready again":                      {[]edit{unlist, unchanged}, never},
		"draining":                         {[]edit{draining}, timeout},
		"not ready":                        {[]edit{notReady}, timeout},
		"unlisted":                         {[]edit{unlist}, timeout},
		"another address":                  {[]edit{func(r *provider.Request) { r.Backends[0].Addresses = addresses("192.0.2.2") }}, timeout},
		"another target port":              {[]edit{func(r *provider.Request) { r.Backends[0].Ports[0].Port++ }}, timeout},
		"another listener":                 {[]edit{onPort(81)}, timeout},
		"later states do not prolong it":   {[]edit{draining, notReady, unlist, draining}, timeout},
		"a second drain starts afresh":     {[]edit{draining, unchanged, draining}, 2*step + timeout},
		"no timeout":                       {[]edit{drainingFor(0)}, 0},
		"a longer timeout":                 {[]edit{draining, drainingFor(100)}, 100 * time.Second},
		"a timeout that has passed":        {[]edit{draining, drainingFor(1)}, step},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := startEngine(t, nil)
				f.ensure(healthy("id"))
				c := connection{"id", f.get("id").Servers[0].ServerID}
				f.withPlane(func(d *fakeDriver) { d.open.Insert(c) })
				start := time.Now()
				for _, edit := range test.edits {
					f.ensure(healthy("id", edit))
					time.Sleep(step)
				}
				time.Sleep(5 * time.Minute)
				got := never
				f.withPlane(func(d *fakeDriver) {
					if at, cut := d.cutAt[c]; cut {
						got = at.Sub(start)
					}
				})
				if got != test.want || !f.get("id").Deadline().IsZero() {
					t.Errorf("cut after %v, want %v; the servers are %+v", got, test.want, f.get("id").Servers)
				}
			})
		})
	}
}

func TestADrainWaitsForABrokenDataPlane(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startEngine(t, nil)
		f.ensure(healthy("id"))
		f.withPlane(func(d *fakeDriver) { d.broken = true })
		f.ensure(healthy("id", unlist))
		if time.Sleep(time.Minute); len(f.get("id").Servers) != 1 {
			t.Error("the server was forgotten without a sweep")
		}
		f.withPlane(func(d *fakeDriver) { d.broken = false })
		if time.Sleep(2 * time.Second); len(f.get("id").Servers) != 0 {
			t.Error("the server is still there")
		}
	})
}

func TestWhoGetsAPort(t *testing.T) {
	wildcard := onAddress("0.0.0.0")
	for name, test := range map[string]struct {
		// first exists, and pending has been admitted, when the newcomer asks.
		first, pending, newcomer provider.Request
		parked, refused          bool
	}{
		"the same socket":           {first: healthy("a"), newcomer: healthy("b"), refused: true},
		"another port":              {first: healthy("a"), newcomer: healthy("b", onPort(81))},
		"another address":           {first: healthy("a"), newcomer: healthy("b", onAddress("192.0.2.101"))},
		"a wildcard over it":        {first: healthy("a"), newcomer: healthy("b", wildcard, unlist), refused: true},
		"within a wildcard":         {first: healthy("a", wildcard, unlist), newcomer: healthy("b"), refused: true},
		"its own socket, widened":   {first: healthy("a"), newcomer: healthy("a", wildcard, unlist)},
		"a parked balancer's":       {first: healthy("a"), parked: true, newcomer: healthy("b"), refused: true},
		"one that is being taken":   {first: healthy("a"), pending: healthy("a", onPort(81)), newcomer: healthy("b", onPort(81)), refused: true},
		"one that is being vacated": {first: healthy("a"), pending: healthy("a", onPort(81)), newcomer: healthy("b"), refused: true},
	} {
		state := NewState(newHost(t, "192.0.2.100"), nil, func(b Balancer) (*Balancer, error) { return &b, nil })
		admit := func(request provider.Request, pending ...*Change[*Balancer]) *Change[*Balancer] {
			c := &Change[*Balancer]{ID: request.ID, Request: &request, done: make(chan struct{})}
			state.Admit(c, pending...)
			return c
		}
		first := admit(test.first)
		if test.parked {
			first.Next.Parked = errors.New("the port is taken")
		}
		state.Commit(first)
		var pending []*Change[*Balancer]
		if test.pending.ID != "" {
			pending = append(pending, admit(test.pending))
		}
		if err := admit(test.newcomer, pending...).err; (err != nil) != test.refused || err != nil && reasonOf(err) != v1alpha1.ReasonConflict {
			t.Errorf("%s: got error %v", name, err)
		}
	}
}

func TestWatchReportsWhatChangesAStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startEngine(t, nil)
		f.ensure(healthy("id"))
		var reports atomic.Int32
		go f.Watch(t.Context(), func(provider.Ref) { reports.Add(1) })
		for _, step := range []struct {
			name     string
			do       func(*fakeDriver)
			reports  int32
			degraded string
		}{
			{"nothing", func(*fakeDriver) {}, 0, ""},
			{"parking", func(d *fakeDriver) { d.unbindable = errors.New("taken") }, 1, "cannot listen: taken"},
			{"listening again", func(d *fakeDriver) { d.unbindable = nil }, 1, ""},
			{"a failure", func(d *fakeDriver) { d.broken = true }, 1, ""},
			{"a repair", func(d *fakeDriver) { d.broken = false }, 1, ""},
		} {
			f.withPlane(step.do)
			time.Sleep(time.Minute)
			status, err := f.Get(t.Context(), healthy("id").Balancer)
			if got := reports.Swap(0); got != step.reports || status.Degraded != step.degraded || err != nil {
				t.Errorf("%s: %d reports, and Get = %+v, %v", step.name, got, status, err)
			}
		}
	})
}

func TestAFailedSaveIsRetriedAndThenRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &Store{Dir: filepath.Join(t.TempDir(), "store"), Files: &statefile.Tracker{}, Validate: func(*provider.Balancer) error { return nil }}
		f := startEngine(t, store)
		// A file is in the directory's way.
		if err := os.WriteFile(store.Dir, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		f.ensure(healthy("id"))
		if status := f.ensure(healthy("id", onPort(81))); !strings.Contains(status.Degraded, "cannot be saved") {
			t.Errorf("Ensure = %+v", status)
		}
		if err := os.Remove(store.Dir); err != nil {
			t.Fatal(err)
		}
		time.Sleep(2 * roundPeriod)
		if err := f.Close(); err != nil || store.Files.Problems() != "" {
			t.Errorf("Close = %v, with the problems %q", err, store.Files.Problems())
		}
		if b := startEngine(t, store).get("id"); b == nil || len(b.Servers) != 1 || b.Servers[0].Listener != 81 {
			t.Errorf("restored %+v", b)
		}
	})
}

func TestAStalledDiskDelaysNoDrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &Store{Dir: t.TempDir(), Files: &statefile.Tracker{}}
		f := startEngine(t, store)
		f.ensure(healthy("id"))
		c := connection{"id", f.get("id").Servers[0].ServerID}
		f.withPlane(func(d *fakeDriver) { d.open.Insert(c) })
		f.ensure(healthy("id", unlist))

		// The first try fails, and the retry stalls until the test ends.
		tried := false
		store.Files.Save(t.Context(), "other", func() error {
			if tried {
				<-t.Context().Done()
			}
			tried = true
			return errors.New("the disk is failing")
		})
		time.Sleep(provider.DefaultDrainTimeout)
		f.withPlane(func(d *fakeDriver) {
			if d.open.Has(c) {
				t.Error("the connection is open after its drain's deadline")
			}
		})
	})
}

func TestACallThatCannotBeAnsweredChangesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startEngine(t, nil)
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := f.Ensure(ended, healthy("id")); !errors.Is(err, context.Canceled) {
			t.Errorf("with an ended context, Ensure = %v", err)
		}
		_ = f.Close()
		if _, err := f.Ensure(t.Context(), healthy("id")); !errors.Is(err, errClosed) || f.get("id") != nil {
			t.Errorf("after Close, Ensure = %v", err)
		}
	})
}
