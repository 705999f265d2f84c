package haproxy

import (
	"errors"
	"slices"
	"time"
)

// A lone change waits one quietStep in case others follow. Each further change in a burst adds a
// step, so that a burst takes few reloads and a single call stays quick.
const (
	quietStep = 25 * time.Millisecond
	maxQuiet  = 500 * time.Millisecond
	// maxWait bounds the wait while changes keep coming.
	maxWait = 2 * time.Second
)

var errSuperseded = errors.New("a later call for the same balancer took this one's place")

// reloadQueue is the changes that wait for a reload.
type reloadQueue struct {
	changes     []*change
	first, last time.Time
	// previous is the size of the batch taken at takenAt.
	previous int
	takenAt  time.Time
}

func (q *reloadQueue) add(c *change, now time.Time) {
	if len(q.changes) == 0 {
		q.first = now
		if now.Sub(q.takenAt) > maxWait {
			q.previous = 0
		}
	}
	q.changes, q.last = append(q.changes, c), now
}

// drop withdraws a balancer's waiting change. Its caller gave up, and it must not undo a later one.
func (q *reloadQueue) drop(id string) {
	q.changes = slices.DeleteFunc(q.changes, func(c *change) bool {
		if c.ID == id {
			c.Finish(errSuperseded)
		}
		return c.ID == id
	})
}

// deadline is when the waiting changes are to be applied.
func (q *reloadQueue) deadline() time.Time {
	quiet := min(quietStep*time.Duration(len(q.changes)+q.previous), maxQuiet)
	return q.first.Add(min(q.last.Sub(q.first)+quiet, maxWait))
}

// takeIfDue empties the queue and returns its changes, or returns nil if they are to wait longer.
func (q *reloadQueue) takeIfDue(now time.Time) []*change {
	if len(q.changes) == 0 || now.Before(q.deadline()) {
		return nil
	}
	batch := q.changes
	*q = reloadQueue{previous: len(batch), takenAt: now}
	return batch
}
