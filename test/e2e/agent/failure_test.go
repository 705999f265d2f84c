//go:build e2e

package agent

import (
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// This test is not parallel, because it has a deadline.
func TestAgentTakesOutAKilledOrFrozenServerWithinThreeSeconds(t *testing.T) {
	framework.Exclusive(t)
	f := newFixture(t, framework.ServerOptions{})
	f.startWrapped("healthy")
	killed, frozen, machine, beside := f.startWrapped("killed"), f.startWrapped("frozen"), f.startWrapped("machine"), f.startPlain("beside")
	f.agent("beside", "--port="+strconv.Itoa(beside.port))
	plain := f.bind("plain", "")
	checked := f.bind("checked", "healthCheck: {httpGet: {path: /healthz}, periodSeconds: 1, failureThreshold: 2}")
	for _, url := range []string{plain, checked} {
		f.expectAnswers(url, "healthy", "killed", "frozen", "machine", "beside")
	}
	kept, cut := f.openResponse(plain, frozen), f.openResponse(checked, frozen)

	// "machine" freezes together with its agent, so only the expiry of its lease reveals the failure.
	stopped := []int{frozen.pid(t), beside.pid(t), machine.pid(t), machine.PID()}
	victim := killed.pid(t)
	began := time.Now()
	framework.Must(t, syscall.Kill(victim, syscall.SIGKILL))
	for _, pid := range stopped {
		framework.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	}
	if status := killed.Wait(t); status != 128+int(syscall.SIGKILL) {
		t.Errorf("the agent exited with status %d", status)
	}
	// Answer 404 on the killed server's port. The balancer would hide a refused connection by trying another
	// backend.
	listener, err := net.Listen("tcp", killed.address())
	framework.Must(t, err)
	defer listener.Close()
	go func() { _ = http.Serve(listener, http.NotFoundHandler()) }()

	for _, want := range [][2]string{
		{"killed", v1alpha1.ReasonReleased}, {"frozen", v1alpha1.ReasonNotReady}, {"machine", v1alpha1.ReasonLeaseExpired}, {"beside", v1alpha1.ReasonNotReady},
	} {
		f.expect(want[0], want[1])
		t.Logf("%s was %s by %v", want[0], want[1], time.Since(began).Round(10*time.Millisecond))
	}
	if late := time.Since(began); late > 3*time.Second {
		t.Errorf("it took %v", late)
	}
	time.Sleep(3*time.Second - time.Since(began))
	for range 3 {
		framework.Must(t, framework.Reaches(plain, "healthy"))
	}

	select {
	case err := <-cut:
		if err == nil {
			t.Error("a frozen server finished its response")
		}
	case <-time.After(15 * time.Second): // half of the drain timeout
		t.Error("the healthCheck did not cut the connection")
	}
	for _, pid := range stopped {
		framework.Must(t, syscall.Kill(pid, syscall.SIGCONT))
	}
	f.expectAnswers(plain, "healthy", "frozen", "machine", "beside")
	frozen.get(t, "/finish")
	f.finish(frozen, kept)
}

func TestAgentStartsFirstAndRegistersAgainAfterAWipe(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	f.server.Stop(t)
	a := f.startWrapped("a", "--zone=z", "--peer-version=1.2")
	pid := a.pid(t)
	a.Await(t, "a failed attempt", logged(a.Process, "retrying"))
	f.server.Start(t)
	f.expect("a", v1alpha1.ReasonReady)
	before := f.peer("a")

	f.server.Kill(t)
	framework.Must(t, os.RemoveAll(filepath.Join(f.server.DataDir, "etcd")))
	f.server.Start(t)
	f.expect("a", v1alpha1.ReasonReady)
	if after := f.peer("a"); after.UID == before.UID || after.Spec.Zone != "z" || after.Spec.Version != "1.2" || after.Labels["app"] != "web" {
		t.Errorf("the peer came back as %+v", after)
	}
	if a.pid(t) != pid {
		t.Error("the service was restarted")
	}
}

func TestAgentFailsOverFromAFrozenReplica(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{Etcd: framework.StartEtcd(t)})
	// The agent does not use the first replica. That is the leader, so leases can still expire while another is frozen.
	others := []*framework.Server{
		framework.StartServer(t, framework.ServerOptions{Join: f.server}), framework.StartServer(t, framework.ServerOptions{Join: f.server}),
	}
	a := f.startWrapped("a", "--server="+others[0].URL()+","+others[1].URL(), "--lease-duration=4s")
	f.expect("a", v1alpha1.ReasonReady)
	var used *framework.Server
	framework.Eventually(t, "renewals on a stream", func() error {
		for _, used = range others {
			if used.Metric(t, "peer_apiserver_lease_streams") > 0 && used.Metric(t, "peer_apiserver_lease_stream_renewals_total") >= 3 {
				return nil
			}
		}
		return errors.New("no replica has had three")
	})
	used.Freeze(t)
	// The frozen replica's keys outlast it by 4s, and the leader then waits one more duration.
	framework.Consistently(t, 10*time.Second, "a to stay Ready", f.hasReason("a", v1alpha1.ConditionReady, v1alpha1.ReasonReady))
	framework.Must(t, logged(a.Process, "Moved to another connection")())
}

func TestAgentThatIsSupersededSaysSoAndStopsRenewing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	old := f.startWrapped("a")
	f.expect("a", v1alpha1.ReasonReady)
	successor := f.startWrapped("a")
	old.Await(t, "the notice", logged(old.Process, "no longer renewing"))
	f.expect("a", v1alpha1.ReasonReady)
	old.get(t, "/")

	holder := f.peer("a").Status.Lease.Holder
	successor.Await(t, "the successor to hold the lease", logged(successor.Process, holder))
	old.Stop(t)
	if peer := f.peer("a"); peer.Status.Lease.Holder != holder || peer.Status.Lease.State != v1alpha1.LeaseStateReady {
		t.Errorf("after the old agent stopped, the lease is %+v", peer.Status.Lease)
	}
}

func TestAgentHoldsTheLeaseOfAPeerDeclaredInGit(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	s := f.startPlain("a")
	agent := f.agent("a", "--lease-only", "--probe=http/healthz")
	agent.Await(t, "the wait for the object", logged(agent, "not found"))
	const spec = "lease: {durationSeconds: 30}\n  weight: 5"
	f.declare(s, spec)
	f.expect("a", v1alpha1.ReasonReady)
	s.get(t, "/toggle-health")
	f.expect("a", v1alpha1.ReasonNotReady)
	if status := agent.Stop(t); status != 0 {
		t.Errorf("the agent exited with status %d", status)
	}

	// Even without --lease-only, the agent must not change a field that the field manager "git" owns.
	f.agent("a", "--port="+strconv.Itoa(s.port), "--weight=1")
	f.expect("a", v1alpha1.ReasonReady)
	f.declare(s, spec)
	if peer := f.peer("a"); peer.Generation != 1 {
		t.Errorf("the spec has been changed, and is now %+v", peer.Spec)
	}
}
