package rule

import (
	"flag"
	"fmt"
	"testing"
	"time"
)

var seeds = flag.Uint64("seeds", 12, "How many random schedules of faults to simulate for each kind of network.")

// TestRandomFaults checks, under any order of faults, that two holders never last and that clients are served in the end.
func TestRandomFaults(t *testing.T) {
	for _, network := range []struct {
		name       string
		loss       float64
		maxDelay   time.Duration
		partitions bool
		// double is how long an address may have two holders on one side.
		double time.Duration
	}{
		{name: "sound", maxDelay: 4 * ms},
		{name: "partitions", maxDelay: 4 * ms, partitions: true, double: 600 * ms},
		{name: "slow and lossy, with partitions", loss: 0.1, maxDelay: 40 * ms, partitions: true, double: 4 * time.Second},
	} {
		for seed := range *seeds {
			t.Run(fmt.Sprintf("%s, seed %d", network.name, seed), func(t *testing.T) {
				w := newWorld(t, seed, 2+int(seed%3), 3)
				w.loss, w.maxDelay, w.excuseStopped = network.loss, network.maxDelay, network.partitions
				for range 20 {
					w.injectFault(network.partitions)
					w.run(time.Duration(w.random.ExpFloat64() * float64(700*ms)))
				}
				w.loss, w.maxDelay = 0, 2*ms
				for _, m := range w.machines {
					if m.side, m.frozen, m.unusable = 0, false, false; m.host == nil {
						w.start(m)
					}
				}
				// These clients never ask by themselves, like a router with a long ARP timeout.
				w.run(2 * time.Second)
				w.until("clients reach every address", refreshPeriod+3*time.Second, w.served)
				if w.settle(); w.longestDouble > network.double {
					t.Errorf("two holders for %s, want at most %s", w.longestDouble, network.double)
				}
			})
		}
	}
}

func (w *world) injectFault(partitions bool) {
	m := w.machines[w.random.IntN(len(w.machines))]
	switch w.random.IntN(12) {
	case 0:
		w.powerOff(m)
	case 1:
		m.host = nil
	case 2:
		m.frozen = !m.frozen
	case 3:
		m.drained = !m.drained
	case 4:
		m.unusable = !m.unusable
	case 5:
		w.filtered = !w.filtered
	case 6:
		m.version.Sequence++
	case 7, 8:
		if partitions {
			m.side = 1 - m.side
		}
	default:
		for _, m := range w.machines {
			if m.frozen, m.unusable = false, false; m.host == nil {
				w.start(m)
			}
		}
	}
}
