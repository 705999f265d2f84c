package hostlb

// This file tells what the data plane sees of its servers.

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Observation is what the data plane sees of one server.
type Observation struct {
	ServerID
	// Protocol is set by Split.Observe. For UDP, each flow counts as a connection.
	Protocol v1alpha1.Protocol
	// Check is empty for an Unlisted server. Message says why it fails.
	Check   v1alpha1.CheckVerdict
	Message string
	// Open is the number of connections now.
	Open int32
	Totals
}

// Totals counts a server's traffic. It may start again from zero, as when HAProxy reloads.
type Totals struct {
	// Connections counts those that were sent to the server, and Errors those that could not be opened.
	Connections, Errors uint64
	// BytesSent went to the server, and BytesReceived came from it.
	BytesSent, BytesReceived uint64
}

// worstLast orders the verdicts of one backend's servers.
var worstLast = []v1alpha1.CheckVerdict{"", v1alpha1.CheckPassing, v1alpha1.CheckUnchecked, v1alpha1.CheckPending, v1alpha1.CheckFailing}

// Observe returns what the data plane sees of a balancer's servers, or provider.ErrNotFound.
func (e *Engine[B]) Observe(ctx context.Context, id string) ([]Observation, error) {
	return query(ctx, e, func() ([]Observation, error) {
		if b, ok := e.state.all[id]; ok {
			return e.driver.Observe(b)
		}
		return nil, provider.ErrNotFound
	})
}

// ByBackend merges the servers of each backend into one report. It sorts its argument.
func ByBackend(servers []Observation) []provider.BackendReport {
	slices.SortFunc(servers, func(a, b Observation) int {
		return cmp.Or(cmp.Compare(a.Backend, b.Backend), cmp.Compare(a.Listener, b.Listener))
	})
	var reports []provider.BackendReport
	for _, s := range servers {
		if s.Check == "" && s.Open == 0 {
			continue
		}
		if len(reports) == 0 || reports[len(reports)-1].Name != s.Backend {
			reports = append(reports, provider.BackendReport{Name: s.Backend})
		}
		report := &reports[len(reports)-1]
		report.Connections += s.Open
		if slices.Index(worstLast, s.Check) > slices.Index(worstLast, report.Check) {
			report.Check, report.Message = s.Check, s.Message
		}
	}
	return reports
}

// verdictWatchers are the running calls of WatchBackends.
type verdictWatchers struct {
	mu  sync.Mutex
	all []*func(provider.Ref)
}

// WatchBackends implements provider.BackendReporter.
func (e *Engine[B]) WatchBackends(ctx context.Context, changed func(provider.Ref)) {
	w := &e.state.watchers
	w.mu.Lock()
	w.all = append(w.all, &changed)
	w.mu.Unlock()
	// A verdict may have changed between the caller's last report and this call.
	for _, b := range e.snapshots() {
		changed(b.Base().Ref)
	}
	<-ctx.Done()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.all = slices.DeleteFunc(w.all, func(f *func(provider.Ref)) bool { return f == &changed })
}

// VerdictChanged tells the watchers that a verdict in the balancer has changed. Any goroutine may call it.
func (s *State[B]) VerdictChanged(ref provider.Ref) {
	s.watchers.mu.Lock()
	defer s.watchers.mu.Unlock()
	for _, changed := range s.watchers.all {
		(*changed)(ref)
	}
}
