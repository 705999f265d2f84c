//go:build e2e && benchmark

package benchmark_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	streamFleetSize = 10000
	freezeTime      = 7 * time.Second
	// stormLimit is how long a fleet of streams gets to recover, and its dead peers to go out.
	stormLimit     = 100 * time.Second
	deathsPerStorm = 10
	// restartRuns is several, because the restarts of one fleet differ by a fifth.
	restartRuns = 3
)

// plainStorm freezes the server under a fleet of released agents.
func plainStorm(t *testing.T) figures {
	program := currentBuild(t).server
	if *releasedServer {
		program = releasedBuild(t).server
	}
	size, measured := fleetOf(1500), figures{}
	s := startSite(t, program, size)
	agents, peers := s.startFleet(t, releasedBuild(t).fleet, false), s.issue(t, size, shortLease)
	end := s.phase(t, measured, "plain-join", 10)
	agents.join(t, peers)
	// The row is about the state after the freeze, so it is measured whatever the state before.
	if err := s.awaitJoined(t, size); err != nil {
		fmt.Println("Before the freeze:", err)
	}
	end()
	measured["plain-join/expiries"] = s.watch.takeFalseExpiries()

	end = s.phase(t, measured, "plain-freeze", 20)
	resumed := s.freeze(t, func() {})
	if back, err := s.awaitHealthy(t, time.Minute); err != nil {
		measured.discard(err, "plain-freeze-back")
	} else {
		measured["plain-freeze-back"] = back.Sub(resumed).Seconds()
	}
	end()
	measured["plain-freeze/expiries"] = s.watch.takeFalseExpiries()
	measured["plain-freeze/dials"] = float64(s.status(t).dials)
	return measured
}

// freeze stops the server for freezeTime, calls halfway in the middle of that, and returns when it resumed.
func (s *site) freeze(t *testing.T, halfway func()) time.Time {
	s.Freeze(t)
	resume := time.Now().Add(freezeTime)
	s.resetStatus(t)
	time.Sleep(freezeTime / 2)
	halfway()
	time.Sleep(time.Until(resume))
	resumed := time.Now()
	s.Resume(t)
	return resumed
}

// streamFleet takes one fleet through a steady period, a freeze and a restart.
func streamFleet(t *testing.T) figures {
	size, measured := fleetOf(streamFleetSize), figures{}
	s := startSite(t, currentBuild(t).server, size)
	agents, peers := s.startFleet(t, currentBuild(t).fleet, true), s.issue(t, size, shortLease)
	if err := s.runSteadily(t, measured, agents, peers); err != nil {
		measured.discard(err, "fleet-*", "freeze-*", "restart-*")
		return measured
	}

	kill := func(victims []fleet.Peer) {
		for _, peer := range victims {
			s.watch.markUnhealthy(peer.Name)
			framework.Must(t, agents.client.Call("Fleet.Kill", peer.Name, &fleet.None{}))
		}
	}
	victims := peers[:deathsPerStorm]
	end := s.phase(t, measured, "freeze", 12)
	resumed := s.freeze(t, func() { kill(victims) })
	s.recoverFrom(t, measured, "freeze", resumed, victims)
	end()

	var restarts []figures
	for victims := range slices.Chunk(peers[deathsPerStorm:(1+restartRuns)*deathsPerStorm], deathsPerStorm) {
		s.Kill(t)
		kill(victims)
		restarts = append(restarts, s.restart(t, victims))
		fmt.Println("One restart:", restarts[len(restarts)-1])
	}
	maps.Copy(measured, summarizeRestarts(restarts))
	return measured
}

// summarizeRestarts gives the median time, and the worst of every other figure. A figure that any
// restart lacks is left out, and so missed.
func summarizeRestarts(restarts []figures) figures {
	summary := figures{}
	for name := range restarts[0] {
		var values []float64
		for _, restart := range restarts {
			if value, ok := restart[name]; ok {
				values = append(values, value)
			}
		}
		switch {
		case len(values) < len(restarts):
		case name == "restart-back":
			summary[name] = quantile(values, 0.5)
		default:
			summary[name] = slices.Max(values)
		}
	}
	return summary
}

// restart starts the killed server, and measures the restart-* rows.
func (s *site) restart(t *testing.T, dead []fleet.Peer) figures {
	measured := figures{}
	s.resetStatus(t)
	started := time.Now()
	s.Start(t)
	s.Await(t, "the server to listen", func() error { return framework.Dial(framework.HostPort(s.Address, s.Port)) })
	measured["restart/until-listening"] = time.Since(started).Seconds()
	end := s.phase(t, measured, "restart", 20)
	s.recoverFrom(t, measured, "restart", started, dead)
	end()
	return measured
}

