//go:build e2e

package agent

import (
	"fmt"
	"net"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const httpProbe = "probe: {httpGet: {port: http, path: /healthz}, periodSeconds: 1, failureThreshold: 1}"

func TestProbedServersLeaveAndReturn(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{})
	url := f.bind("web", "")
	steady, sick, killed, frozen := f.startPlain("steady"), f.startPlain("sick"), f.startPlain("killed"), f.startPlain("frozen")
	sick.get(t, "/toggle-health")
	steady.get(t, "/")
	f.declare(sick, httpProbe)
	f.declare(steady, "probe: {periodSeconds: 1, timeoutSeconds: 30}")
	f.declare(killed, "probe: {periodSeconds: 1, failureThreshold: 1}")
	f.declare(frozen, httpProbe)
	f.expectAnswers(url, "steady", "killed", "frozen")
	version := f.peer("steady").ResourceVersion

	sick.get(t, "/toggle-health")
	f.expectAnswers(url, "steady", "sick", "killed", "frozen")

	sick.get(t, "/toggle-health")
	killed.Kill(t)
	frozen.Freeze(t)
	f.expect("sick", v1alpha1.ReasonNotReady)
	f.expect("killed", v1alpha1.ReasonNotReady)
	f.expect("frozen", v1alpha1.ReasonUnreachable)
	f.expectAnswers(url, "steady")

	sick.get(t, "/toggle-health")
	killed.Start(t)
	frozen.Resume(t)
	f.expectAnswers(url, "steady", "sick", "killed", "frozen")
	if f.peer("steady").ResourceVersion != version {
		t.Error("a peer whose verdict never changed was written")
	}
}

// This test is not parallel, because it would take the CPU from tests that have deadlines.
func TestProbesThatHangDelayNoOthers(t *testing.T) {
	const total, hanging = 5000, 500
	f := newFixture(t, framework.ServerOptions{})
	answering := framework.StartBackend(t, "ok", framework.Loopback)
	silentPort := framework.FreePort()
	silent, err := net.Listen("tcp", framework.HostPort(framework.Loopback, silentPort))
	framework.Must(t, err)
	defer silent.Close()

	// The hanging probes are created first and never time out, so any that occupied a worker would block it
	// for the whole test.
	began := time.Now()
	var creates errgroup.Group
	creates.SetLimit(32)
	for i := range total {
		port := answering.Port
		if i < hanging {
			port = silentPort
		}
		creates.Go(func() error {
			_, err := f.server.Peering.PeerEndpoints("fleet").Create(t.Context(), &v1alpha1.PeerEndpoint{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("p", i)},
				Spec: v1alpha1.PeerEndpointSpec{
					Addresses: []string{framework.Loopback}, Ports: []v1alpha1.PeerPort{{Port: int32(port)}},
					Probe: &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}, TimeoutSeconds: 3600},
				},
			}, metav1.CreateOptions{})
			return err
		})
	}
	framework.Must(t, creates.Wait())
	framework.Eventually(t, "a verdict on each peer that answers", func() error {
		time.Sleep(time.Second)
		list, err := f.server.Peering.PeerEndpoints("fleet").List(t.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		reasons := map[string]int{}
		for _, peer := range list.Items {
			reasons[peer.Status.Conditions[0].Reason]++
		}
		if reasons[v1alpha1.ReasonReady] != total-hanging || reasons[v1alpha1.ReasonPending] != hanging {
			return fmt.Errorf("the peers are %v", reasons)
		}
		return nil
	})
	t.Logf("%d peers were created and judged in %v", total, time.Since(began).Round(time.Second))

	s := f.startPlain("watched")
	f.declare(s, httpProbe)
	f.expect("watched", v1alpha1.ReasonReady)
	s.get(t, "/toggle-health")
	began = time.Now()
	f.expect("watched", v1alpha1.ReasonNotReady)
	t.Logf("among them, a failure with a period of 1s showed in %v", time.Since(began).Round(10*time.Millisecond))
}
