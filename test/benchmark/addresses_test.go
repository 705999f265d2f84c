//go:build e2e && benchmark

package benchmark_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// trialLimit ends a trial in which the addresses do not come to rest on one host. Its figures are then lower
// bounds, and the event gets no more trials.
const trialLimit = 5 * time.Second

// floatingAddresses measures their moves as a client sees them.
func floatingAddresses(withKeepalived bool) func(*testing.T) figures {
	return func(t *testing.T) figures {
		f := figures{}
		onSite := func(name, dataPlane string, addresses int, measure func(*testing.T, *addressSite)) {
			t.Run(name, func(t *testing.T) { measure(t, startAddressSite(t, withKeepalived, dataPlane, addresses)) })
		}
		onSite("haproxy", "haproxy", 1, func(t *testing.T, s *addressSite) {
			s.timeMoves(t, f, "address-lost", (*addressSite).loseMachine)
			shared := s.timeMoves(t, f, "address-killed-haproxy", (*addressSite).killAnnouncer) +
				s.timeMoves(t, f, "address-frozen-haproxy", (*addressSite).freezeAnnouncer) +
				s.timeMoves(t, f, "address-haproxy-frozen", (*addressSite).freezeHAProxy) +
				s.timeMoves(t, f, "address-drain", (*addressSite).drain)
			f["address-two-holders"] += milliseconds(shared)
			s.countRestarts(t, f)
			s.timeHealing(t, f, "address-heal")
			s.filterHeartbeats(t)
			s.timeHealing(t, f, "address-heal-filtered")
		})
		onSite("proxy", "proxy", 1, func(t *testing.T, s *addressSite) {
			shared := s.timeMoves(t, f, "address-killed-proxy", (*addressSite).killBalancer) +
				s.timeMoves(t, f, "address-frozen-proxy", (*addressSite).freezeBalancer)
			f["address-two-holders"] += milliseconds(shared)
		})
		onSite("250 addresses", "haproxy", 250, func(t *testing.T, s *addressSite) {
			s.timeMoves(t, f, "address-lost-250", (*addressSite).loseMachine)
		})
		if many, one := f["address-lost-250-median"], f["address-lost-median"]; many > 0 && one > 0 {
			f["address-250-to-1"] = many / one
		}
		return f
	}
}

// sleepRandomly lets the hosts hear each other, and puts the next event at a random phase of all their timers.
func sleepRandomly() { time.Sleep(300*time.Millisecond + rand.N(time.Second)) }

// waitUntil reports whether a condition came true within trialLimit of a time.
func waitUntil(from time.Time, condition func() bool) bool {
	for !condition() {
		if time.Since(from) > trialLimit {
			return false
		}
		time.Sleep(20 * time.Millisecond)
	}
	return true
}

// movedTo reports whether all addresses have moved to this host alone since a time, and when it took the last.
func (s *addressSite) movedTo(t *testing.T, h *framework.EdgeHost, since time.Time) (lastTaken time.Time, moved bool) {
	for _, address := range s.addresses {
		changes := s.Changes(t, address, since)
		if len(changes) == 0 || !slices.Equal(changes[len(changes)-1].Holders, []string{h.Name}) {
			return lastTaken, false
		}
		for _, change := range changes {
			if change.Added && change.Time.After(lastTaken) {
				lastTaken = change.Time
			}
		}
	}
	return lastTaken, true
}

// visitAll makes one request to each address. It fills the client's ARP cache, and after a move it fails unless
// every address was announced.
func (s *addressSite) visitAll() error {
	for _, address := range s.addresses {
		if err := s.Serves(address); err != nil {
			return err
		}
	}
	return nil
}

// move is the outcome of one trial.
type move struct {
	// gap is the longest time in which the client got no answer, and shared how long there were two holders.
	gap, shared time.Duration
	// err says why the move was not complete.
	err error
}

