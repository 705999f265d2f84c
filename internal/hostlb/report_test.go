package hostlb

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestByBackend(t *testing.T) {
	const passing, unchecked, pending, failing = v1alpha1.CheckPassing, v1alpha1.CheckUnchecked, v1alpha1.CheckPending, v1alpha1.CheckFailing
	seen := func(name string, listener uint16, check v1alpha1.CheckVerdict, message string, open int32) Observation {
		return Observation{ServerID: ServerID{Backend: name, Listener: listener}, Check: check, Message: message, Open: open}
	}
	for name, test := range map[string]struct {
		servers []Observation
		want    []provider.BackendReport
	}{
		"none": {},
		"in order of name": {
			[]Observation{seen("b", 80, passing, "", 0), seen("a", 80, pending, "", 0)},
			[]provider.BackendReport{{Name: "a", Check: pending}, {Name: "b", Check: passing}},
		},
		"the worst verdict and all connections": {
			[]Observation{seen("a", 80, passing, "", 1), seen("a", 81, unchecked, "", 2), seen("b", 80, pending, "", 0), seen("b", 81, unchecked, "", 0)},
			[]provider.BackendReport{{Name: "a", Check: unchecked, Connections: 3}, {Name: "b", Check: pending}},
		},
		"the message of the lowest failing listener": {
			[]Observation{seen("a", 82, failing, "second", 0), seen("a", 81, failing, "first", 0), seen("a", 80, pending, "", 0)},
			[]provider.BackendReport{{Name: "a", Check: failing, Message: "first"}},
		},
		"an unlisted backend only while it has connections": {
			[]Observation{seen("a", 80, "", "", 0), seen("b", 80, "", "", 1)},
			[]provider.BackendReport{{Name: "b", Connections: 1}},
		},
		"a moved backend with the connections to its old address": {
			[]Observation{seen("a", 80, "", "", 2), seen("a", 80, passing, "", 1)},
			[]provider.BackendReport{{Name: "a", Check: passing, Connections: 3}},
		},
	} {
		if diff := cmp.Diff(test.want, ByBackend(test.servers)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestReportBackends(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, request := startEngine(t, nil), healthy("id")
		both := NewSplit(f.Engine, startEngine(t, nil).Engine)
		if _, err := both.ReportBackends(t.Context(), request.Ref); !errors.Is(err, provider.ErrNotFound) {
			t.Errorf("with no balancer, got %v", err)
		}
		f.ensure(request)
		got, err := both.ReportBackends(t.Context(), request.Ref)
		want := []provider.HostReport{{Backends: []provider.BackendReport{{Name: "a", Check: v1alpha1.CheckUnchecked}}}}
		if diff := cmp.Diff(want, got); diff != "" || err != nil {
			t.Errorf("error %v (-want +got):\n%s", err, diff)
		}
		_ = f.Close()
		if _, err := both.ReportBackends(t.Context(), request.Ref); !errors.Is(err, errClosed) {
			t.Errorf("after Close, got %v", err)
		}
	})
}

func TestEachWatcherHearsOfVerdictsUntilItsContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := startEngine(t, nil)
		f.ensure(healthy("old"))
		var brief, lasting []string
		ctx, cancel := context.WithCancel(t.Context())
		go f.WatchBackends(ctx, func(ref provider.Ref) { brief = append(brief, ref.ID) })
		go f.WatchBackends(t.Context(), func(ref provider.Ref) { lasting = append(lasting, ref.ID) })
		synctest.Wait()
		f.state.VerdictChanged(provider.Ref{ID: "first"})
		cancel()
		synctest.Wait()
		f.state.VerdictChanged(provider.Ref{ID: "second"})
		if diff := cmp.Diff([][]string{{"old", "first"}, {"old", "first", "second"}}, [][]string{brief, lasting}); diff != "" {
			t.Errorf("(-want +got):\n%s", diff)
		}
	})
}