// releasedFleet is the baseline of streamFleet: the released server with as many released agents on
// 15 s leases, and as many bare handshakes.
func releasedFleet(t *testing.T) figures {
	size := fleetOf(streamFleetSize)
	var handshakes []float64
	for range restartRuns {
		handshakes = append(handshakes, bareHandshakes(t, size).Seconds())
	}
	measured := figures{"restart-back": quantile(handshakes, 0.5)}
	s := startSite(t, releasedBuild(t).server, size)
	if err := s.runSteadily(t, measured, s.startFleet(t, releasedBuild(t).fleet, false), s.issue(t, size, 15*time.Second)); err != nil {
		measured.discard(err, "fleet-*")
	}
	return measured
}

// runSteadily joins the peers and measures the fleet-* rows. It returns an error if they do not all join.
func (s *site) runSteadily(t *testing.T, measured figures, agents *fleetProcess, peers []fleet.Peer) error {
	end := s.phase(t, measured, "join", 10)
	agents.join(t, peers)
	err := s.awaitJoined(t, len(peers))
	end()
	measured["join/expiries"] = s.watch.takeFalseExpiries()
	if err != nil {
		return err
	}
	if dialed := s.status(t).dialed; dialed != len(peers) {
		t.Fatalf("%d peers joined and only %d were seen to dial, so redials cannot be counted", len(peers), dialed)
	}

	end = s.phase(t, measured, "steady", min(10, int(steadyTime.Seconds())))
	s.resetStatus(t)
	began := time.Now()
	time.Sleep(*steadyTime)
	share := s.status(t).renewedShare(time.Since(began), peers[0].Lease)
	end()
	measured["steady/renewed-percent"] = share
	measured["fleet-expiries"] = measured["join/expiries"] + s.watch.takeFalseExpiries()
	measured["fleet-peak"] = measured["steady/peak"]
	measured["fleet-cpu"] = measured["steady/server-cpu"]
	// A server that falls behind uses less CPU, which must not count as a good result.
	if share < 98 {
		measured.discard(fmt.Errorf("only %.1f%% of the due renewals were acknowledged", share), "fleet-*")
	}
	return nil
}

// recoverFrom measures the rows of a storm, given when the server came back and which peers died meanwhile.
func (s *site) recoverFrom(t *testing.T, measured figures, storm string, serverBack time.Time, dead []fleet.Peer) {
	back, err := s.awaitHealthy(t, stormLimit-time.Since(serverBack))
	out, outErr := s.awaitExpired(dead, serverBack.Add(stormLimit))
	// A hold on expiries may last until the dead are out, so watch for what its end does to the living.
	time.Sleep(time.Until(out.Add(2 * shortLease)))
	status := s.status(t)
	measured[storm+"-expiries"] = s.watch.takeFalseExpiries()
	measured[storm+"-redials"] = 100 * float64(status.dialed) / float64(status.peers)
	measured[storm+"/dials"] = float64(status.dials)
	if err == nil {
		measured[storm+"-back"] = back.Sub(serverBack).Seconds()
	} else {
		measured.discard(err, storm+"-*")
	}
	if outErr != nil {
		measured.discard(outErr, storm+"-dead-*")
		return
	}
	measured[storm+"-dead-total"] = out.Sub(serverBack).Seconds()
	if err == nil {
		measured[storm+"-dead-lag"] = out.Sub(back).Seconds()
	}
}

// awaitExpired returns when the last of the peers was seen to expire.
func (s *site) awaitExpired(peers []fleet.Peer, deadline time.Time) (last time.Time, err error) {
	for _, peer := range peers {
		left := s.watch.departureOf(peer.Name)
		for ; left.at.IsZero() && time.Now().Before(deadline); left = s.watch.departureOf(peer.Name) {
			time.Sleep(pollPeriod)
		}
		switch {
		case left.at.IsZero():
			return last, fmt.Errorf("the dead %s was not taken out", peer.Name)
		case left.reason != v1alpha1.ReasonLeaseExpired:
			return last, fmt.Errorf("the dead %s went out as %s, and not by expiry", peer.Name, left.reason)
		}
		last = later(last, left.at)
	}
	return last, nil
}
