//go:build e2e

package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestAgentRunsACommandAsItsCheckAndSaysWhyItFails(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	url, marker := f.bind("web", ""), filepath.Join(framework.TempDir(t), "promoted")
	// The output differs at every check, which must not cost a write each time.
	f.startWrapped("a", "--probe=exec", "--probe-period=100ms",
		fmt.Sprintf("--probe-command=echo x >>%[1]s.runs; test -e %[1]s || { echo in recovery, pid $$; exit 2; }", marker))
	f.expect("a", v1alpha1.ReasonNotReady)
	const want = "The holder reported that it is not ready: --probe-command: exit status 2: in recovery"
	if shown := f.server.Kubectl(t, "describe", "peerendpoint", "a"); !strings.Contains(shown, want) {
		t.Errorf("kubectl describe lacks %q:\n%s", want, shown)
	}

	version := f.peer("a").ResourceVersion
	framework.Must(t, os.Remove(marker+".runs"))
	framework.Eventually(t, "ten more checks", func() error {
		if runs, _ := os.ReadFile(marker + ".runs"); strings.Count(string(runs), "x") < 10 {
			return fmt.Errorf("the runs are %q", runs)
		}
		return nil
	})
	if f.peer("a").ResourceVersion != version {
		t.Error("the peer was written while its verdict stayed the same")
	}

	framework.Must(t, os.WriteFile(marker, nil, 0o600))
	f.expectAnswers(url, "a")
}
