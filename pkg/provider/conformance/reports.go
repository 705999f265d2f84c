package conformance

// This file has the rules of Config.Reports.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func (f *fixture) reporter() provider.BackendReporter {
	f.Helper()
	reporter, ok := f.provider.(provider.BackendReporter)
	if !ok {
		f.Fatalf("Config.Reports is set, and %T is not a provider.BackendReporter", f.provider)
	}
	return reporter
}

func seen(name string, check v1alpha1.CheckVerdict) provider.BackendReport {
	return provider.BackendReport{Name: name, Check: check}
}

func seenWith(connections int32, name string, check v1alpha1.CheckVerdict) provider.BackendReport {
	return provider.BackendReport{Name: name, Check: check, Connections: connections}
}

// compareReport reads a report, and says how it differs from want. Every host must give
// the wanted verdicts, and their connections are added up. Messages may be in any words.
func (f *fixture) compareReport(request provider.Request, want []provider.BackendReport) error {
	hosts, err := f.reporter().ReportBackends(f.Context(), request.Ref)
	if err != nil {
		return fmt.Errorf("ReportBackends: %w", err)
	}
	merged := map[string]provider.BackendReport{}
	for _, host := range hosts {
		if host.Unknown != "" {
			return fmt.Errorf("host %q gave no report: %s", host.Host, host.Unknown)
		}
		if !slices.IsSortedFunc(host.Backends, byName) {
			f.Fatalf("the report is not sorted by name: %+v", host.Backends)
		}
		for _, b := range host.Backends {
			if strings.Contains(b.Message, privateText) {
				f.Fatalf("the report quotes what %s sent: %q", b.Name, b.Message)
			}
			if b.Check == v1alpha1.CheckFailing && b.Message == "" {
				return fmt.Errorf("got %+v, want a message that says why the check fails", b)
			}
			other, twice := merged[b.Name]
			if twice && other.Check != b.Check {
				return fmt.Errorf("the hosts disagree: %+v", hosts)
			}
			merged[b.Name] = seenWith(other.Connections+b.Connections, b.Name, b.Check)
		}
	}
	if got := slices.SortedFunc(maps.Values(merged), byName); !slices.Equal(got, want) {
		return fmt.Errorf("the report is %+v, want %+v", got, want)
	}
	return nil
}

func byName(a, b provider.BackendReport) int { return strings.Compare(a.Name, b.Name) }

func (f *fixture) expectReport(request provider.Request, want ...provider.BackendReport) {
	f.Helper()
	f.eventually(func() error { return f.compareReport(request, want) })
}

func reportOfAbsentBalancer(f *fixture) {
	request := f.request()
	expectNotFound := func() error {
		if hosts, err := f.reporter().ReportBackends(f.Context(), request.Ref); !errors.Is(err, provider.ErrNotFound) {
			return fmt.Errorf("got %+v and error %q from ReportBackends, want ErrNotFound", hosts, fmt.Sprint(err))
		}
		return nil
	}
	f.eventually(expectNotFound)
	f.ensure(request)
	f.expectReport(request)
	f.remove(request)
	f.eventually(expectNotFound)
}

func reportedVerdicts(f *fixture) {
	a, b, c, d := f.checkedBackend("a", passes), f.checkedBackend("b", fails), f.checkedBackend("c", hangs), f.checkedBackend("d", passes)
	d.Weight = 0
	// The last has no port for the check, and so is skipped.
	request := f.request(a.Backend, b.Backend, c.Backend, d.Backend, f.backend("skipped"))
	request.Spec.HealthCheck = httpCheck(1)
	f.ensure(request)
	want := []provider.BackendReport{seen("a", v1alpha1.CheckPassing), seen("b", v1alpha1.CheckFailing), seen("c", v1alpha1.CheckPending), seen("d", v1alpha1.CheckPassing)}
	f.expectReport(request, want...)
	f.changeSpec(&request, longerIdleTimeout)
	f.expectReport(request, want...)

	// Checks go on whatever the state: TrustHealthCheck and the live view depend on that.
	request.Backends = []provider.Backend{inState(provider.BackendNotReady, a.Backend), inState(provider.BackendDraining, b.Backend), c.Backend}
	f.ensure(request)
	a.set(fails)
	b.set(passes)
	c.set(passes)
	f.expectReport(request, seen("a", v1alpha1.CheckFailing), seen("b", v1alpha1.CheckPassing), seen("c", v1alpha1.CheckPassing))

	f.changeSpec(&request, func(spec *provider.Spec) { spec.HealthCheck = nil })
	f.expectReport(request, seen("a", v1alpha1.CheckUnchecked), seen("b", v1alpha1.CheckUnchecked), seen("c", v1alpha1.CheckUnchecked))
}

func reportedConnections(f *fixture) {
	a, b := f.backend("a"), f.backend("b")
	request := f.request(a)
	request.Spec.DrainTimeoutSeconds = new(int32(3600))
	f.ensure(request)
	first := f.connectEach(request)["a"]
	f.expectReport(request, seenWith(1, "a", v1alpha1.CheckUnchecked))

	// After a reload, HAProxy has the two connections in different processes.
	f.changeSpec(&request, longerIdleTimeout)
	second := f.connect(netip.Addr{}, f.address(request))
	f.expectReport(request, seenWith(2, "a", v1alpha1.CheckUnchecked))

	f.setBackends(request, b)
	f.expectReport(request, seenWith(2, "a", ""), seen("b", v1alpha1.CheckUnchecked))
	second.close()
	f.expectReport(request, seenWith(1, "a", ""), seen("b", v1alpha1.CheckUnchecked))
	first.close()
	f.expectReport(request, seen("b", v1alpha1.CheckUnchecked))
}

func watchBackends(f *fixture) {
	a := f.checkedBackend("a", hangs)
	request := f.request(a.Backend)
	request.Spec.HealthCheck = httpCheck(1)
	f.ensure(request)

	reporter, changed, returned := f.reporter(), make(chan struct{}, 1), make(chan struct{})
	ctx, cancel := context.WithCancel(f.Context())
	defer cancel()
	go func() {
		defer close(returned)
		reporter.WatchBackends(ctx, func(ref provider.Ref) {
			if ref == request.Ref {
				select {
				case changed <- struct{}{}:
				default:
				}
			}
		})
	}()
	f.expectReport(request, seen("a", v1alpha1.CheckPending))

	// Like the server, this reads a report only when it is told of a change.
	expectChange := func(next answer, want v1alpha1.CheckVerdict) {
		f.Helper()
		a.set(next)
		timeout := time.After(waitTimeout)
		for err := errors.New("WatchBackends told of no change"); err != nil; {
			select {
			case <-changed:
				err = f.compareReport(request, []provider.BackendReport{seen("a", want)})
			case <-timeout:
				f.Fatalf("%s after the verdict should have become %s: %v", waitTimeout, want, err)
			}
		}
	}
	expectChange(passes, v1alpha1.CheckPassing)
	expectChange(fails, v1alpha1.CheckFailing)
	f.changeSpec(&request, longerIdleTimeout)
	expectChange(passes, v1alpha1.CheckPassing)

	cancel()
	select {
	case <-returned:
	case <-time.After(waitTimeout):
		f.Fatalf("WatchBackends is still running %s after its context ended", waitTimeout)
	}
}
