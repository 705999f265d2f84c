package rule

import (
	"fmt"
	"net/netip"
	"testing"
	"time"
)

const ms = time.Millisecond

// eachWorld runs a test with two and three hosts on several seeds. The times in it are simulated.
func eachWorld(t *testing.T, test func(*testing.T, *world)) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { test(t, newWorld(t, seed, 2+int(seed%2), 1)) })
	}
}

// outage returns the longest time for which clients do not reach an address, within the next d.
func (w *world) outage(d time.Duration) (longest time.Duration) {
	for end, lastServed := w.now.Add(d), w.now; w.now.Before(end); {
		if w.tick(); w.served() {
			lastServed = w.now
		}
		longest = max(longest, w.now.Sub(lastServed))
	}
	return longest
}

func TestAnotherHostTakesOver(t *testing.T) {
	for _, test := range []struct {
		name     string
		filtered bool
		event    func(*world, *machine)
		within   time.Duration
	}{
		{"machine lost", false, (*world).powerOff, 490 * ms},
		{"machine lost with no heartbeats", true, (*world).powerOff, 560 * ms},
		{"process killed", false, func(_ *world, m *machine) { m.host = nil }, 210 * ms},
		{"process frozen", false, func(_ *world, m *machine) { m.frozen = true }, 210 * ms},
		{"process stopped for good", false, (*world).exitCleanly, 360 * ms},
		{"data plane down", false, func(_ *world, m *machine) { m.unusable = true }, 15 * ms},
		{"drained", false, func(_ *world, m *machine) { m.drained = true }, 15 * ms},
	} {
		t.Run(test.name, func(t *testing.T) {
			eachWorld(t, func(t *testing.T, w *world) {
				w.filtered = test.filtered
				holder := w.settle()
				test.event(w, holder)
				if gap := w.outage(ExitLifetime + time.Second); gap > test.within || w.settle() == holder {
					t.Errorf("clients waited %s, want at most %s and another holder", gap, test.within)
				}

				holder.drained, holder.unusable, holder.frozen = false, false, false
				if holder.host == nil {
					w.start(holder)
				}
				if w.settle(); w.takes != 2 || w.longestDouble > 0 {
					t.Errorf("once the first holder is back, the address was taken %d times, and had two holders for %s", w.takes, w.longestDouble)
				}
			})
		})
	}
}

func TestNothingMoves(t *testing.T) {
	for name, event := range map[string]func(*world, *machine){
		"restart": func(w *world, m *machine) {
			w.exitCleanly(m)
			w.run(5 * time.Second)
			if got := w.other(m).host.Finding(w.now, w.addresses[0]); got.Stranger != (MAC{}) {
				w.t.Errorf("the restarting host is taken for a stranger: %+v", got)
			}
			w.start(m)
		},
		"short freeze":        func(w *world, m *machine) { m.frozen = true; w.run(600 * ms); m.frozen = false },
		"standby frozen":      func(w *world, m *machine) { s := w.other(m); s.frozen = true; w.run(5 * time.Second); s.frozen = false },
		"heartbeats filtered": func(w *world, _ *machine) { w.filtered = true },
		"all hosts drained, the holder last": func(w *world, holder *machine) {
			for _, m := range w.machines {
				m.drained = m != holder
			}
			w.run(time.Second)
			holder.drained = true
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWorld(t, func(t *testing.T, w *world) {
				event(w, w.settle())
				if gap := w.outage(5 * time.Second); gap > 0 || w.takes != 1 {
					t.Errorf("clients waited %s, and the address was taken %d times", gap, w.takes)
				}
			})
		})
	}
}

func TestHolderWithClientsStaysAfterPartition(t *testing.T) {
	for _, filtered := range []bool{false, true} {
		for _, cutOff := range []string{"holder", "standby"} {
			t.Run(fmt.Sprintf("%s cut off, filtered %t", cutOff, filtered), func(t *testing.T) {
				eachWorld(t, func(t *testing.T, w *world) {
					w.filtered = filtered
					alone := w.settle()
					if cutOff == "standby" {
						alone = w.other(alone)
					}
					alone.side = 1
					w.run(5*time.Second + time.Duration(w.random.IntN(200))*ms)
					if holders := w.holders(w.addresses[0]); len(holders) != 2 {
						t.Fatalf("%d holders in the partition, want one on each side", len(holders))
					}
					withClients := w.clientCache[w.addresses[0]]

					alone.side = 0
					limit := map[bool]time.Duration{false: 200 * ms, true: 400 * ms}[filtered]
					if gap := w.outage(3 * time.Second); gap > 0 || w.settle() != withClients || w.longestDouble > limit {
						t.Errorf("clients waited %s, and there were two holders for %s", gap, w.longestDouble)
					}
				})
			})
		}
	}
}

func TestHolderDoesNotYieldWhileItCountsItsClients(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		holder := w.settle()
		alone := w.other(holder)
		alone.side, w.countTakes = 1, 800*ms
		w.run(5 * time.Second)
		if alone.side = 0; w.outage(3*time.Second) > 0 || w.settle() != holder {
			t.Error("the holder with clients has yielded")
		}
	})
}

func TestHolderDoesNotYieldToOneThatWaitsForACPU(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		holder := w.settle()
		alone := w.other(holder)
		alone.side = 1
		w.run(5 * time.Second)
		alone.side = 0
		w.until("it probes", time.Second, func() bool { return holder.host.isProber(w.now, alone.mac) })
		alone.frozen = true
		w.run(250 * ms)
		if alone.frozen = false; w.outage(3*time.Second) > 0 || w.settle() != holder {
			t.Error("the holder with clients has yielded")
		}
	})
}

