package haproxy

import (
	"errors"
	"slices"
	"time"
)

// A lone change waits one step for company. Each further change in a burst adds a
// step, so that a burst takes few reloads and a single call stays quick.
const (
	quietStep = 25 * time.Millisecond
	maxQuiet  = 500 * time.Millisecond
	// maxWait bounds the wait while changes keep coming.
	maxWait = 2 * time.Second
)

var errSuperseded = errors.New("a later call for the same balancer took this one's place")

// reloadQueue holds the changes that wait for a reload.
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
		if c.id == id {
			c.finish(errSuperseded)
		}
		return c.id == id
	})
}

// deadline is when the waiting changes are to be applied.
func (q *reloadQueue) deadline() time.Time {
	quiet := min(quietStep*time.Duration(len(q.changes)+q.previous), maxQuiet)
	return q.first.Add(min(q.last.Sub(q.first)+quiet, maxWait))
}

func (q *reloadQueue) due() <-chan time.Time {
	if len(q.changes) == 0 {
		return nil
	}
	return time.After(time.Until(q.deadline()))
}

func (q *reloadQueue) take(now time.Time) []*change {
	batch := q.changes
	*q = reloadQueue{previous: len(batch), takenAt: now}
	return batch
}
