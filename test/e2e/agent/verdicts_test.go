//go:build e2e

package agent

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startDatabase declares the peers a, b and c, of which only the one named in primary passes the
// check of the binding "db". It returns the binding's URL once traffic goes to a.
func (f *fixture) startDatabase() (url string, primary *atomic.Pointer[string]) {
	primary = new(atomic.Pointer[string])
	primary.Store(new("a"))
	for _, name := range []string{"a", "b", "c"} {
		member := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path == "/primary" && *primary.Load() != name {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			_, _ = io.WriteString(w, name)
		}))
		f.Cleanup(member.Close)
		f.declare(&web{name: name, port: member.Listener.Addr().(*net.TCPAddr).Port}, "")
	}
	url = f.bind("db", "drainTimeoutSeconds: 600\n  healthCheck: {httpGet: {path: /primary}, periodSeconds: 1, failureThreshold: 1}")
	f.expectAnswers(url, "a")
	return url, primary
}

func (f *fixture) expectRefusal(want string, args ...string) {
	f.Helper()
	if _, err := f.server.TryKubectl(f, "", append([]string{"peering"}, args...)...); err == nil || !strings.Contains(err.Error(), want) {
		f.Fatalf("%s: got error %v, want %q", args, err, want)
	}
	if drains := f.server.Kubectl(f, "get", "pep", "-o", "jsonpath={..spec.drain}"); drains != "" {
		f.Fatalf("%s left spec.drain set: %s", args, drains)
	}
}

func TestPluginGuardGoesByTheBalancersVerdicts(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	url, _ := f.startDatabase()
	f.expectRefusal("a is the last ready backend of lbbinding/db", "drain", "a")

	f.server.Kubectl(t, "label", "pep", "a", "b", "rack=1")
	f.server.Kubectl(t, "label", "pep", "b", "c", "version=old")
	f.expectRefusal("a is the last ready backend of lbbinding/db", "drain", "-l", "rack=1")
	f.expectRefusal(`no peer in namespace default matches "rack=2"`, "drain", "-l", "rack=2")

	want := "peerendpoint/b draining\npeerendpoint/c draining\npeerendpoint/b drained\npeerendpoint/c drained\n"
	if got := f.server.Kubectl(t, "peering", "drain", "-l", "version=old"); got != want {
		t.Errorf("draining the replicas printed %q", got)
	}
	framework.Must(t, framework.Reaches(url, "a"))
	if got := f.server.Kubectl(t, "peering", "undrain", "-l", "version=old"); got != "peerendpoint/b undrained\npeerendpoint/c undrained\n" {
		t.Errorf("undrain printed %q", got)
	}
}

func TestPluginWatchFollowsVerdictsAndConnectionsAcrossARestart(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	url, primary := f.startDatabase()
	text := framework.Start(t, f.server.KubectlCommand(t, "peering", "status", "--watch"))
	json := framework.Start(t, f.server.KubectlCommand(t, "peering", "status", "db", "--watch", "-o", "json"))
	expect := func(watch *framework.Process, pattern string) {
		t.Helper()
		watch.Await(t, pattern, func() error {
			if !regexp.MustCompile(pattern).MatchString(watch.Log()) {
				return fmt.Errorf("no match in:\n%s", watch.Log())
			}
			return nil
		})
	}
	expect(text, `Failing: +b: .*503(?s:.*)\n  a .* Ready +- .* yes +Passing +0\n  b .* Ready +ChecksFailing .* no +Failing +0\n`)

	session, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
	framework.Must(t, err)
	defer func() { _ = session.Close() }()
	expect(json, `(?m)^\{.*"name":"a"[^}]*"traffic":true,"check":"Passing","connections":1\b.*\}$`)
	f.server.Kubectl(t, "peering", "drain", "a", "--force", "--wait=false")
	expect(text, `Draining: +a: .*connections`)

	f.server.Kill(t)
	expect(text, "Warning: .*retrying")
	primary.Store(new("b"))
	f.server.Start(t)
	expect(text, `\n  b .* Ready +- .* yes +Passing`)
	expect(json, `"name":"b"[^}]*"traffic":true,"check":"Passing"`)
}

func TestPluginGuardHoldsWhileTheBalancerHostIsAway(t *testing.T) {
	t.Parallel()
	balancer := framework.NewBalancer(t, nil)
	f := newFixture(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(balancer)})
	balancer.Run(t, f.server, "--provider=proxy")
	f.startDatabase()
	balancer.Kill(t)
	// The last verdicts stand for a while. Then the guard cannot tell, and must still refuse.
	framework.Eventually(t, "the verdicts to be unknown", func() error {
		_, err := f.server.TryKubectl(t, "", "peering", "drain", "a", "--wait=false")
		if err == nil {
			t.Fatal("the primary was drained")
		}
		if !strings.Contains(err.Error(), "does not report its health check") {
			return err
		}
		return nil
	})
	if status := f.server.Kubectl(t, "peering", "status"); !strings.Contains(status, "No report: "+balancer.URL()) {
		t.Errorf("status does not name the host:\n%s", status)
	}
}
