package liveness

import (
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func leasedPeer(name string, seconds int32) *v1alpha1.PeerEndpoint {
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)},
		Spec:       v1alpha1.PeerEndpointSpec{Lease: &v1alpha1.LeasePolicy{DurationSeconds: seconds}},
		Status:     v1alpha1.PeerEndpointStatus{Lease: &v1alpha1.LeaseRecord{}},
	}
}

func TestAnExpiryIsHeldOnlyWhileTheSilenceMayBeOurFault(t *testing.T) {
	const lapsesAt = 100
	// Times are in seconds since the term began.
	for name, test := range map[string]struct {
		duration int32
		cause    lease.Cause
		outage   [2]float64
		overload [2]float64
		// Others lapse with a replica at the same time, and one returns at each step until then.
		othersReturnUntil float64
		expiresAt         float64
	}{
		"nothing is wrong":                  {duration: 3, expiresAt: 100},
		"the leader has stalled":            {duration: 3, cause: lease.NotRenewed, outage: [2]float64{90, 99}, expiresAt: 102},
		"a stream's replica knows better":   {duration: 3, cause: lease.StreamSilent, outage: [2]float64{90, 99}, expiresAt: 100},
		"its replica was lost":              {duration: 3, cause: lease.ReplicaLost, expiresAt: 103},
		"the others of its replica return":  {duration: 3, cause: lease.ReplicaLost, othersReturnUntil: 130, expiresAt: 132},
		"those of another replica return":   {duration: 3, othersReturnUntil: 130, expiresAt: 100},
		"others return for ever":            {duration: 3, cause: lease.ReplicaLost, othersReturnUntil: 300, expiresAt: 180},
		"an overload":                       {duration: 3, overload: [2]float64{98, 120}, expiresAt: 122},
		"an overload that has just ended":   {duration: 3, overload: [2]float64{90, 99}, expiresAt: 101},
		"an overload that is long over":     {duration: 3, overload: [2]float64{50, 90}, expiresAt: 100},
		"an endless overload":               {duration: 3, overload: [2]float64{98, 300}, expiresAt: 180},
		"an overload too short for a lease": {duration: 15, overload: [2]float64{96, 100}, expiresAt: 100},
	} {
		t.Run(name, func(t *testing.T) {
			var held float64
			outages := &outageTracker{}
			tracker := newLapseTracker(outages, func(delta float64) { held += delta })
			peer := leasedPeer("dead", test.duration)
			var others []*v1alpha1.PeerEndpoint
			for seconds := 0.0; ; seconds += 0.25 {
				now := time.Unix(1e9, 0).Add(time.Duration(seconds * float64(time.Second)))
				if seconds <= test.outage[0] || test.outage[1] <= seconds {
					outages.recordPing(now)
				}
				if test.overload[0] < seconds && seconds <= test.overload[1] {
					tracker.recordOverload(now)
				}
				if seconds < lapsesAt {
					continue
				}
				if seconds == lapsesAt {
					tracker.recordLapse(peer.UID, test.cause, now)
					for at := seconds; at <= test.othersReturnUntil; at += 0.25 {
						other := leasedPeer(fmt.Sprint("other-", at), test.duration)
						tracker.recordLapse(other.UID, lease.ReplicaLost, now)
						tracker.check(other, now)
						others = append(others, other)
					}
				}
				if len(others) > 0 {
					tracker.recordReturn(others[0].UID, now)
					others = others[1:]
				}
				if _, hold := tracker.check(peer, now); hold == 0 {
					if seconds != test.expiresAt {
						t.Errorf("it expires at %v s, want %v s", seconds, test.expiresAt)
					}
					break
				}
				if want := float64(len(others) + 1); held != want {
					t.Fatalf("at %v s the gauge is %v, want %v", seconds, held, want)
				}
			}
			if tracker.forget(cache.MetaObjectToName(peer)); held != float64(len(others)) {
				t.Errorf("the gauge ends at %v, with %d peers still away", held, len(others))
			}
		})
	}
}

// The keys and the peers come from two watches, so a key can go before the record that it was made for is seen.
func TestAHoldOutlastsTheLateArrivalOfItsRecord(t *testing.T) {
	for cause, want := range map[lease.Cause]time.Duration{lease.PerhapsRevoked: 4 * time.Second, lease.ReplicaLost: 6 * time.Second, lease.NotRenewed: 0} {
		t.Run(string(cause), func(t *testing.T) {
			outages, now := &outageTracker{}, time.Unix(1e9, 0)
			for range 400 {
				now = now.Add(250 * time.Millisecond)
				outages.recordPing(now)
			}
			tracker, peer := newLapseTracker(outages, func(float64) {}), leasedPeer("late", 6)
			tracker.recordLapse(peer.UID, cause, now)
			tracker.check(peer, now)
			peer.Status.Lease.AcquireTime = new(metav1.NewMicroTime(now))
			if _, hold := tracker.check(peer, now); hold != want {
				t.Errorf("the expiry is held for %v, want %v", hold, want)
			}
		})
	}
}
