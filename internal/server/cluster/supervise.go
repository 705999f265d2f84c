package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const (
	surveyPeriod = time.Second
	// fastPeriod applies while a replica is joining.
	fastPeriod = 200 * time.Millisecond
	// maxLearnerSilence covers the start of a learner's etcd, which waits for each member that is down.
	maxLearnerSilence = 15 * time.Second
	// maxLearnerAge is ample for a snapshot of a full store.
	maxLearnerAge = 5 * time.Minute
	changeTimeout = 5 * time.Second
)

// Supervise watches the members until ctx ends, or else returns why this replica must stop. While this
// member leads etcd, it also promotes or drops a learner, and has the members defragmented.
func (m *Member) Supervise(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var defragmenting sync.WaitGroup
	defer defragmenting.Wait()
	defer cancel()
	defragmenting.Go(func() { m.defragmentOnOrder(ctx) })

	var learner learnerWatch
	var lastVoters int
	var saveFailing bool
	for {
		survey := m.Survey(ctx)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		m.lastSurvey.Store(&survey)
		if err := m.checkStillMember(answersOf(survey)); err != nil {
			return err
		}
		if m.isClustered() {
			err := m.recordMembers()
			if err != nil && !saveFailing {
				klog.FromContext(ctx).Error(err, "The list of replicas on this disk is out of date")
			}
			saveFailing = err != nil
		}
		voters, healthy := countVoters(survey)
		if voters > 1 && healthy < voters {
			m.missedVoter.Store(new(time.Now()))
		}
		votersGauge.Set(float64(voters))
		healthyVotersGauge.Set(float64(healthy))
		if voters == 2 && lastVoters != 2 {
			klog.FromContext(ctx).Info("There are two replicas, so losing either stops both; add a third with: kubectl peering invite replica")
		}
		lastVoters = voters

		pause := surveyPeriod
		if m.etcd.Server.Leader() == m.id() {
			if i := slices.IndexFunc(survey, func(s Status) bool { return !s.votes() }); i >= 0 {
				pause = fastPeriod
				m.tendLearner(ctx, survey[i], learner.observe(survey[i], time.Now()))
			} else {
				m.tendFragmentation(ctx, survey)
			}
		}
		select {
		case <-time.After(pause):
		case <-m.etcd.Server.StopNotify():
		case <-ctx.Done():
		}
	}
}

// learnerWatch times a learner by this process's clock. A new leader of etcd starts again.
type learnerWatch struct {
	id              types.ID
	since, answered time.Time
}

// observe returns true if the learner has been silent, or behind, for too long. etcd takes only one at a time.
func (w *learnerWatch) observe(learner Status, now time.Time) (overdue bool) {
	if w.id != learner.id {
		*w = learnerWatch{id: learner.id, since: now, answered: now}
	}
	if learner.answer.err == nil {
		w.answered = now
	}
	return now.Sub(w.answered) > maxLearnerSilence || now.Sub(w.since) > maxLearnerAge
}

// tendLearner gives a vote only to a learner that the leader itself can reach. The next survey retries a failure.
func (m *Member) tendLearner(ctx context.Context, learner Status, overdue bool) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	logger := klog.FromContext(ctx).WithValues("replica", learner.Name, "url", learner.answer.PeerURL)
	m.changing.Lock()
	defer m.changing.Unlock()
	if learner.Etcd.Healthy {
		if _, err := m.etcd.Server.PromoteMember(ctx, uint64(learner.id)); err == nil {
			logger.Info("A replica has caught up, and has a vote")
		}
	} else if overdue && m.dropLearner(ctx, learner.id) == nil {
		logger.Info("Dropped a replica that did not finish joining", "reason", learner.Etcd.Message)
	}
}

// dropLearner first makes sure that an earlier promotion, which seemed to fail, has not taken effect.
func (m *Member) dropLearner(ctx context.Context, id types.ID) error {
	if err := m.etcd.Server.LinearizableReadNotify(ctx); err != nil {
		return err
	}
	if member := m.etcd.Server.Cluster().Member(id); member == nil || !member.IsLearner {
		return errJoinUnderWay
	}
	_, err := m.etcd.Server.RemoveMember(ctx, uint64(id))
	return err
}

// handOver makes another healthy voter the leader of etcd, if this member of the survey leads. That
// takes a few milliseconds, where losing the leader takes a second or two.
func (m *Member) handOver(ctx context.Context, from Status, survey []Status) error {
	i := slices.IndexFunc(survey, func(s Status) bool { return s.id != from.id && s.votes() && s.Etcd.Healthy })
	if from.Etcd.Role != peering.EtcdRoleLeader || i < 0 {
		return nil
	}
	return m.etcd.Server.MoveLeader(ctx, uint64(from.id), uint64(survey[i].id))
}
