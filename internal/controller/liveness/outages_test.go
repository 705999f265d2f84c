package liveness

import (
	"testing"
	"time"
)

func TestGraceFollowsOutagesThatCouldCostALease(t *testing.T) {
	at := func(seconds float64) time.Time {
		return time.Unix(1e9, 0).Add(time.Duration(seconds * float64(time.Second)))
	}
	// Pings succeed from 0 until now, except during the gaps. All times are in seconds.
	for name, test := range map[string]struct {
		gaps                [][2]float64
		duration, now, want float64
	}{
		"just started":                     {nil, 15, 5, 10},
		"long since started":               {nil, 15, 100, 0},
		"after an outage":                  {[][2]float64{{50, 100}}, 15, 105, 10},
		"during an outage":                 {[][2]float64{{50, 100}}, 15, 99, 1},
		"a hiccup, for a long lease":       {[][2]float64{{98, 100}}, 15, 101, 0},
		"a hiccup, for a short one":        {[][2]float64{{98, 100}}, 2, 101, 1},
		"a hiccup does not hide an outage": {[][2]float64{{50, 100}, {101, 103}}, 15, 105, 10},
	} {
		var o outageTracker
	pings:
		for now := 0.0; now <= test.now; now += 0.25 {
			for _, gap := range test.gaps {
				if gap[0] < now && now < gap[1] {
					continue pings
				}
			}
			o.recordPing(at(now))
		}
		if got := o.grace(time.Duration(test.duration)*time.Second, o.uptime, at(test.now)).Seconds(); got != test.want {
			t.Errorf("%s: the grace is %v s, want %v s", name, got, test.want)
		}
	}
}

func TestRepeatedOutagesDoNotRenewTheGraceForEver(t *testing.T) {
	const duration = 2 * time.Second
	var o outageTracker
	now := time.Unix(1e9, 0)
	// One etcd member of three is silent, so every third ping times out.
	cycle := func() {
		now = now.Add(minOutage)
		for range 2 {
			now = now.Add(pingPeriod)
			o.recordPing(now)
		}
	}
	// The second lapse shows that the first has not used up the grace of others.
	for range 2 {
		lapsedAt := o.currentUptime()
		for range 9 {
			if cycle(); o.grace(duration, lapsedAt, now) == 0 {
				t.Fatalf("no grace after etcd has worked for only %v", o.uptime-lapsedAt)
			}
		}
		if cycle(); o.grace(duration, lapsedAt, now) > 0 {
			t.Fatalf("still a grace after etcd has worked for %v", o.uptime-lapsedAt)
		}
	}
}
