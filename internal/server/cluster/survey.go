package cluster

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// readTimeout leaves a member without a quorum time to say so, within callTimeout.
const readTimeout = time.Second

// Status is one member, as this one sees it.
type Status struct {
	Name string
	// APIAddress is empty until the member has started.
	APIAddress string
	Etcd       peering.ReplicaEtcd

	id     types.ID
	answer answerOf
}

func (s Status) votes() bool { return s.Etcd.Role != peering.EtcdRoleLearner }

// Survey asks every member how it is. It takes callTimeout if one is silent.
func (m *Member) Survey(ctx context.Context) []Status {
	members, own := m.members(), m.identity()
	survey := make([]Status, len(members))
	var asking sync.WaitGroup
	for i, member := range members {
		s := &survey[i]
		*s = Status{Name: member.Name, APIAddress: apiAddressOf(member), id: member.ID}
		s.answer.Member = datadir.Member{Name: member.Name, PeerURL: member.PeerURLs[0]}
		asking.Go(func() {
			if member.ID == m.id() {
				s.answer.report, s.answer.err = m.answerReport(ctx, request{identity: own})
			} else {
				s.answer.report, s.answer.err = m.others.call(ctx, s.answer.PeerURL, pathReport, request{identity: own})
			}
			if a := &s.answer; a.err == nil && a.identity != (identity{own.ClusterID, uint64(member.ID)}) {
				a.err = fmt.Errorf("another member answers at %s", a.PeerURL)
			}
			s.Etcd = m.judge(s.answer, member.ID, member.IsLearner)
		})
	}
	asking.Wait()
	return survey
}

func apiAddressOf(member *membership.Member) string {
	return strings.TrimPrefix(strings.Join(member.ClientURLs, ""), "https://")
}

func (m *Member) judge(a answerOf, id types.ID, isLearner bool) peering.ReplicaEtcd {
	etcd := peering.ReplicaEtcd{Role: peering.EtcdRoleFollower, Healthy: a.err == nil && a.Problem == "", Message: a.Problem}
	if isLearner {
		etcd.Role = peering.EtcdRoleLearner
	} else if id == m.etcd.Server.Leader() {
		etcd.Role = peering.EtcdRoleLeader
	}
	if a.err != nil {
		etcd.Message = a.err.Error()
	} else if etcd.Healthy && m.etcd.IsFull() {
		etcd.Message = "etcd has hit its quota, and refuses writes until it is defragmented"
	}
	return etcd
}

// LastSurvey is at most a few seconds old. It is empty just after the start.
func (m *Member) LastSurvey() []Status {
	if survey := m.lastSurvey.Load(); survey != nil {
		return *survey
	}
	return nil
}

// MissesAVoter says whether a voting member is unhealthy, or was so a moment ago.
func (m *Member) MissesAVoter() bool {
	missed := m.missedVoter.Load()
	return missed != nil && time.Since(*missed) < 2*(surveyPeriod+callTimeout)
}

func (m *Member) answerReport(ctx context.Context, from request) (report, error) {
	r := report{identity: m.identity()}
	m.mu.Lock()
	replaced := m.membership != nil && slices.Contains(m.membership.Replaces, from.ClusterID)
	m.mu.Unlock()
	r.CallerIsOut = replaced || from.ClusterID == r.ClusterID && m.etcd.Server.IsIDRemoved(from.MemberID)
	if r.Defragmenting, r.NeedsDefragmenting = m.defragmentState(); r.Defragmenting {
		r.Problem = "it is being defragmented"
		return r, nil
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	if m.etcd.Server.Lead() == 0 {
		r.Problem = "it has no leader"
	} else if !r.CallerIsOut && m.etcd.Server.LinearizableReadNotify(ctx) != nil {
		r.Problem = "it cannot reach a quorum, or is catching up"
	}
	return r, nil
}

func answersOf(survey []Status) (answers []answerOf) {
	for _, s := range survey {
		answers = append(answers, s.answer)
	}
	return answers
}

// countVoters returns how many members vote, and how many of those are healthy.
func countVoters(survey []Status) (voters, healthy int) {
	for _, s := range survey {
		if s.votes() {
			if voters++; s.Etcd.Healthy {
				healthy++
			}
		}
	}
	return voters, healthy
}
