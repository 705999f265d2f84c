package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// leaderTrustTime must be below etcd's election timeout. Members that have just heard from their
	// leader elect no other during that timeout, unless it hands over or they restart.
	leaderTrustTime = 250 * time.Millisecond
	// leaderReadInterval is short enough that steady renewals do not wait when a read is slow or lost.
	leaderReadInterval = 80 * time.Millisecond
)

var errFormerLeader = errors.New("the answer may be from a former leader of etcd")

// leaderCheck tells whether a keep-alive was answered by etcd's current leader. A leader that is cut
// off answers keep-alives until it notices, even for leases that its successor has revoked.
type leaderCheck struct {
	// readTerm makes a linearizable read. It takes no caller's context, since many callers share one read.
	readTerm func() (uint64, error)

	mu sync.Mutex
	// latest is the read that began last, among those that have succeeded.
	latest confirmedLeader
	// replaced is closed and made anew whenever latest changes.
	replaced chan struct{}
	nextRead time.Time
	// readErr is the error of the read that ended last.
	readErr error
}

// confirmedLeader says that a majority of etcd followed the leader of a term, at some moment after since.
type confirmedLeader struct {
	term  uint64
	since time.Time
}

func newLeaderCheck(readTerm func() (uint64, error)) *leaderCheck {
	return &leaderCheck{readTerm: readTerm, replaced: make(chan struct{})}
}

// check returns an error unless the leader of term still led when a keep-alive was sent.
func (c *leaderCheck) check(ctx context.Context, term uint64, sent time.Time) error {
	// The holder sends nothing more until it has an answer, so all the reads together get one timeout.
	deadline := time.Now().Add(renewTimeout)
	for {
		leader, replaced := c.refresh()
		switch {
		case sent.Sub(leader.since) < leaderTrustTime:
			if term < leader.term {
				return errFormerLeader
			}
			return nil
		case !time.Now().Before(deadline):
			return c.unconfirmed()
		}
		select {
		case <-replaced:
		case <-time.After(min(leaderReadInterval, time.Until(deadline))):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// unconfirmed returns the error for a renewal that has waited for a read in vain.
func (c *leaderCheck) unconfirmed() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return fmt.Errorf("confirming etcd's leader: %w", cmp.Or(c.readErr, context.DeadlineExceeded))
}

// refresh returns what is known now, and starts a read if one is due. It does so even while an
// earlier read runs, since that one may have gone to a frozen member.
func (c *leaderCheck) refresh() (confirmedLeader, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := time.Now(); !now.Before(c.nextRead) {
		c.nextRead = now.Add(leaderReadInterval)
		go c.read(now)
	}
	return c.latest, c.replaced
}

func (c *leaderCheck) read(since time.Time) {
	term, err := c.readTerm()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readErr = err
	// Go by the time and not the term, which starts again when etcd is restored from a backup.
	if err == nil && since.After(c.latest.since) {
		c.latest = confirmedLeader{term, since}
		close(c.replaced)
		c.replaced = make(chan struct{})
	}
}

// readTerm returns the Raft term of a linearizable read.
func (s *Store) readTerm() (uint64, error) {
	ctx, cancel := context.WithTimeout(s.client.Ctx(), renewTimeout)
	defer cancel()
	response, err := s.client.Get(ctx, s.prefix, clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	return response.Header.GetRaftTerm(), nil
}