func (s *addressSite) timeMove(t *testing.T, event holderEvent) (m move) {
	holder := s.AwaitServed(t, s.probed())
	framework.Eventually(t, "every address", s.visitAll)
	client := startProber(t, s.Visitor.Host, s.probed())
	sleepRandomly()
	client.gap()

	began := time.Now()
	undo := event(s, t, holder)
	var lastTaken time.Time
	moved := waitUntil(began, func() (taken bool) {
		lastTaken, taken = s.movedTo(t, s.Others(holder)[0], began)
		return taken && client.answeredSince(lastTaken)
	})
	m.gap, m.shared = client.gap(), s.Changes(t, s.probed(), began).SharedFor()
	client.stop()
	if len(s.addresses) > 1 {
		m.gap = max(m.gap, lastTaken.Sub(began))
	}
	if m.err = fmt.Errorf("the other host was not the only holder after %v", trialLimit); moved {
		m.err = s.visitAll()
	}
	undo()
	// The server may never have missed the host, so its status alone does not show that the host is back.
	holder.Await(t, holder.Name+" to listen", func() error {
		return framework.Dial(framework.HostPort(holder.Host.Address, framework.HeartbeatPort))
	})
	s.AwaitHealthy(t)
	return m
}

// timeMoves records the client's longest gap in any trial as NAME, and the median as NAME-median. It returns
// how long there were two holders.
func (s *addressSite) timeMoves(t *testing.T, f figures, name string, event holderEvent) (shared time.Duration) {
	var gaps []float64
	var last move
	for len(gaps) < *trials && last.err == nil {
		last = s.timeMove(t, event)
		gaps, shared = append(gaps, milliseconds(last.gap)), shared+last.shared
	}
	fmt.Printf("%s, gaps in ms: %.0f\n", name, gaps)
	f[name], f[name+"-median"] = slices.Max(gaps), quantile(gaps, 0.5)
	s.noteUnfinished(f, last.err, name, name+"-median")
	return shared
}

// noteUnfinished keeps keepalived's figures as lower bounds, and makes ours miss their goals.
func (s *addressSite) noteUnfinished(f figures, err error, rows ...string) {
	switch {
	case err == nil:
	case s.usesKeepalived():
		fmt.Printf("With keepalived, in %s: %v\n", rows[0], err)
	default:
		f.discard(err, rows...)
	}
}

// countRestarts restarts the holder's announcer with the pause that systemd makes. It counts the moves, and
// the connections that fail, among the prober's and one that is open throughout.
func (s *addressSite) countRestarts(t *testing.T, f figures) {
	const restartPause = time.Second
	for range *trials {
		holder := s.AwaitServed(t, s.probed())
		session, client := s.Visitor.OpenSession(t, framework.AtEdgePort(s.probed())), startProber(t, s.Visitor.Host, s.probed())
		sleepRandomly()
		began := time.Now()
		s.announcer(holder).Stop(t)
		time.Sleep(restartPause)
		s.announcer(holder).Start(t)
		s.AwaitHealthy(t)
		time.Sleep(restartPause)

		lost, moves := client.finish(), 0
		if session.Check() != nil {
			lost++
		}
		for _, change := range s.Changes(t, s.probed(), began) {
			if !change.Added {
				moves++
			}
		}
		f["address-restart-moves"] += float64(moves)
		f["address-restart-lost"] += float64(lost)
	}
}

// timeHealing cuts the standby off until it has the address too. It records the longest time from the end of
// such a partition until there is one holder.
func (s *addressSite) timeHealing(t *testing.T, f figures, name string) {
	holders := func(n int) func() bool { return func() bool { return len(s.Holders(t, s.probed())) == n } }
	for range *trials {
		standby := s.Others(s.AwaitServed(t, s.probed()))[0]
		client := startProber(t, s.Visitor.Host, s.probed())
		heal := s.Partition(t, standby.Station)
		if !waitUntil(time.Now(), holders(2)) {
			t.Fatal("the standby did not take the address")
		}
		sleepRandomly()
		healed := time.Now()
		heal()
		settled := waitUntil(healed, holders(1))
		client.stop()
		if !settled {
			f[name] = milliseconds(trialLimit)
			s.noteUnfinished(f, errors.New("both hosts kept the address"), name)
			return
		}
		changes := s.Changes(t, s.probed(), healed)
		f[name] = max(f[name], milliseconds(changes[len(changes)-1].Time.Sub(healed)))
	}
}
