package liveness

import (
	"maps"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// maxStormHold is the longest that overload and returning peers can hold an expiry.
	maxStormHold = 80 * time.Second
	// overloadGap is the longest pause within what counts as one overload.
	overloadGap = time.Second
)

// lapseTracker knows whose lease has lapsed, and for how long the expiry is held because the silence
// may be the server's fault:
//
//   - After an outage of the leader or of etcd, as outageTracker decides. A stream that its replica
//     has timed out is exempt.
//   - For one lease duration after the loss of the replica that had the peer's stream.
//   - For two renewals, if a member of etcd may have revoked a plain lease by mistake.
//   - While a replica is overloaded, if that has lasted long enough to cost a renewal.
//   - If it is held for one of those reasons, for as long as other held peers keep returning.
type lapseTracker struct {
	outages *outageTracker
	// countHeld adds to the gauge of held expiries.
	countHeld func(delta float64)

	mu sync.Mutex
	// alive caches which peers have a key. It only saves reads: a peer that is missing here is
	// looked up in etcd before it is expired.
	alive sets.Set[types.UID]
	// causes says why peers' last keys went. check moves each into its lapse.
	causes map[types.UID]timedCause
	lapses map[types.UID]*lapse
	// uids finds a lapse by name, which is all that is left of a deleted peer.
	uids map[cache.ObjectName]types.UID

	overloadBegan, overloadSeen time.Time
	// lastReturn is when a peer whose expiry was held last came back.
	lastReturn time.Time
}

type timedCause struct {
	cause lease.Cause
	at    time.Time
}

// lapse is a lease that has run out, and is not yet recorded as expired.
type lapse struct {
	name cache.ObjectName
	// acquired identifies the lease, so that a later lapse of the same peer is not mistaken for
	// this one.
	acquired *metav1.MicroTime
	// seen is when the lapse was first seen, and uptime is etcd's at that moment.
	seen   time.Time
	uptime time.Duration
	// cause is empty if the key was gone before this term.
	cause lease.Cause
	held  bool
	// notBefore is the end of the hold so far, apart from that for outages.
	notBefore time.Time
}

func newLapseTracker(outages *outageTracker, countHeld func(delta float64)) *lapseTracker {
	return &lapseTracker{
		outages: outages, countHeld: countHeld, alive: sets.New[types.UID](),
		causes: map[types.UID]timedCause{}, lapses: map[types.UID]*lapse{}, uids: map[cache.ObjectName]types.UID{},
	}
}

// check tells whether the lease of a peer with a held record has lapsed, and if so, how long to wait
// before asking again. Zero means that it may expire.
func (t *lapseTracker) check(peer *v1alpha1.PeerEndpoint, now time.Time) (lapsed bool, hold time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.alive.Has(peer.UID) {
		t.remove(t.uids[cache.MetaObjectToName(peer)])
		return false, 0
	}
	l, duration := t.lapseOf(peer, now), time.Duration(peer.Spec.Lease.DurationSeconds)*time.Second
	holdUntil := func(end time.Time) {
		if end.After(l.notBefore) {
			l.notBefore = end
		}
	}
	if known, ok := t.causes[peer.UID]; ok {
		delete(t.causes, peer.UID)
		switch l.cause = known.cause; l.cause {
		case lease.ReplicaLost:
			holdUntil(known.at.Add(duration))
		case lease.PerhapsRevoked:
			holdUntil(known.at.Add(duration * 2 / 3))
		}
	}
	// A live holder tries again within two thirds of its duration. That is also short enough for a
	// dead peer to be out within one duration of the storm's end.
	afterStorm := func(lastSign time.Time) time.Time {
		return l.seen.Add(min(lastSign.Add(duration*2/3).Sub(l.seen), maxStormHold))
	}
	if t.overloadSeen.Sub(t.overloadBegan) >= duration/3 {
		holdUntil(afterStorm(t.overloadSeen))
	}
	if l.held {
		holdUntil(afterStorm(t.lastReturn))
	}
	hold = max(l.notBefore.Sub(now), 0)
	if l.cause != lease.StreamSilent {
		hold = max(hold, t.outages.grace(duration, l.uptime, now))
	}
	if hold > 0 && !l.held {
		l.held = true
		t.countHeld(1)
	}
	return true, hold
}

func (t *lapseTracker) lapseOf(peer *v1alpha1.PeerEndpoint, now time.Time) *lapse {
	earlier := t.lapses[peer.UID]
	if earlier != nil && earlier.acquired.Equal(peer.Status.Lease.AcquireTime) {
		return earlier
	}
	l := &lapse{name: cache.MetaObjectToName(peer), acquired: peer.Status.Lease.AcquireTime, seen: now, uptime: t.outages.currentUptime()}
	if earlier != nil {
		// No key has been seen since, so the hold may be meant for this record, which reached the cache late.
		l.notBefore = earlier.notBefore
	}
	t.remove(t.uids[l.name])
	t.lapses[peer.UID], t.uids[l.name] = l, peer.UID
	return l
}

// forget drops the lapse of a peer that is alive, expired or gone.
func (t *lapseTracker) forget(name cache.ObjectName) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.remove(t.uids[name])
}

func (t *lapseTracker) remove(peer types.UID) {
	if l := t.lapses[peer]; l != nil {
		delete(t.lapses, peer)
		delete(t.uids, l.name)
		if l.held {
			t.countHeld(-1)
		}
	}
}

// replaceAlive takes a new list of the keys, and returns the peers that it lacks. Nothing tells why
// their keys went, so they are treated as those of a lost replica.
func (t *lapseTracker) replaceAlive(alive sets.Set[types.UID], now time.Time) (lapsed sets.Set[types.UID]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	lapsed, t.alive = t.alive.Difference(alive), alive
	for peer := range lapsed {
		t.causes[peer] = timedCause{lease.ReplicaLost, now}
	}
	for peer := range alive {
		t.remove(peer)
		delete(t.causes, peer)
	}
	return lapsed
}

func (t *lapseTracker) recordLapse(peer types.UID, cause lease.Cause, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.alive.Delete(peer)
	t.causes[peer] = timedCause{cause, now}
}

// dropOldCauses removes those that nobody has asked for, because the peer was released or deleted.
func (t *lapseTracker) dropOldCauses(now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.causes, func(_ types.UID, known timedCause) bool { return now.Sub(known.at) > time.Minute })
}

func (t *lapseTracker) recordReturn(peer types.UID, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.lapses[peer]; l != nil && l.held {
		t.lastReturn = now
	}
	t.alive.Insert(peer)
	t.remove(peer)
	delete(t.causes, peer)
}

// recordOverload notes that a replica is overloaded at this moment.
func (t *lapseTracker) recordOverload(now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now.Sub(t.overloadSeen) > overloadGap {
		t.overloadBegan = now
	}
	t.overloadSeen = now
}
