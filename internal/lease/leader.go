package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// leaderTrustTime must be below etcd's election timeout. Members that have just heard from their
// leader elect no other during that timeout, unless it hands over or they restart.
const leaderTrustTime = 250 * time.Millisecond

var errFormerLeader = errors.New("the answer may be from a former leader of etcd")

// confirmedLeader says that a majority of etcd followed the leader of a term, at some moment after since.
type confirmedLeader struct {
	term  uint64
	since time.Time
}

// covers says whether the confirmation is recent enough for a keep-alive. l may be nil.
func (l *confirmedLeader) covers(sent time.Time) bool {
	return l != nil && sent.Sub(l.since) < leaderTrustTime
}

// checkLeader returns an error unless the leader of term still led when a keep-alive was sent.
// A leader that is cut off answers keep-alives until it notices, even for leases that its successor
// has revoked. One linearizable read serves all the keep-alives of leaderTrustTime.
func (s *Store) checkLeader(ctx context.Context, term uint64, sent time.Time) error {
	if !s.leader.Load().covers(sent) {
		if err := s.awaitLeader(ctx, sent); err != nil {
			return err
		}
	}
	if term < s.leader.Load().term {
		return errFormerLeader
	}
	return nil
}

// awaitLeader returns once s.leader covers a keep-alive.
func (s *Store) awaitLeader(ctx context.Context, sent time.Time) error {
	// The holder sends nothing more until it has an answer, so all the reads together get one timeout.
	ctx, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	// A read that was already running may have begun too long ago, and then it takes another.
	for !s.leader.Load().covers(sent) {
		select {
		case read := <-s.leaderReads.DoChan("", func() (any, error) { return nil, s.readLeader() }):
			if read.Err != nil {
				return fmt.Errorf("confirming etcd's leader: %w", read.Err)
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// readLeader takes no caller's context, since many callers wait for one read.
func (s *Store) readLeader() error {
	ctx, cancel := context.WithTimeout(s.client.Ctx(), renewTimeout)
	defer cancel()
	since := time.Now()
	response, err := s.client.Get(ctx, s.prefix, clientv3.WithCountOnly())
	if err == nil {
		s.leader.Store(&confirmedLeader{response.Header.GetRaftTerm(), since})
	}
	return err
}
