package conformance_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
)

// faultyProxy is the real proxy with one fault.
type faultyProxy struct {
	*proxy.Provider
	fault string
}

func (p faultyProxy) Ensure(ctx context.Context, r provider.Request) (provider.Status, error) {
	// A request that goes first can make the proxy forget what it knows.
	first := r
	r.Spec.HealthCheck = r.Spec.HealthCheck.DeepCopy()
	check := r.Spec.HealthCheck
	switch {
	case p.fault == "admits new backends" && p.Spec(r.ID) == nil,
		p.fault == "forgets verdicts at a reload" && r.Previous != nil:
		first.Spec.HealthCheck = nil
	case p.fault == "stops traffic for an added check" && r.Previous != nil:
		first.Backends = nil
	case p.fault == "admits every backend for an added check" && r.Previous != nil:
		first.Spec.HealthCheck, first.Backends = nil, slices.Clone(r.Backends)
		for i := range first.Backends {
			first.Backends[i].State = provider.BackendReady
		}
		r.Backends = first.Backends
	case p.fault == "ignores expect":
		check.TCPSocket.Expect = ""
	case p.fault == "sends nothing":
		check.TCPSocket.Send = ""
	}
	if first.Spec.HealthCheck == nil || first.Backends == nil {
		if _, err := p.Provider.Ensure(ctx, first); err != nil {
			return provider.Status{}, err
		}
	}
	return p.Provider.Ensure(ctx, r)
}

func (p faultyProxy) ReportBackends(ctx context.Context, ref provider.Ref) ([]provider.HostReport, error) {
	hosts, err := p.Provider.ReportBackends(ctx, ref)
	if errors.Is(err, provider.ErrNotFound) && p.fault == "reports on the absent" {
		return nil, nil
	}
	for _, host := range hosts {
		for i := range host.Backends {
			switch b := &host.Backends[i]; {
			case p.fault == "gives no reason":
				b.Message = ""
			case p.fault == "quotes the backend" && b.Check == v1alpha1.CheckFailing:
				b.Message += ": s3cret"
			case p.fault == "loses count of a removed backend" && b.Check == "":
				b.Connections = 0
			}
		}
	}
	return hosts, err
}

func (p faultyProxy) WatchBackends(ctx context.Context, changed func(provider.Ref)) {
	if p.fault == "tells of no change" {
		changed = func(provider.Ref) {}
	}
	p.Provider.WatchBackends(ctx, changed)
}

func TestTheSuiteFailsAFaultyProxy(t *testing.T) {
	if fault := os.Getenv(faultVariable); fault != "" {
		p, err := proxy.New(proxy.Config{})
		if err != nil {
			t.Fatal(err)
		}
		defer p.Close()
		conformance.Run(t, conformance.Config{
			New:     func(*testing.T) provider.Provider { return faultyProxy{p, fault} },
			Traffic: true, StrictChecks: true, SendExpect: true, Reports: true,
		})
		return
	}

	// Many of the faults show only when a wait times out, so all run at once.
	var running sync.WaitGroup
	for fault, want := range map[string]struct{ rule, message string }{
		"admits new backends":                     {"FirstCheck", "in a new balancer"},
		"forgets verdicts at a reload":            {"FailingStaysOut", "after a change of idle timeout, b got"},
		"stops traffic for an added check":        {"AddedCheck", "once a check was added"},
		"admits every backend for an added check": {"AddedCheck", `reached "idle"`},
		"ignores expect":                          {"SendExpect", "similar"},
		"sends nothing":                           {"SendAlone", "has not heard"},
		"reports on the absent":                   {"ReportOfAbsentBalancer", "want ErrNotFound"},
		"gives no reason":                         {"ReportedVerdicts", "want a message"},
		"quotes the backend":                      {"ReportedVerdicts", "quotes what b sent"},
		"loses count of a removed backend":        {"ReportedConnections", "Name:a Check: Message: Connections:0"},
		"tells of no change":                      {"WatchBackends", "told of no change"},
	} {
		running.Go(func() {
			cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$/^"+want.rule+"$")
			cmd.Env = append(os.Environ(), faultVariable+"="+fault)
			if output, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(output), want.message) {
				t.Errorf("a provider that %s did not fail %s with %q:\n%s", fault, want.rule, want.message, output)
			}
		})
	}
	running.Wait()
}
