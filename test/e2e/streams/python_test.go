//go:build e2e

package streams

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// findPython returns a Python that has the example's libraries. Debian's packages are only for Debian's own.
func findPython(t *testing.T) string {
	t.Helper()
	for _, python := range []string{"/usr/bin/python3", "python3"} {
		if _, err := framework.Run(framework.Command{Path: python, Args: []string{"-c", "import websocket, yaml"}}, ""); err == nil {
			return python
		}
	}
	t.Fatal("no Python has websocket-client and PyYAML; on Debian: apt-get install python3-websocket python3-yaml")
	return ""
}

func TestStreamsPythonExample(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	createPeer(t, server, "python", 3)
	command := framework.Command{Name: "python", Path: findPython(t), Args: []string{
		filepath.Join(framework.Root(t), "examples", "lease-stream", "hold_lease.py"), server.Issue(t, "peer", "python", "--labels=app=web"), "python",
	}}
	awaitAcknowledgements := func(holder *framework.Process, count float64) {
		t.Helper()
		const metric = "peer_apiserver_lease_stream_renewals_total"
		want := server.Metric(t, metric) + count
		holder.Await(t, "renewals on a stream", func() error {
			if got := server.Metric(t, metric); got < want {
				return fmt.Errorf("there were %v of %v", got, want)
			}
			return nil
		})
	}

	first := framework.Start(t, command)
	awaitAcknowledgements(first, 1)
	before := awaitReason(t, server, "python", v1alpha1.ReasonReady)
	// These take two lease durations.
	awaitAcknowledgements(first, 6)
	if after := awaitReason(t, server, "python", v1alpha1.ReasonReady); after.ResourceVersion != before.ResourceVersion {
		t.Errorf("the status went from %+v to %+v", before.Status, after.Status)
	}
	if opened := strings.Count(first.Log(), "opened a stream"); opened != 1 {
		t.Errorf("it opened %d streams", opened)
	}

	t.Log("it reconnects after a restart")
	server.Restart(t)
	server.WaitReady(t)
	awaitAcknowledgements(first, 2)

	t.Log("it gives way to a successor, which releases the lease")
	second := framework.Start(t, command)
	if code := first.Wait(t); code != 1 || !strings.Contains(first.Log(), "another process has the lease") {
		t.Errorf("the displaced holder exited with %d", code)
	}
	awaitAcknowledgements(second, 1)
	if code := second.Stop(t); code != 0 {
		t.Errorf("the successor exited with %d", code)
	}
	awaitReason(t, server, "python", v1alpha1.ReasonReleased)
}
