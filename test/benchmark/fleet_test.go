//go:build e2e && benchmark

package benchmark_test

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"net/rpc"
	"os"
	"path/filepath"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

const (
	peersPerBinding = 10
	// shortLease is the agent's default.
	shortLease = 2 * time.Second
	// settleTime is how long a whole fleet must stay Ready and renewing before it counts as back.
	settleTime = 5 * time.Second
	pollPeriod = 250 * time.Millisecond
)

// fleetOf returns how many healthy peers an experiment has.
func fleetOf(usual int) int { return cmp.Or(*fleetSize, usual) }

// site is a standalone server with its embedded etcd, its bindings, and the fleets of peers that they select.
type site struct {
	*framework.Server
	watch    *fleetWatch
	bindings int
	fleets   []*fleetProcess

	peerCA      *pki.CA
	servingCA   []byte
	kubeconfigs string
	// issued counts the peers so far. They are dealt out to the bindings in turn.
	issued int
}

// startSite starts a server with enough bindings for that many peers.
func startSite(t *testing.T, program string, peers int) *site {
	return newSite(t, peers, framework.StartServer(t, siteOptions(program)))
}

func siteOptions(program string) framework.ServerOptions {
	return framework.ServerOptions{Path: program, Flags: []string{"--cloud-provider=" + recordingcloud.Name}}
}

// newSite makes the bindings, at the first replica.
func newSite(t *testing.T, peers int, replicas ...*framework.Server) *site {
	server := replicas[0]
	s := &site{Server: server, watch: watchFleet(t, replicas...), bindings: max(peers/peersPerBinding, 1), kubeconfigs: framework.TempDir(t)}
	var err error
	s.peerCA, err = pki.Load(server.PKI(""), pki.PeerRole)
	framework.Must(t, err)
	s.servingCA, err = os.ReadFile(server.PKI("serving-ca.crt"))
	framework.Must(t, err)
	forEach(t, s.bindings, func(n int) error {
		_, err := server.Peering.LBBindings(namespace).Create(t.Context(), &v1alpha1.LBBinding{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("lb-", n)},
			Spec: v1alpha1.LBBindingSpec{
				PeerSelector: metav1.SetAsLabelSelector(s.labelsOf(n)), Ports: []v1alpha1.BindingPort{{Port: 80}},
				// The cloud is in the server's memory. Unlike a real one, it would give out new addresses after a restart.
				Addresses: []string{netip.AddrFrom4([4]byte{127, 2, byte(n >> 8), byte(n)}).String()},
			},
		}, metav1.CreateOptions{})
		return err
	})
	return s
}

func (s *site) labelsOf(n int) labels.Set { return labels.Set{"group": fmt.Sprint(n % s.bindings)} }

// issue makes peers, each with its own certificate.
func (s *site) issue(t *testing.T, count int, lease time.Duration) []fleet.Peer {
	peers := make([]fleet.Peer, count)
	forEach(t, count, func(i int) error {
		n := s.issued + i
		name := fmt.Sprint("peer-", n)
		peers[i] = fleet.Peer{
			Name: name, Kubeconfig: filepath.Join(s.kubeconfigs, name), Labels: s.labelsOf(n), Lease: lease,
			Address: netip.AddrFrom4([4]byte{127, 1, byte(n >> 8), byte(n)}).String(),
		}
		pair, err := s.peerCA.Issue(pki.Peer{Namespace: namespace, Name: name, Labels: peers[i].Labels}.Subject(), time.Hour)
		if err != nil {
			return err
		}
		kubeconfig, err := pki.Kubeconfig(s.URL(), s.servingCA, pair, namespace)
		if err != nil {
			return err
		}
		return os.WriteFile(peers[i].Kubeconfig, kubeconfig, 0o600)
	})
	s.issued += count
	return peers
}

// fleetProcess is a running program of package fleet.
type fleetProcess struct {
	*framework.Process
	client *rpc.Client
	// onStreams says that only acknowledgements on streams count as renewals.
	onStreams bool
}

func (s *site) startFleet(t *testing.T, program string, onStreams bool) *fleetProcess {
	socket := filepath.Join(framework.TempDir(t), "fleet")
	// Real agents collect their garbage on their own machines, so let this one take little of the server's CPU for that.
	command := framework.Command{Path: program, Args: []string{socket}, Env: []string{"GOGC=400"}}
	f := &fleetProcess{Process: framework.Start(t, command), onStreams: onStreams}
	f.Await(t, "the fleet to listen", func() (err error) {
		f.client, err = rpc.Dial("unix", socket)
		return err
	})
	t.Cleanup(func() { _ = f.client.Close() })
	s.fleets = append(s.fleets, f)
	return f
}

