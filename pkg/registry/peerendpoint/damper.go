package peerendpoint

import (
	"sync"
	"time"

	"k8s.io/utils/clock"
	"k8s.io/utils/lru"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const (
	// maxReports bounds the damper's memory. A peer that it forgets is let in early, never late.
	maxReports = 8192
	// reportLifetime is how long a holder may stay away before it is taken to have used another replica.
	reportLifetime = 30 * time.Second
	// longestWait ends the wait of a holder that has said the same all along, whatever its sequences suggest.
	longestWait = 25 * time.Second
	// waitingDurationSeconds is the lease duration that a peer is told while it waits to be let in.
	// Clients renew at a third of it, and only a heartbeat can end the wait.
	waitingDurationSeconds = 2
)

// damper delays the return of the peers that the leader has marked with status.flapping.
//
// It turns their heartbeats into renewals of a NotReady record, which write nothing, until they have
// said the same for the whole delay. The mark alone never makes a peer unready. So if it is lost,
// or left behind, the next heartbeats put things right.
type damper struct {
	clock clock.PassiveClock

	mu sync.Mutex
	// reports has a report for each peer's UID.
	reports *lru.Cache
}

// report is the latest heartbeat of one peer that this replica has seen.
type report struct {
	beat peering.PeerLeaseSpec
	// firstSeen and lastSeen bound the run of heartbeats in which this replica has heard the same.
	firstSeen, lastSeen time.Time
	// since is when the holder is thought to have begun saying this. It differs from firstSeen if
	// other replicas seem to have got some of the heartbeats.
	since time.Time
	// repeated means that more than one heartbeat had this sequence.
	repeated bool
}

// hasLasted tells whether the holder has said the same for the whole delay.
func (r report) hasLasted(delay time.Duration) bool {
	return r.lastSeen.Sub(r.since) >= delay || r.lastSeen.Sub(r.firstSeen) >= max(delay, longestWait)
}

func newDamper(clock clock.PassiveClock) *damper {
	return &damper{clock: clock, reports: lru.New(maxReports)}
}

// damp returns the heartbeat to apply in place of one that checkHeartbeat has accepted. Only its
// state and message can differ, so who holds the lease is not affected.
func (d *damper) damp(peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) peering.PeerLeaseSpec {
	record := peer.Status.Lease
	if record == nil || isLeaving(record.State) || isLeaving(beat.State) || isHeld(record) && record.Holder != beat.Holder {
		// A planned stop or hand-over is never delayed.
		return beat
	}
	if isHeld(record) && record.State == peering.LeaseStateReady {
		if beat.State == peering.LeaseStateNotReady {
			// Remember this even of an unmarked peer: it may be the fall that gets it marked.
			d.note(peer, beat)
		}
		return beat
	}
	if delay := returnDelay(peer, d.clock.Now()); delay == 0 || d.note(peer, beat).hasLasted(delay) {
		return beat
	}
	// A NotReady that takes an expired lease is written anyway, so it may keep its own message.
	if isHeld(record) || beat.State == peering.LeaseStateReady {
		beat.State, beat.Message = peering.LeaseStateNotReady, record.Message
	}
	return beat
}

// returnDelay is zero unless the peer has a mark that still applies.
func returnDelay(peer *peering.PeerEndpoint, now time.Time) time.Duration {
	if mark := peer.Status.Flapping; mark != nil && now.Before(mark.EndTime.Time) {
		return time.Duration(mark.DelaySeconds) * time.Second
	}
	return 0
}

func isLeaving(state peering.LeaseState) bool {
	return state == peering.LeaseStateDraining || state == peering.LeaseStateReleased
}

// note remembers a heartbeat, and returns its report. That of a heartbeat which arrived late is empty.
func (d *damper) note(peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) report {
	d.mu.Lock()
	defer d.mu.Unlock()
	var last report
	if known, ok := d.reports.Get(peer.UID); ok {
		last = known.(report)
	}
	now, record := d.clock.Now(), peer.Status.Lease
	sameHolder, skipped := last.beat.Holder == beat.Holder, beat.Sequence > last.beat.Sequence+1
	// If the record is newer than the last report, checkHeartbeat has compared with a later sequence.
	recordIsNewer := record.AcquireTime != nil && record.AcquireTime.After(last.lastSeen)
	if sameHolder && !recordIsNewer && beat.Sequence != 0 && beat.Sequence < last.beat.Sequence {
		return report{} // The record cannot tell that it is late, since the later heartbeat was not written.
	}
	next := report{beat: beat, firstSeen: now, lastSeen: now, since: now, repeated: sameHolder && beat.Sequence == last.beat.Sequence}
	waiting := isHeld(record) && record.State != peering.LeaseStateReady
	unchanged := sameHolder && beat.State == last.beat.State && messageOf(beat) == messageOf(last.beat)
	if waiting && unchanged && !recordIsNewer {
		next.firstSeen = last.firstSeen
	}
	switch {
	case !waiting:
		// The peer has expired, or is falling just now.
	case !sameHolder || skipped && now.Sub(last.lastSeen) > reportLifetime:
		// The holder comes from another replica, or this one has restarted. Starting over could
		// double its wait, so assume that it has been steady for as long as it can have been.
		if record.AcquireTime != nil && record.AcquireTime.Time.Before(now) {
			next.since = record.AcquireTime.Time
		}
	case skipped && last.repeated:
		// The holder said something else to another replica meanwhile, so the wait starts over. A gap
		// shows that only if the holder repeats its sequence, and does not raise it with every heartbeat.
	case unchanged:
		next.since = last.since
	}
	d.reports.Add(peer.UID, next)
	return next
}

// hastenIfWaiting shortens the duration in the answer to a heartbeat whose Ready was not recorded.
// The lease itself lasts as long as ever.
func hastenIfWaiting(answer *peering.PeerLease, beat peering.PeerLeaseSpec) *peering.PeerLease {
	if beat.State == peering.LeaseStateReady && answer.Spec.State == peering.LeaseStateNotReady {
		answer.Status.DurationSeconds = waitingDurationSeconds
	}
	return answer
}