func TestTwoHoldersWithEqualUseSettle(t *testing.T) {
	for _, clients := range []bool{false, true} {
		eachWorld(t, func(t *testing.T, w *world) {
			w.noClients = !clients
			alone := w.other(w.settle())
			alone.side = 1
			w.run(5 * time.Second)
			if alone.side = 0; clients {
				alone.lastClient[w.addresses[0]] = w.now
			}
			if w.settle(); w.longestDouble > 200*ms || w.takes != 2 {
				t.Errorf("two holders for %s, and %d takes", w.longestDouble, w.takes)
			}
		})
	}
}

func TestStaleHostIsPassedOver(t *testing.T) {
	for seed := range uint64(12) {
		w := newWorld(t, seed, 3, 1)
		holder := w.settle()
		current := w.other(holder)
		holder.version, current.version = Version{1, 2}, Version{1, 2}
		w.run(2 * time.Second)
		if holder.host = nil; seed%2 == 0 {
			w.powerOff(holder)
		}
		if got := w.settle(); got != current {
			t.Errorf("seed %d: the stale host took the address", seed)
		}
	}
}

func TestStrangerIsLeftAlone(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		ip, stranger := w.addresses[0], w.addMachine("")
		stranger.kernel[ip] = w.now.Add(5 * time.Second)
		w.run(4 * time.Second)
		var reported bool
		for _, m := range w.machines[:len(w.machines)-1] {
			reported = reported || m.host.Finding(w.now, ip).Stranger == stranger.mac
		}
		if w.takes > 0 || !reported {
			t.Fatalf("%d takes; stranger reported: %t", w.takes, reported)
		}
		w.run(time.Second)
		w.until("the address is served once the stranger has left", 400*ms, w.served)

		// One that comes later does not get the address of a holder with clients.
		holder := w.settle()
		stranger.kernel[ip] = w.now.Add(5 * time.Second)
		w.run(4 * time.Second)
		if got := holder.host.Finding(w.now, ip); !holder.has(ip) || got.Stranger != stranger.mac {
			t.Errorf("held: %t, with the finding %+v", holder.has(ip), got)
		}
		w.clientCache[ip] = stranger
		w.run(2 * time.Second)
		if w.settle() != holder || holder.host.Finding(w.now, ip) != (Finding{}) {
			t.Error("the holder has not recovered from the stranger")
		}
	})
}

func TestManyAddressesSpreadAndMoveTogether(t *testing.T) {
	w := newWorld(t, 1, 2, 250)
	w.settle()
	lost := w.machines[0]
	if n := len(lost.kernel); n < 90 || n > 160 {
		t.Errorf("one of two hosts holds %d of 250 addresses", n)
	}
	w.powerOff(lost)
	if gap := w.outage(time.Second); gap > 500*ms {
		t.Errorf("clients waited %s", gap)
	}
	w.settle()
	for range refreshPeriod/time.Second + 1 {
		before := w.broadcasts
		if w.run(time.Second); w.broadcasts-before > 52 {
			t.Fatalf("%d broadcasts in a second while a host is away", w.broadcasts-before)
		}
	}
}

func TestRoutedHostsAllHoldUnlessDrained(t *testing.T) {
	w := newWorld(t, 1, 3, 1)
	w.routed = true
	expect := func(when string, want int) {
		t.Helper()
		if w.run(2 * time.Second); len(w.holders(w.addresses[0])) != want || w.broadcasts > 0 {
			t.Errorf("%s: %d holders, want %d; %d broadcasts", when, len(w.holders(w.addresses[0])), want, w.broadcasts)
		}
	}
	expect("at first", 3)
	w.machines[0].drained = true
	expect("one drained", 2)
	takes := w.takes
	w.start(w.machines[0])
	if expect("the drained one restarted", 2); w.takes != takes {
		t.Error("a drained host drew traffic as it started")
	}
	w.machines[1].unusable = true
	expect("one is drained and one fails", 1)
	w.exitCleanly(w.machines[2])
	expect("the third restarts", 1)
	w.start(w.machines[2])
	w.run(time.Second)
	w.machines[2].host = nil
	if expect("only the drained one works", 1); !w.machines[0].has(w.addresses[0]) {
		t.Error("the drained host did not step in")
	}
}

func TestAddressThatIsNoLongerWantedIsReleased(t *testing.T) {
	w := newWorld(t, 1, 2, 2)
	w.settle()
	gone := w.addresses[1]
	w.addresses = w.addresses[:1]
	if w.run(RenewPeriod); len(w.holders(gone)) > 0 {
		t.Error("it is still held")
	}
	for _, m := range w.machines {
		if _, claimed := m.host.Status(w.now).Claims[gone]; claimed {
			t.Errorf("%s still claims it", m.name)
		}
	}
}

// The values are those of the first release with floating addresses.
func TestTiesAreBrokenAlikeInEveryRelease(t *testing.T) {
	var got string
	for i := range byte(16) {
		got += map[bool]string{true: "1", false: "2"}[winsTie(netip.AddrFrom4([4]byte{192, 0, 2, 100 + i}), []byte("lb1"), []byte("lb2"))]
	}
	if want := "1222122111112211"; got != want {
		t.Errorf("the winners are %s, want %s", got, want)
	}
}
