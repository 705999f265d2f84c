package config

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// scripted is a provider whose every method runs the function.
type scripted func(context.Context) error

func (s scripted) Check(ctx context.Context, _ provider.Spec) error      { return s(ctx) }
func (s scripted) Delete(ctx context.Context, _ provider.Balancer) error { return s(ctx) }
func (s scripted) Watch(ctx context.Context, _ func(provider.Ref))       { _ = s(ctx) }

func (s scripted) Get(ctx context.Context, _ provider.Balancer) (provider.Status, error) {
	return provider.Status{}, s(ctx)
}

func (s scripted) Ensure(ctx context.Context, _ provider.Request) (provider.Status, error) {
	return provider.Status{}, s(ctx)
}

func (s scripted) List(ctx context.Context) ([]provider.Ref, error) {
	return []provider.Ref{{ID: "id"}}, s(ctx)
}

func (s scripted) Connected(ctx context.Context, _ provider.Ref) ([]string, error) {
	return nil, s(ctx)
}

func (s scripted) ReportBackends(ctx context.Context, _ provider.Ref) ([]provider.HostReport, error) {
	return nil, s(ctx)
}

func (s scripted) WatchBackends(ctx context.Context, _ func(provider.Ref)) { _ = s(ctx) }

// onOneHost keeps its balancers in the place lb1.
type onOneHost struct{ scripted }

func (p onOneHost) ListByPlace(ctx context.Context) (map[string][]provider.Ref, error) {
	return map[string][]provider.Ref{"lb1": {{ID: "id"}}}, p.scripted(ctx)
}

func (p onOneHost) Places(ctx context.Context) ([]string, error) {
	return []string{"lb1"}, p.scripted(ctx)
}

func succeed(context.Context) error { return nil }

func callerOf(p provider.Provider) *Caller {
	return &Caller{Provider: &Provider{Provider: p}, Leading: func() bool { return true }, Observe: func(string, Verb, error, time.Duration) {}}
}

func call(ctx context.Context, c *Caller, verb Verb, id string) (err error) {
	switch ref := (provider.Ref{ID: id, Namespace: "ns"}); verb {
	case List:
		_, err = c.List(ctx)
	case Connected:
		_, err = c.Connected(ctx, ref)
	case Report:
		_, err = c.ReportBackends(ctx, ref)
	default:
		_, err = c.Do(ctx, Call{Verb: verb, Request: provider.Request{Balancer: provider.Balancer{Ref: ref}}, Source: &v1alpha1.LBBindingSpec{}, Allow: &c.Provider.Allow})
	}
	return err
}

func TestEveryCallHasADeadlineAndSurvivesAPanic(t *testing.T) {
	for _, verb := range []Verb{Check, Get, Ensure, Delete, List, Connected, Report} {
		synctest.Test(t, func(t *testing.T) {
			never := make(chan error)
			defer close(never)
			for want, p := range map[string]scripted{
				"panicked: nil map":     func(context.Context) error { panic("nil map") },
				"did not finish within": func(context.Context) error { return <-never },
				"s: context deadline":   func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
			} {
				if err := call(t.Context(), callerOf(p), verb, "id"); err == nil || !strings.Contains(err.Error(), want) {
					t.Errorf("%s: got %v, want %q", verb, err, want)
				}
			}
			deposed := callerOf(scripted(succeed))
			deposed.Leading = func() bool { return false }
			if err := call(t.Context(), deposed, verb, "id"); !errors.Is(err, ErrNotLeader) {
				t.Errorf("%s after the term: got %v", verb, err)
			}
		})
	}
}

func TestAWatcherThatPanicsOnlyStopsWatching(t *testing.T) {
	watches := 0
	c := callerOf(scripted(func(context.Context) error { watches++; panic("nil map") }))
	c.Watch(t.Context(), nil)
	c.WatchBackends(t.Context(), nil)
	if watches != 2 {
		t.Errorf("%d of Watch and WatchBackends were called", watches)
	}
}

func TestTheAllowListGuardsEveryCallForANewSpec(t *testing.T) {
	for _, verb := range []Verb{Check, Get, Ensure, Delete} {
		calls := 0
		c := callerOf(scripted(func(context.Context) error { calls++; return nil }))
		c.Provider.Allow.Namespaces = []string{}
		if refusal, ok := errors.AsType[*provider.RefusedError](call(t.Context(), c, verb, "id")); !ok || refusal.Reason != v1alpha1.ReasonNotAllowed || calls > 0 {
			t.Errorf("%s: got %v after %d calls", verb, refusal, calls)
		}
		if _, err := c.Do(t.Context(), Call{Verb: verb, AllowedBefore: true}); err != nil || calls != 1 {
			t.Errorf("%s for a spec that was allowed before: got %v after %d calls", verb, err, calls)
		}
	}
}

func TestACallThatHangsBlocksOnlyItsBalancerEvenInTheNextTerm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := make(chan error)
		first := callerOf(scripted(func(context.Context) error { return <-results }))
		if err := call(t.Context(), first, Ensure, "hung"); err == nil {
			t.Fatal("the call did not hang")
		}
		next := *first
		for verb, blocked := range map[Verb]bool{Get: true, Ensure: true, Delete: true, Check: false, Connected: false} {
			if err := call(t.Context(), &next, verb, "hung"); errors.Is(err, errInFlight) != blocked {
				t.Errorf("%s: got %v", verb, err)
			}
		}
		if err := call(t.Context(), &next, Ensure, "other"); errors.Is(err, errInFlight) {
			t.Error("another balancer was blocked")
		}
		close(results)
		synctest.Wait()
		if err := call(t.Context(), &next, Ensure, "hung"); err != nil {
			t.Errorf("once the call has returned: %v", err)
		}
	})
}

func TestBalancersAreListedByPlace(t *testing.T) {
	plain, shared := callerOf(scripted(succeed)), callerOf(onOneHost{succeed})
	for place, c := range map[string]*Caller{privatePlace: plain, "lb1": shared} {
		got, err := c.List(t.Context())
		if diff := cmp.Diff(map[string][]provider.Ref{place: {{ID: "id"}}}, got); err != nil || diff != "" {
			t.Errorf("%v\n%s", err, diff)
		}
	}
	away := callerOf(onOneHost{func(context.Context) error { return errors.New("away") }})
	for name, test := range map[string]struct {
		caller *Caller
		place  string
		want   bool
	}{
		"its own place":      {shared, "lb1", true},
		"another place":      {shared, "lb2", false},
		"it cannot be asked": {away, "lb2", true},
		"a private place":    {away, privatePlace, false},
		"it shares no place": {plain, "lb1", false},
	} {
		if got := test.caller.MayUse(t.Context(), test.place); got != test.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
