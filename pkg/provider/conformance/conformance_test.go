package conformance_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
)

const faultVariable = "CONFORMANCE_TEST_FAULT"

// memory is an in-memory provider that follows the contract, apart from one optional fault.
type memory struct {
	fault string

	mu      sync.Mutex
	targets map[string][]netip.Addr
	// starting makes the next Get return a RetryError, as the contract allows.
	starting bool
}

var ingress = []v1alpha1.Ingress{{Hostname: "balancer.example"}}

func (*memory) Check(context.Context, provider.Spec) error { return nil }

func (m *memory) Get(_ context.Context, b provider.Balancer) (provider.Status, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.starting {
		m.starting = false
		return provider.Status{}, &provider.RetryError{Message: "starting"}
	}
	if _, ok := m.targets[b.ID]; !ok {
		return provider.Status{}, provider.ErrNotFound
	}
	return provider.Status{Ingress: ingress}, nil
}

func (m *memory) Ensure(_ context.Context, r provider.Request) (provider.Status, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	status := provider.Status{Ingress: ingress}
	_, exists := m.targets[r.ID]
	switch {
	case m.fault == "renames" && exists:
		status.Name = "another"
	case m.fault == "needs backends" && len(r.Backends) == 0:
		status.Ingress = nil
	case m.fault == "changes its argument":
		r.Spec.Listeners[0].Port++
	}
	var targets []netip.Addr
	for _, b := range r.Backends {
		if _, ok := b.TargetPort(r.Spec.Listeners[0]); !ok && m.fault != "skips silently" {
			status.Skipped = append(status.Skipped, v1alpha1.SkippedBackend{Name: b.Name, Reason: v1alpha1.ReasonNoTargetPort})
		} else if ok && b.State == provider.BackendReady && b.Weight > 0 {
			targets = append(targets, b.Addresses[0])
		}
	}
	if !exists || !r.PreserveBackends {
		m.targets[r.ID] = targets
	}
	return status, nil
}

func (m *memory) Delete(_ context.Context, b provider.Balancer) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, ok := m.targets[b.ID]; !ok && m.fault == "cannot delete the absent" {
		return errors.New("no such balancer")
	}
	delete(m.targets, b.ID)
	return nil
}

func TestMemory(t *testing.T) {
	m := &memory{fault: os.Getenv(faultVariable), targets: map[string][]netip.Addr{}}
	conformance.Run(t, conformance.Config{
		New: func(*testing.T) provider.Provider { return m },
		Restart: func(*testing.T, provider.Provider) provider.Provider {
			m.starting = true
			if m.fault == "forgets" {
				clear(m.targets)
			}
			return m
		},
		Targets: func(_ *testing.T, ref provider.Ref) []netip.Addr { return m.targets[ref.ID] },
	})
}

// A failure cannot be caught within a test, so each faulty provider runs in a process of its own.
func TestTheSuiteFailsAFaultyProvider(t *testing.T) {
	for fault, rule := range map[string]string{
		"renames": "Idempotence", "needs backends": "EmptySet", "changes its argument": "EmptySet",
		"skips silently": "MissingTargetPort", "cannot delete the absent": "AbsentBalancer", "forgets": "Adoption",
	} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestMemory$/"+rule)
		cmd.Env = append(os.Environ(), faultVariable+"="+fault)
		if output, _ := cmd.CombinedOutput(); !strings.Contains(string(output), "--- FAIL: TestMemory/"+rule) {
			t.Errorf("a provider that %s passed %s:\n%s", fault, rule, output)
		}
	}
}
