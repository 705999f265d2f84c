package overload

import "container/list"

// ticket is one heartbeat's place in a fairQueue.
type ticket struct {
	// turn is closed when the heartbeat may go ahead.
	turn  chan struct{}
	line  *line // nil outside the queue
	place *list.Element
}

// line has the tickets of one identity, oldest first.
type line struct {
	identity string
	tickets  list.List
	place    *list.Element
}

// fairQueue lets identities take turns, however many tickets each has. It is not safe for concurrent use.
type fairQueue struct {
	length int
	lines  map[string]*line
	order  list.List // of *line, the next first
}

func (q *fairQueue) push(identity string, t *ticket) {
	own := q.lines[identity]
	if own == nil {
		own = &line{identity: identity}
		own.place = q.order.PushBack(own)
		if q.lines == nil {
			q.lines = map[string]*line{}
		}
		q.lines[identity] = own
	}
	t.line, t.place = own, own.tickets.PushBack(t)
	q.length++
}

// pop must not be called on an empty queue.
func (q *fairQueue) pop() *ticket {
	next := q.order.Front().Value.(*line)
	q.order.MoveToBack(next.place)
	t := next.tickets.Front().Value.(*ticket)
	q.remove(t)
	return t
}

// remove returns false if the ticket has left already.
func (q *fairQueue) remove(t *ticket) bool {
	own := t.line
	if own == nil {
		return false
	}
	t.line = nil
	q.length--
	if own.tickets.Remove(t.place); own.tickets.Len() == 0 {
		q.order.Remove(own.place)
		delete(q.lines, own.identity)
	}
	return true
}

func (q *fairQueue) lengthOf(identity string) int {
	if own := q.lines[identity]; own != nil {
		return own.tickets.Len()
	}
	return 0
}
