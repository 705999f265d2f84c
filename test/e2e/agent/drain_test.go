//go:build e2e

package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestDrainedWaitsForAnOpenConnectionEvenAfterARelabel(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	a := f.startPlain("a")
	f.declare(a, "")
	f.declare(f.startPlain("b"), "")
	url := f.bind("web", "drainTimeoutSeconds: 600")
	f.expectAnswers(url, "a", "b")
	draining := f.hasReason("a", v1alpha1.ConditionDrained, v1alpha1.ReasonDraining)

	for _, relabelFirst := range []bool{false, true} {
		pending := f.openResponse(url, a)
		if relabelFirst {
			f.server.Kubectl(t, "label", "pep", "a", "app=other", "--overwrite")
			f.expectAnswers(url, "b")
		}
		drain := framework.Start(t, f.server.KubectlCommand(t, "peering", "drain", "a"))
		framework.Eventually(t, "the drain to begin", draining)
		f.server.Kubectl(t, "label", "pep", "a", "app=other", "--overwrite")
		f.expectAnswers(url, "b")
		framework.Consistently(t, 2*time.Second, "the drain to last", draining)

		f.finish(a, pending)
		if status := drain.Wait(t); status != 0 || !strings.Contains(drain.Log(), "s: Waiting ") || !strings.HasSuffix(drain.Log(), "peerendpoint/a drained\n") {
			t.Errorf("the plug-in ended with status %d", status)
		}
		f.server.Kubectl(t, "peering", "undrain", "a")
		f.server.Kubectl(t, "label", "pep", "a", "app=web", "--overwrite")
	}
}

func TestDrainEndsAtTheBindingsTimeout(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	a := f.startWrapped("a")
	pending := f.openResponse(f.bind("web", "drainTimeoutSeconds: 2"), a)
	began := time.Now()
	a.Stop(t)
	if err := <-pending; err == nil || time.Since(began) < 2*time.Second {
		t.Errorf("the response ended with error %v after %v", err, time.Since(began))
	}
	framework.Must(t, logged(a.Process, `"Drained"`)())
}

func TestPluginDrainSurvivesAnAgentRestartAndRefusesTheLastBackend(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	a := f.startWrapped("a", "--peer-version=1.0", "--lease-duration=60s")
	f.startWrapped("b", "--peer-version=2.0", "--lease-duration=60s")
	url := f.bind("web", "")
	f.expectAnswers(url, "a", "b")

	f.server.Kubectl(t, "peering", "drain", "a")
	a.Restart(t)
	framework.Eventually(t, "the new agent", func() error {
		if lease := f.peer("a").Status.Lease; lease.State != v1alpha1.LeaseStateReady {
			return fmt.Errorf("the lease is %+v", lease)
		}
		return f.hasReason("a", v1alpha1.ConditionDrained, v1alpha1.ReasonDrained)()
	})
	framework.Must(t, framework.Reaches(url, "b"))

	status := f.server.Kubectl(t, "peering", "status", "web")
	for _, want := range []string{`Versions: +1\.0 \(1\), 2\.0 \(1\)`, `a +127\.0\.0\.1 +Drained +Draining +\d\ds +1 +1\.0`, `b +127\.0\.0\.1 +Ready +- +\d\ds`} {
		if !regexp.MustCompile(want).MatchString(status) {
			t.Errorf("no match for %s in:\n%s", want, status)
		}
	}

	// kubectl finds a plug-in's completions by this name.
	dir := framework.TempDir(t)
	framework.Must(t, os.Symlink(framework.Binary(t, "kubectl-peering"), filepath.Join(dir, "kubectl_complete-peering")))
	for line, want := range map[string]string{"drain ": "b", "undrain ": "a", "status w": "web", "status -n d": "default"} {
		complete := f.server.KubectlCommand(t, strings.Split("__complete peering "+line, " ")...)
		complete.Env = append(complete.Env, "PATH="+dir+":"+filepath.Join(framework.Root(t), "bin"))
		if out, err := framework.Run(complete, ""); out != want+"\n:4\n" {
			t.Errorf("%q completes to %q, %v", line, out, err)
		}
	}

	if _, err := f.server.TryKubectl(t, "", "peering", "drain", "b"); err == nil || !strings.Contains(err.Error(), "last ready backend of lbbinding/web") {
		t.Errorf("draining the last backend gave error %v", err)
	}
	f.server.Kubectl(t, "peering", "drain", "b", "--force")
	f.server.Kubectl(t, "peering", "undrain", "a")
	f.expectAnswers(url, "a")
}
