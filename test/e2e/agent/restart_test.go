//go:build e2e

package agent

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func keepCoresBusy(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
	var spinning sync.WaitGroup
	t.Cleanup(func() { cancel(); spinning.Wait() })
	for range runtime.NumCPU() {
		spinning.Go(func() {
			for ctx.Err() == nil {
				runtime.Gosched()
			}
		})
	}
}

// This test is not parallel, because it would take the CPU from tests that have deadlines.
func TestAgentRollingRestartFailsNoRequest(t *testing.T) {
	framework.Exclusive(t)
	f := newFixture(t, framework.ServerOptions{
		ProviderConfig: "providers: [{name: proxy, proxy: {}}, {name: haproxy, haproxy: {stateDir: " + framework.TempDir(t) + "}}]",
	})
	servers := []*web{f.startWrapped("a"), f.startWrapped("b"), f.startWrapped("c")}
	urls := []string{f.bind("proxy", "provider: proxy"), f.bind("haproxy", "provider: haproxy")}
	var loads []*framework.Load
	for _, url := range urls {
		f.expectAnswers(url, "a", "b", "c")
		loads = append(loads, framework.StartHTTPLoad(t, 100, url))
	}
	keepCoresBusy(t)

	for _, s := range servers {
		pending := []<-chan error{f.openResponse(urls[0], s), f.openResponse(urls[1], s)}
		s.Signal(t, syscall.SIGTERM)
		f.expect(s.name, v1alpha1.ReasonDraining)
		framework.Consistently(t, time.Second, "the drain to last", f.hasReason(s.name, v1alpha1.ConditionDrained, v1alpha1.ReasonDraining))
		f.finish(s, pending...)
		if status := s.Wait(t); status != 128+int(syscall.SIGTERM) {
			t.Errorf("the agent exited with status %d", status)
		}
		framework.Must(t, f.hasReason(s.name, v1alpha1.ConditionReady, v1alpha1.ReasonReleased)())
		s.Start(t)
		f.expect(s.name, v1alpha1.ReasonReady)
	}
	for i, load := range loads {
		result := load.StopClean(t)
		t.Logf("%s: %d failed; answered by %v", urls[i], len(result.Failures), result.Answers)
	}
	for _, s := range servers {
		framework.Must(t, logged(s.Process, `"Drained"`)())
	}
}

func logged(p *framework.Process, text string) func() error {
	return func() error {
		if !strings.Contains(p.Log(), text) {
			return fmt.Errorf("%s has not logged %q", p.Name, text)
		}
		return nil
	}
}
