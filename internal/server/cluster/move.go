package cluster

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"k8s.io/klog/v2"
)

// announceURL gives this member its current URL in etcd. That needs a quorum.
func (m *Member) announceURL(ctx context.Context) error { return m.setURL(ctx, m.id(), m.self.PeerURL) }

// askToMove has another member store the new URL. Until then the leader cannot send this one a
// snapshot, so it may never catch up by itself.
func (m *Member) askToMove(ctx context.Context, answers []answerOf) error {
	err := errors.New(describe(answers))
	for _, other := range answers {
		if other.err == nil {
			if _, err = m.others.call(ctx, other.PeerURL, pathMove, request{m.identity(), m.self.PeerURL}); err == nil {
				return nil
			}
			err = fmt.Errorf("%s says: %w", other.Name, err)
		}
	}
	return err
}

func (m *Member) answerMove(ctx context.Context, from request) (report, error) {
	if from.ClusterID != m.identity().ClusterID {
		return report{}, errors.New("it belongs to another cluster")
	}
	return report{}, m.setURL(ctx, types.ID(from.MemberID), from.PeerURL)
}

func (m *Member) setURL(ctx context.Context, id types.ID, peerURL string) error {
	for _, member := range m.members() {
		switch has := member.PeerURLs[0] == peerURL; {
		case has && member.ID == id:
			return nil
		case has:
			return fmt.Errorf("%s is the URL of the replica %s; start that at its own new address first, or revoke it", peerURL, member.Name)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout*3/4)
	defer cancel()
	if _, err := m.etcd.Server.UpdateMember(ctx, membership.Member{ID: id, RaftAttributes: membership.RaftAttributes{PeerURLs: []string{peerURL}}}); err != nil {
		return fmt.Errorf("etcd has no quorum: %w", err)
	}
	klog.FromContext(ctx).Info("A member of etcd has a new URL", "member", id, "url", peerURL)
	return nil
}
