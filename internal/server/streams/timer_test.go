package streams

import (
	"math/rand/v2"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

type keyCounts map[types.UID]int

func (k keyCounts) Add(peer types.UID)    { k[peer]++ }
func (k keyCounts) Remove(peer types.UID) { k[peer]-- }

func TestAStallGivesATimerBoundedTime(t *testing.T) {
	const step = 100 * time.Millisecond
	// Times are in steps since the last renewal.
	for name, test := range map[string]struct {
		duration, stopsAt time.Duration
		stalls            [][2]time.Duration
	}{
		"no stall":                       {duration: 20, stopsAt: 20},
		"a long stall":                   {duration: 30, stalls: [][2]time.Duration{{5, 75}}, stopsAt: 95},
		"a short stall at the deadline":  {duration: 150, stalls: [][2]time.Duration{{145, 151}}, stopsAt: 163},
		"a short stall with time to run": {duration: 150, stalls: [][2]time.Duration{{10, 20}}, stopsAt: 150},
		"one stall after another":        {duration: 30, stalls: [][2]time.Duration{{5, 50}, {51, 100}, {101, 150}, {151, 200}, {201, 250}}, stopsAt: 200},
	} {
		keys, start := keyCounts{}, time.Unix(1e9, 0)
		timer := timer{keys: keys}
		timer.start("a", test.duration*step, start)
		var at time.Duration
		for running := true; running; {
			var stall time.Duration
			if at++; len(test.stalls) > 0 && test.stalls[0][0] < at {
				at, stall, test.stalls = test.stalls[0][1], test.stalls[0][1]-test.stalls[0][0], test.stalls[1:]
			}
			_, running = timer.check(start.Add(at*step), start.Add(at*step), stall*step)
		}
		if at != test.stopsAt || keys["a"] != 0 {
			t.Errorf("%s: it stopped at step %d with %d keys, want step %d", name, at, keys["a"], test.stopsAt)
		}
	}
}

func TestATimerHasOneKeyWhileItRunsAndNeverStopsEarly(t *testing.T) {
	for seed := range uint64(200) {
		random, keys, now := rand.New(rand.NewPCG(seed, 0)), keyCounts{}, time.Unix(1e9, 0)
		timer := timer{keys: keys}
		var promised time.Time
		for range 100 {
			now = now.Add(time.Duration(random.IntN(900)) * time.Millisecond)
			switch random.IntN(6) {
			case 0:
				timer.start([]types.UID{"a", "b"}[random.IntN(2)], 2*time.Second, now)
				promised = now.Add(2 * time.Second)
			case 1:
				if timer.renew(now) {
					promised = now.Add(2 * time.Second)
				}
			default:
				timer.check(now, now, time.Duration(random.IntN(2))*time.Second)
			}
			if running := timer.running(); running != (keys["a"]+keys["b"] == 1) || min(keys["a"], keys["b"]) != 0 || !running && now.Before(promised) {
				t.Fatalf("seed %d: running is %v with the keys %v, %v before the promised time", seed, running, keys, promised.Sub(now))
			}
		}
	}
}
