package remote

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func (f *fixture) ensure(t *testing.T, port uint16, backend string) provider.Status {
	t.Helper()
	status, err := f.Ensure(t.Context(), request(port, backend))
	must(t, err)
	return status
}

func (h *fakeHost) await(t *testing.T, want string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%s to have %q", h.URL, want), func() bool { return h.balancer() == want })
}

func (h *fakeHost) awaitPings(t *testing.T, want int) {
	t.Helper()
	eventually(t, "pings", func() (enough bool) {
		h.with(func() { enough = h.pings >= want })
		return enough
	})
}

func TestCallsCarryTheTermAndARisingSequence(t *testing.T) {
	f := newFixture(t)
	var last protocol.Stamp
	for _, backend := range []string{"x", "y"} {
		_, err := f.Ensure(fencing.WithTerm(t.Context(), 7), request(80, backend))
		must(t, err)
		f.b.await(t, "80 "+backend)
		f.b.with(func() {
			got := f.b.balancers[ref.ID].Stamp
			if got.Term != 7 || got.Sequence <= last.Sequence {
				t.Errorf("got %+v after %+v", got, last)
			}
			last = got
		})
	}
}

func TestAHungHostBlocksNothingAndLaterGetsOnlyTheLatestChange(t *testing.T) {
	f := newFixture(t).withShortGrace()
	f.ensure(t, 80, "first")
	f.a.await(t, "80 first")
	must(t, f.hosts[0].awaitLatestChange(t.Context(), ref.ID))
	f.a.with(func() { f.a.ensures = 0 })
	release := f.a.hang(t, protocol.PathEnsure)
	for i := range 50 {
		f.ensure(t, 80, fmt.Sprint(i))
		if got := f.b.balancer(); got != fmt.Sprint("80 ", i) {
			t.Fatalf("after change %d the other host has %q", i, got)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if names, err := f.Connected(ctx, ref); err == nil {
		t.Errorf("Connected = %q while a host has not heard of the drain", names)
	}
	release()
	f.a.await(t, "80 49")
	f.a.with(func() {
		if f.a.ensures != 2 {
			t.Errorf("it was sent %d changes, want the one that hung and the last", f.a.ensures)
		}
	})
}

func TestAHostThatIsLostIsNamedAndThenRepaired(t *testing.T) {
	f := newFixture(t)
	status := f.follow(t, request(80, "x"))
	eventually(t, "the shared address and each host's own", func() bool { return len(status().Ingress) == 3 })

	f.a.fail(protocol.CodeFailed)
	eventually(t, "Degraded", func() bool { return status().Degraded == "host "+f.a.URL+": injected" })
	if got := status().Ingress; len(got) != 3 {
		t.Errorf("the ingress shrank to %v", got)
	}
	f.a.with(func() { clear(f.a.balancers) })
	f.a.setFault(nil)
	eventually(t, "the end of Degraded", func() bool { return status().Degraded == "" })
	f.a.await(t, "80 x")
}

func TestHealthFollowsThePingsOfATerm(t *testing.T) {
	f := newFixture(t)
	up := func() string {
		var states []bool
		for _, host := range f.Health() {
			states = append(states, host.Up && time.Until(host.CertificateExpiry).Round(time.Hour) == time.Hour)
		}
		return fmt.Sprint(states)
	}
	before := up()
	ctx, endTerm := context.WithCancel(t.Context())
	defer endTerm()
	var watching sync.WaitGroup
	watching.Go(func() { f.Watch(ctx, func(provider.Ref) {}) })
	eventually(t, "both hosts to be up", func() bool { return up() == "[true true]" })
	f.b.Close()
	eventually(t, "one host to be away", func() bool { return up() == "[true false]" })
	endTerm()
	if watching.Wait(); before != "[]" || up() != "[]" {
		t.Errorf("got %s before the term and %s after it", before, up())
	}
}

func TestAHostThatRestartsBetweenPingsIsRepaired(t *testing.T) {
	f := newFixture(t)
	f.follow(t, request(80, "x"))
	f.a.await(t, "80 x")
	f.a.awaitPings(t, 2)
	f.a.with(func() { f.a.epoch, f.a.balancers = "second", map[string]protocol.Ensure{} })
	f.a.await(t, "80 x")
}

func TestHealthyHostsCauseNoFurtherCalls(t *testing.T) {
	f := newFixture(t)
	f.a.with(func() { f.a.epoch = "first" })
	f.ensure(t, 80, "x")
	var watching sync.WaitGroup
	t.Cleanup(watching.Wait)
	watching.Go(func() { f.Watch(t.Context(), func(ref provider.Ref) { t.Errorf("Watch asked for %v", ref) }) })
	f.a.awaitPings(t, 3)
}

func TestALateFailureIsReportedAndRetried(t *testing.T) {
	f := newFixture(t).withShortGrace()
	f.a.setFault(func(path string, _ protocol.Ensure) *protocol.Error {
		if path != protocol.PathEnsure {
			return nil
		}
		time.Sleep(2 * shortGrace)
		return &protocol.Error{Code: protocol.CodeFailed, Message: "disk\x1b[2J\nfull"}
	})
	status := f.follow(t, request(80, "x"))
	eventually(t, "Degraded", func() bool { return status().Degraded == "host "+f.a.URL+": disk [2J full" })
	f.a.setFault(nil)
	eventually(t, "the end of Degraded", func() bool { return status().Degraded == "" })
	f.a.await(t, "80 x")
}

func TestAHostThatAloneRefusesASpecStillGetsBackendUpdates(t *testing.T) {
	f := newFixture(t)
	f.ensure(t, 80, "x")
	f.a.await(t, "80 x")
	f.b.await(t, "80 x")
	refuse := func(path string, call protocol.Ensure) *protocol.Error {
		if path != protocol.PathEnsure {
			return nil
		}
		oldSpec := call.Spec.Listeners[0].Port == 80
		if call.Fallback != oldSpec {
			t.Errorf("a call for port %d has fallback: %v", call.Spec.Listeners[0].Port, call.Fallback)
		}
		if oldSpec {
			return nil
		}
		return &protocol.Error{Code: protocol.CodeConflict, Message: "port taken", AcceptedSpec: new(request(80, "").Spec)}
	}
	f.a.setFault(refuse)
	f.b.setFault(refuse)
	_, err := f.Ensure(t.Context(), request(81, "y"))
	if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Reason != v1alpha1.ReasonConflict || !strings.Contains(refused.Message, f.b.URL+": port taken") {
		t.Fatalf("refused by all, Ensure = %v", err)
	}
	eventually(t, "the queue to be idle", func() (idle bool) {
		f.hosts[0].mu.Lock()
		defer f.hosts[0].mu.Unlock()
		return !f.hosts[0].queues[ref.ID].running
	})
	if got := f.a.balancer(); got != "80 x" {
		t.Errorf("refused by all, the balancer became %q", got)
	}

	f.b.setFault(nil)
	if got := f.ensure(t, 81, "z").Degraded; got != "host "+f.a.URL+": port taken" {
		t.Errorf("Degraded = %q", got)
	}
	f.a.await(t, "80 z")
	f.b.await(t, "81 z")
}

func TestAHostThatReturnsEmptyDoesNotGiveAPortToANewcomer(t *testing.T) {
	f := newFixture(t)
	f.follow(t, request(80, "incumbent"))
	f.a.await(t, "80 incumbent")
	f.b.await(t, "80 incumbent")
	eventually(t, "the first host's restart to be seen", func() bool {
		f.a.with(func() { f.a.epoch += "again" })
		return !f.hosts[0].reconnectedAt().IsZero()
	})

	// Only the second host knows that the port is taken.
	newcomer := request(80, "newcomer")
	newcomer.ID = "newcomer"
	f.b.setFault(func(path string, call protocol.Ensure) *protocol.Error {
		if path == protocol.PathEnsure && call.ID == newcomer.ID {
			return &protocol.Error{Code: protocol.CodeConflict, Message: "port taken"}
		}
		return nil
	})
	for _, previous := range []*provider.Spec{nil, new(request(81, "").Spec)} {
		newcomer.Previous = previous
		if _, err := f.Ensure(t.Context(), newcomer); err == nil || err.Error() != "host "+f.b.URL+": port taken" {
			t.Errorf("Ensure = %v", err)
		}
	}
	f.a.with(func() {
		if _, ok := f.a.balancers[newcomer.ID]; ok {
			t.Error("the first host gave the port away")
		}
	})
}

func TestAnUnresponsiveHostDoesNotBlockANewBalancer(t *testing.T) {
	f := newFixture(t).withShortGrace()
	f.a.setFault(func(string, protocol.Ensure) *protocol.Error {
		<-t.Context().Done()
		return nil
	})
	ctx, cancel := context.WithTimeout(t.Context(), callTimeout/2)
	defer cancel()
	_, err := f.Ensure(ctx, request(80, "x"))
	must(t, err)
}

func TestANewLeaderDoesNotArbitrateAnExistingBalancer(t *testing.T) {
	f := newFixture(t)
	f.b.with(func() { f.b.balancers[ref.ID] = protocol.Ensure{Request: request(80, "x")} })
	f.a.fail(protocol.CodeConflict, protocol.PathEnsure)
	f.ensure(t, 80, "y")
	f.b.await(t, "80 y")
}

func TestWhenAllHostsFailRetryOutranksRefusalOutranksError(t *testing.T) {
	f := newFixture(t)
	f.a.Close()
	for code, want := range map[protocol.Code]string{
		protocol.CodeRetry: "*provider.RetryError", protocol.CodeNotAllowed: "*provider.RefusedError", protocol.CodeStale: "remote.failures", "Novel": "remote.failures",
	} {
		f.b.fail(code)
		if _, err := f.Ensure(t.Context(), request(80, "x")); fmt.Sprintf("%T", err) != want || !strings.Contains(err.Error(), f.a.URL) {
			t.Errorf("%s: got %T %v, want a %s that names each host", code, err, err, want)
		}
	}
}

func TestDeleteIsPendingUntilEveryHostConfirms(t *testing.T) {
	f := newFixture(t).withShortGrace()
	f.ensure(t, 80, "x")
	f.a.await(t, "80 x")
	f.a.fail(protocol.CodeFailed)
	unwanted := request(80, "x").Balancer
	if retry, ok := errors.AsType[*provider.RetryError](f.Delete(t.Context(), unwanted)); !ok || !strings.Contains(retry.Message, f.a.URL) {
		t.Fatalf("Delete = %v", retry)
	}
	f.b.await(t, "")

	// The host is always slower than the grace period. Delete must still succeed in the end.
	f.a.setFault(func(string, protocol.Ensure) *protocol.Error {
		time.Sleep(2 * shortGrace)
		return nil
	})
	eventually(t, "Delete to succeed", func() bool { return f.Delete(t.Context(), unwanted) == nil })
	if got := f.a.balancer(); got != "" {
		t.Errorf("the host still has %q", got)
	}
}

func TestReadsCombineAllHosts(t *testing.T) {
	f := newFixture(t)
	f.a.fail(protocol.CodeUnimplemented, protocol.PathList)
	f.a.with(func() { f.a.connected = []string{"y", "x"} })
	f.b.with(func() {
		f.b.connected, f.b.balancers[ref.ID] = []string{"z", "x"}, protocol.Ensure{Request: request(80, "x")}
	})
	if got, err := f.Connected(t.Context(), ref); !slices.Equal(got, []string{"x", "y", "z"}) {
		t.Errorf("Connected = %q, %v", got, err)
	}
	eventually(t, "List and Get to find what one host has", func() bool {
		refs, _ := f.List(t.Context())
		_, err := f.Get(t.Context(), provider.Balancer{Ref: ref})
		return slices.Equal(refs, []provider.Ref{ref}) && err == nil
	})

	f.b.Close()
	if got, err := f.Connected(t.Context(), ref); err == nil {
		t.Errorf("with a host out of reach, Connected = %q", got)
	}
	f.a.Close()
	_, listErr := f.List(t.Context())
	if _, err := f.Get(t.Context(), provider.Balancer{Ref: ref}); err == nil || errors.Is(err, provider.ErrNotFound) || listErr == nil {
		t.Errorf("with no host in reach, Get gives %v and List %v", err, listErr)
	}
}

func TestAPluginMayLackTheOptionalCalls(t *testing.T) {
	f := newFixture(t)
	f.a.fail(protocol.CodeUnimplemented)
	f.b.fail(protocol.CodeFailed)
	if _, err := f.List(t.Context()); err == nil || errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("with a host that is only failing, List = %v", err)
	}
	f.b.fail(protocol.CodeUnimplemented)
	_, listErr := f.List(t.Context())
	if _, err := f.Connected(t.Context(), ref); !errors.Is(err, errors.ErrUnsupported) || !errors.Is(listErr, errors.ErrUnsupported) {
		t.Errorf("Connected gives %v and List %v", err, listErr)
	}
}

func TestARenewedCertificateNeedsNoRestart(t *testing.T) {
	f := newFixture(t)
	f.issue(t, pki.Admin)
	if _, err := f.List(t.Context()); err == nil {
		t.Fatal("a certificate of another role was good enough")
	}
	f.issue(t, pki.Replica)
	f.ensure(t, 80, "x")
}

func TestAHostCertificateFromAnotherCAIsRejected(t *testing.T) {
	f := newFixture(t)
	f.cas[pki.Balancer] = f.cas[pki.PeerRole]
	impostor := f.startHost(t)
	f.config.URLs = []string{impostor.URL}
	p, err := New(f.config)
	must(t, err)
	if _, err := p.Ensure(t.Context(), request(80, "x")); err == nil || !strings.Contains(err.Error(), "unknown authority") || impostor.balancer() != "" {
		t.Errorf("Ensure = %v", err)
	}
}

func TestABalancerIsAbsentOnlyIfEveryHostSaysSo(t *testing.T) {
	f := newFixture(t)
	if _, err := f.Get(t.Context(), request(80, "x").Balancer); !errors.Is(err, provider.ErrNotFound) {
		t.Errorf("with both hosts empty: %v", err)
	}
	f.a.setFault(func(string, protocol.Ensure) *protocol.Error { return &protocol.Error{Message: "down"} })
	_, err := f.Get(t.Context(), request(80, "x").Balancer)
	if _, waits := errors.AsType[*provider.RetryError](err); !waits {
		t.Errorf("with one host away: %v", err)
	}
}

func TestAReconnectedHostGetsItsPreviousBalancersFirst(t *testing.T) {
	incumbent, challenger := provider.Ref{ID: "incumbent"}, provider.Ref{ID: "challenger"}
	h := &balancerHost{queues: map[string]*changeQueue{"incumbent": {ref: incumbent, everAccepted: true}, "challenger": {ref: challenger}}}
	if first, second, third := h.needingEnsure(true, false), h.needingEnsure(false, false), h.needingEnsure(false, false); fmt.Sprint(first, second, third) != "[{incumbent  }] [{challenger  }] []" {
		t.Errorf("three pings asked for %v, %v and %v", first, second, third)
	}
}
