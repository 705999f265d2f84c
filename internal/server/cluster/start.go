package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
)

const (
	// moveTimeout is how long a replica with a new address tries to tell the others.
	moveTimeout   = 30 * time.Second
	waitLogPeriod = 10 * time.Second
)

// Start runs etcd, and returns once it has a quorum and a vote. After a power cut that takes as long as the others do.
func (m *Member) Start(ctx context.Context) (err error) {
	if m.others, err = newClient(m.config.DataDir); err != nil {
		return err
	}
	var listener net.Listener
	if m.isClustered() {
		if err := checkReachable(m.self.PeerURL, m.membership.Others); err != nil {
			return err
		}
		if listener, err = m.listen(); err != nil {
			return err
		}
		defer func() {
			if err != nil {
				_ = listener.Close()
			}
		}()
	}
	m.etcd, err = embedded.Launch(ctx, embedded.Config{
		DataDir: m.config.DataDir, Name: m.self.Name, APIAddress: m.config.PeerAddress(), PeerURL: m.self.PeerURL, JoinPeerURLs: m.joinPeerURLs,
	})
	switch {
	case err != nil && m.joinPeerURLs != nil:
		return fmt.Errorf("%w; check that this machine can reach the other replicas' --etcd-peer-port, and start it again", err)
	case err != nil:
		return err
	case listener == nil:
		return m.etcd.AwaitReady(ctx)
	case m.joinPeerURLs != nil:
		// It is promoted only once it answers, so a replica that is still Joining has never had a vote.
		if err := errors.Join(m.recordMembers(), m.update(func(stored *datadir.Membership) { stored.State = datadir.Learner })); err != nil {
			return err
		}
	}
	m.serve(listener)
	if err := m.checkNoRival(ctx); err != nil {
		return err
	}
	if err := m.awaitVote(ctx); err != nil {
		return err
	}
	return errors.Join(m.recordMembers(), m.update(func(stored *datadir.Membership) { stored.State, stored.Member = datadir.Voter, m.self }))
}

// checkNoRival fails if a replica from before a restore was restored too, and runs. This one answers
// by now, so of two that start at once, at least one sees the other.
func (m *Member) checkNoRival(ctx context.Context) error {
	for _, former := range m.others.askAll(ctx, m.membership.Former, m.identity()) {
		if former.err == nil && former.ClusterID != m.identity().ClusterID && !slices.Contains(m.membership.Replaces, former.ClusterID) {
			return fmt.Errorf("the replica %s was restored or recovered too, and runs at %s; keep only one of the two, and for the other, %s", former.Name, former.PeerURL, howToStartAfresh)
		}
	}
	return nil
}

// awaitVote waits until etcd serves, has this member as a voter, and has its current URL.
func (m *Member) awaitVote(ctx context.Context) error {
	began, logged := time.Now(), time.Now().Add(2*time.Second-waitLogPeriod)
	oldURL := m.membership.PeerURL
	for {
		attempt, cancel := context.WithTimeout(ctx, fastPeriod)
		err := m.etcd.AwaitReady(attempt)
		if err == nil {
			if err = m.announceURL(ctx); err == nil && !m.etcd.Server.IsLearner() {
				cancel()
				return nil
			}
			<-attempt.Done()
		}
		cancel()
		if ctx.Err() != nil {
			return ctx.Err()
		}
		answers := m.others.askAll(ctx, m.membership.Others, m.identity())
		if err := m.checkStillMember(answers); err != nil {
			return err
		}
		if oldURL != m.self.PeerURL {
			if err := m.askToMove(ctx, answers); time.Since(began) > moveTimeout && err != nil {
				return fmt.Errorf("this replica's address has changed from %s to %s, and the others cannot be told: %w; give the machine its old address, or start it again "+
					`once most of the others run; if they have moved too, stop them all, run "peer-apiserver recover" on one and start it, and for each other one, %s`,
					oldURL, m.self.PeerURL, err, howToStartAfresh)
			}
		}
		if time.Since(logged) > waitLogPeriod {
			logged = time.Now()
			advice := `if most are lost for good, stop this one and run "peer-apiserver recover"`
			if m.IsJoining() {
				advice = "they must be able to reach " + m.self.PeerURL
			}
			klog.FromContext(ctx).Info("Waiting for the other replicas; "+advice, "others", describe(answers))
		}
	}
}

// checkStillMember returns why this replica must stop, if it must.
func (m *Member) checkStillMember(answers []answerOf) error {
	if !m.etcd.Server.IsIDRemoved(uint64(m.id())) && !slices.ContainsFunc(answers, func(a answerOf) bool { return a.CallerIsOut }) {
		select {
		case <-m.etcd.Server.StopNotify():
			return embedded.ErrStopped
		default:
			return nil
		}
	}
	err := m.recordRemoval()
	if m.state() == datadir.Joining {
		return errors.Join(err, fmt.Errorf("the other replicas dropped this one before it had a vote; check that they can reach %s, and start it again with its token", m.self.PeerURL))
	}
	return errors.Join(errRemoved(m.self.Name), err)
}

func describe(answers []answerOf) string {
	var parts []string
	for _, a := range answers {
		if a.err != nil {
			parts = append(parts, fmt.Sprintf("%s: %v", a.Name, a.err))
		} else {
			parts = append(parts, a.Name+" answers")
		}
	}
	return strings.Join(parts, "; ")
}