// join starts the peers, a few at a time as in a real fleet. It does not wait long for a server that is stuck.
func (f *fleetProcess) join(t *testing.T, peers []fleet.Peer) {
	deadline := time.Now().Add(30*time.Second + time.Duration(len(peers))*20*time.Millisecond)
	forEach(t, len(peers), func(i int) error {
		call := f.client.Go("Fleet.Join", peers[i], &fleet.None{}, nil)
		select {
		case <-call.Done:
			return call.Error
		case <-time.After(time.Until(deadline)):
			return nil
		}
	})
}

// fleetStatus sums up what the healthy peers of all fleets have seen.
type fleetStatus struct {
	peers, dialed, dials int
	// renewals leaves out the plain heartbeats of peers that should be on streams.
	renewals fleet.Renewals
}

func (s *site) status(t *testing.T) (sum fleetStatus) {
	for _, f := range s.fleets {
		var status fleet.Status
		framework.Must(t, f.client.Call("Fleet.Status", fleet.None{}, &status))
		renewals := status.All
		if f.onStreams {
			renewals = status.Streams
		}
		sum.peers += status.Peers
		sum.dialed += status.Dialed
		sum.dials += status.Dials
		sum.renewals.Count += renewals.Count
		sum.renewals.Peers += renewals.Peers
		sum.renewals.Since = later(sum.renewals.Since, renewals.Since)
	}
	return sum
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// resetStatus makes status count from now.
func (s *site) resetStatus(t *testing.T) {
	for _, f := range s.fleets {
		framework.Must(t, f.client.Call("Fleet.Reset", fleet.None{}, &fleet.None{}))
	}
}

// renewedShare returns the percentage of the renewals that were due in a period, a third of a lease apart.
func (s fleetStatus) renewedShare(period, lease time.Duration) float64 {
	return 100 * float64(s.renewals.Count) / (float64(s.peers) * 3 * period.Seconds() / lease.Seconds())
}

// awaitHealthy returns the time from which every healthy peer has been Ready and has had its renewals
// acknowledged. Ready alone proves nothing, because the server may be holding expiries.
func (s *site) awaitHealthy(t *testing.T, limit time.Duration) (time.Time, error) {
	for deadline := time.Now().Add(limit + settleTime); ; time.Sleep(pollPeriod) {
		status := s.status(t)
		ready, readySince := s.watch.readyPeers()
		since := later(readySince, status.renewals.Since)
		if ready == status.peers && status.renewals.Peers == status.peers && time.Since(since) >= settleTime {
			return since, nil
		}
		if time.Now().After(deadline) {
			return time.Time{}, fmt.Errorf("the fleet did not settle in %v: of %d peers, %d are Ready and %d renewing", limit, status.peers, ready, status.renewals.Peers)
		}
	}
}

// awaitJoined waits until the fleets are healthy, and the bindings count that many ready backends.
func (s *site) awaitJoined(t *testing.T, backends int) error {
	const limit = 30 * time.Second
	if _, err := s.awaitHealthy(t, limit); err != nil {
		return fmt.Errorf("joining: %w", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	for ; ; time.Sleep(time.Second) {
		list, err := s.Peering.LBBindings(namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return fmt.Errorf("waiting for the bindings to have all their peers: %w", err)
		}
		ready := 0
		for _, binding := range list.Items {
			if binding.Status.Backends != nil {
				ready += int(binding.Status.Backends.Ready)
			}
		}
		if ready == backends {
			return nil
		}
	}
}

// phase starts to measure a part of an experiment. When it ends, it records its length and the CPU seconds
// of the server and of the load generators under NAME/. With -profiles, it profiles the server for the
// phase's first seconds, and saves its heap at the end. It profiles the first fleet throughout.
func (s *site) phase(t *testing.T, measured figures, name string, profileSeconds int) (end func()) {
	generators := func() time.Duration {
		spent := ownCPUTime(t)
		for _, f := range s.fleets {
			spent += f.CPUTime(t)
		}
		return spent
	}
	began, server, load := time.Now(), s.CPUTime(t), generators()
	file := filepath.Base(t.Name()) + "-" + name
	wait := profile(t, s.Direct.Config, file, profileSeconds)
	if *profiles != "" {
		framework.Must(t, s.fleets[0].client.Call("Fleet.StartProfile", filepath.Join(*profiles, file+"-fleet.prof"), &fleet.None{}))
	}
	return func() {
		measured[name+"/seconds"] = time.Since(began).Seconds()
		measured[name+"/server-cpu"] = (s.CPUTime(t) - server).Seconds()
		measured[name+"/load-generator-cpu"] = (generators() - load).Seconds()
		measured[name+"/peak"] = float64(s.PeakMiB(t))
		if wait(); *profiles != "" {
			framework.Must(t, s.fleets[0].client.Call("Fleet.StopProfile", fleet.None{}, &fleet.None{}))
			saveProfile(t, s.Direct.Config, file+"-heap.prof", "heap")
		}
	}
}
