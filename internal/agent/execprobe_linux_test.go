package agent

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func checkOnce(t *testing.T, command string, timeoutSeconds int32) v1alpha1.ProbeStatus {
	return probe.NewFunc(&v1alpha1.Probe{TimeoutSeconds: timeoutSeconds}, time.Second, "--probe-command", execProbe(command).check).Check(t.Context())
}

func TestExecProbeFollowsTheExitStatus(t *testing.T) {
	for command, want := range map[string]string{
		"echo fine":                            "",
		"sleep 1 & true":                       "",
		"exit 3":                               "--probe-command: exit status 3: no output",
		"echo in recovery >&2; false":          "--probe-command: exit status 1: in recovery",
		"kill -9 $$":                           "--probe-command: signal: killed: no output",
		"printf %01000000d 0; false":           "--probe-command: exit status 1: " + strings.Repeat("0", maxProbeOutput),
		"read line || { echo empty; exit 1; }": "--probe-command: exit status 1: empty",
	} {
		got := checkOnce(t, command, 60)
		if got.Message != want || (got.Result == v1alpha1.ProbeSuccess) != (want == "") {
			t.Errorf("%s: got %+v, want the message %q", command, got, want)
		}
	}
}

func TestExecProbeThatHangsIsKilledWithItsChildren(t *testing.T) {
	pidFile := filepath.Join(t.TempDir(), "pid")
	got := checkOnce(t, fmt.Sprintf("sleep 100 & echo $! >%s; wait", pidFile), 1)
	if got.Result != v1alpha1.ProbeUnreachable || got.Message != "--probe-command: no answer within 1s" {
		t.Errorf("got %+v", got)
	}
	pid, err := os.ReadFile(pidFile)
	if err != nil {
		t.Fatal(err)
	}
	err = wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
		// A zombie has no command line.
		line, _ := os.ReadFile("/proc/" + strings.TrimSpace(string(pid)) + "/cmdline")
		return len(line) == 0, nil
	})
	if err != nil {
		t.Error("the command's child still runs")
	}
}
