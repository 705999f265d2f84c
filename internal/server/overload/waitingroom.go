package overload

import (
	"container/list"
	"net"
	"time"
)

// arrival is a connection that has not been admitted to its handshake.
type arrival struct {
	conn net.Conn
	// decided is closed when the connection is admitted or dropped, and admitted then says which.
	decided  chan struct{}
	admitted bool

	lane  lane
	since time.Time
	place *list.Element // nil outside the waitingRoom
}

// waitingRoom orders the connections that wait. It is not safe for concurrent use.
type waitingRoom struct {
	lanes    [lanes]list.List // of *arrival, oldest first
	lastTurn lane
}

func (r *waitingRoom) add(a *arrival, to lane, now time.Time) {
	a.lane, a.since, a.place = to, now, r.lanes[to].PushBack(a)
}

// remove returns false if a has left already.
func (r *waitingRoom) remove(a *arrival) bool {
	if a.place == nil {
		return false
	}
	r.lanes[a.lane].Remove(a.place)
	a.place = nil
	return true
}

// next returns the newest connection of the lane whose turn it is, or nil. The newest has the most time
// left before its client gives up. An older one is often a dial that its client has replaced, but not closed.
func (r *waitingRoom) next() *arrival {
	for range lanes {
		r.lastTurn = (r.lastTurn + 1) % lanes
		if newest := r.lanes[r.lastTurn].Back(); newest != nil && r.lastTurn != laneSilent {
			return newest.Value.(*arrival)
		}
	}
	return nil
}

// surplus returns the oldest connection of the longest lane, or nil if no more than limit are waiting.
func (r *waitingRoom) surplus(limit int) *arrival {
	longest, total := &r.lanes[0], 0
	for i := range r.lanes {
		total += r.lanes[i].Len()
		if r.lanes[i].Len() > longest.Len() {
			longest = &r.lanes[i]
		}
	}
	if total <= limit {
		return nil
	}
	return longest.Front().Value.(*arrival)
}

// backlog returns how many connections wait only for the server, and the longest that one of them has.
func (r *waitingRoom) backlog(now time.Time) (count int, longest time.Duration) {
	for i := laneSilent + 1; i < lanes; i++ {
		if oldest := r.lanes[i].Front(); oldest != nil {
			count += r.lanes[i].Len()
			longest = max(longest, now.Sub(oldest.Value.(*arrival).since))
		}
	}
	return count, longest
}
