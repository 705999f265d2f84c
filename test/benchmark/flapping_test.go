//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	flapPeriod = 4 * time.Second
	floodBurst = 256
	// floodPeriod gives both sides the same flood, as far as they keep up with it.
	floodPeriod = 250 * time.Millisecond
)

// tenthOfTheRevisions also has a fixed limit, since a baseline that collapses writes expiries and would
// make the goal easier. 200 flapping peers alone cost the released server 9,600 revisions a minute.
var tenthOfTheRevisions = goal{text: "at most 0.1 times, and 960", met: func(ours, baseline float64) bool { return ours <= min(baseline, 9600)/10 }}

// flapping runs flapping peers and a flood beside healthy peers, in the same bindings. Half of the flapping
// peers and a tenth of the healthy ones are released agents. The others use streams if the server has them.
func flapping(version func(*testing.T) build, hasStreams bool) func(*testing.T) figures {
	return func(t *testing.T) figures {
		size, measured := fleetOf(1000), figures{}
		s := startSite(t, version(t).server, size)
		current, released := s.startFleet(t, currentBuild(t).fleet, hasStreams), s.startFleet(t, releasedBuild(t).fleet, false)
		flappers := map[*fleetProcess][]fleet.Peer{current: s.issue(t, size/10, shortLease), released: s.issue(t, size/10, shortLease)}
		flood := s.newFlood(t)
		released.join(t, slices.Concat(flappers[released], s.issue(t, size/10, shortLease)))
		current.join(t, slices.Concat(flappers[current], s.issue(t, size-size/10, shortLease)))
		joinErr := s.awaitJoined(t, s.issued-1) // all but the flood's peer

		for agents, peers := range flappers {
			for i, peer := range peers {
				s.watch.markUnhealthy(peer.Name)
				framework.Must(t, agents.client.Call("Fleet.Flap", fleet.Flapping{
					Name: peer.Name, Delay: 2 * flapPeriod * time.Duration(i) / time.Duration(len(peers)),
					Period: flapPeriod, Changes: int(*steadyTime/flapPeriod) + 2,
				}, &fleet.None{}))
			}
		}
		s.resetStatus(t)
		began := time.Now()
		ctx, stop := context.WithTimeout(t.Context(), *steadyTime+framework.Timeout)
		defer stop()
		var running sync.WaitGroup
		running.Go(func() { flood.run(ctx) })

		// Damping takes a few changes to set in, so revisions are counted in the second half.
		first := s.watch.revision(t)
		time.Sleep(*steadyTime / 2)
		end := s.phase(t, measured, "flap", min(10, int(steadyTime.Seconds()/2)))
		middle, from := s.watch.revision(t), time.Now()
		time.Sleep(*steadyTime / 2)
		measured["flap-revisions"] = float64(s.watch.revision(t)-middle) / time.Since(from).Minutes()
		measured["flap/first-half-revisions"] = float64(middle-first) / from.Sub(began).Minutes()
		share := s.status(t).renewedShare(time.Since(began), shortLease)
		stop()
		running.Wait()
		end()

		measured["flap/renewed-percent"] = share
		measured["flap-expiries"] = s.watch.takeFalseExpiries()
		measured["flap/flood-sent"] = float64(flood.sent.Load())
		measured["flap/flood-accepted"] = float64(flood.accepted.Load())
		measured["flap-flood-refused"] = 100 * float64(flood.refused.Load()) / float64(flood.sent.Load())
		// A server that serves nobody writes little, and may hold every expiry. The baseline's figures
		// stand as they are, since its goal has a fixed limit too.
		switch {
		case !hasStreams:
		case joinErr != nil:
			measured.discard(joinErr, "flap-*")
		case share < 90:
			measured.discard(fmt.Errorf("only %.1f%% of the healthy peers' due renewals were acknowledged", share), "flap-*")
		default:
			if err := s.checkTakenOut(slices.Concat(flappers[current], flappers[released])); err != nil {
				measured.discard(err, "flap-revisions")
			}
		}
		return measured
	}
}

// checkTakenOut catches a server that saves revisions by ignoring what the peers report.
func (s *site) checkTakenOut(peers []fleet.Peer) error {
	for _, peer := range peers {
		if s.watch.departureOf(peer.Name).at.IsZero() {
			return fmt.Errorf("the flapping %s was never taken out", peer.Name)
		}
	}
	return nil
}

// flood sends bursts of state changes with one peer's certificate.
type flood struct {
	send                    func(context.Context, v1alpha1.PeerLeaseSpec) error
	sent, accepted, refused atomic.Int64
}

func (s *site) newFlood(t *testing.T) *flood {
	peer := s.issue(t, 1, shortLease)[0]
	s.watch.markUnhealthy(peer.Name)
	client := peeringClient(framework.LoadConfig(t, peer.Kubeconfig)).PeeringV1alpha1()
	object := localPeer(peer.Name, 8080)
	object.Labels, object.Spec.Addresses = peer.Labels, []string{peer.Address}
	object.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: int32(peer.Lease.Seconds())}
	_, err := client.PeerEndpoints(namespace).Create(t.Context(), object, metav1.CreateOptions{})
	framework.Must(t, err)
	return &flood{send: func(ctx context.Context, beat v1alpha1.PeerLeaseSpec) error {
		// Without MaxRetries, client-go would obey Retry-After and hide the 429.
		return client.RESTClient().Post().Namespace(namespace).Resource("peerendpoints").Name(peer.Name).SubResource("lease").
			Body(&v1alpha1.PeerLease{Spec: beat}).MaxRetries(0).Do(ctx).Error()
	}}
}

// run starts a burst every floodPeriod, or when the last one has been answered, until ctx ends.
func (f *flood) run(ctx context.Context) {
	for round := 0; ctx.Err() == nil; round++ {
		next := time.Now().Add(floodPeriod)
		var burst sync.WaitGroup
		for i := range floodBurst {
			beat := v1alpha1.PeerLeaseSpec{Holder: "flood", State: v1alpha1.LeaseStateReady}
			if i%2 == 1 {
				beat.State, beat.Message = v1alpha1.LeaseStateNotReady, fmt.Sprint("change ", round*floodBurst+i)
			}
			burst.Go(func() {
				err := f.send(ctx, beat)
				switch {
				case ctx.Err() != nil:
					return
				case err == nil:
					f.accepted.Add(1)
				case apierrors.IsTooManyRequests(err):
					f.refused.Add(1)
				}
				f.sent.Add(1)
			})
		}
		burst.Wait()
		time.Sleep(time.Until(next))
	}
}
