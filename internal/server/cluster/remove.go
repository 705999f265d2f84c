package cluster

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

// CheckRemoval returns a RefusedError if the cluster would have no quorum without a replica.
func (m *Member) CheckRemoval(ctx context.Context, name string) error {
	return checkRemoval(m.Survey(ctx), name)
}

func checkRemoval(survey []Status, name string) error {
	i := indexOf(survey, name)
	if i < 0 || !survey[i].votes() {
		return nil
	}
	rest := slices.Delete(slices.Clone(survey), i, i+1)
	voters, healthy := countVoters(rest)
	if voters == 0 {
		return Refuse("%s is the only replica", name)
	}
	if quorum := voters/2 + 1; healthy < quorum {
		var problems []string
		for _, s := range rest {
			if s.votes() && !s.Etcd.Healthy {
				problems = append(problems, fmt.Sprintf("%s is not healthy (%s)", s.Name, s.Etcd.Message))
			}
		}
		return Refuse("removing %s would cost the quorum: etcd would need %d healthy replicas and have %d, since %s; repair or revoke those first",
			name, quorum, healthy, strings.Join(problems, " and "))
	}
	return nil
}

func indexOf(survey []Status, name string) int {
	return slices.IndexFunc(survey, func(s Status) bool { return s.Name == name })
}

// Remove takes a replica out of etcd, if it is a member. It checks the quorum again, since two
// revocations may each have passed alone.
func (m *Member) Remove(ctx context.Context, name string) error {
	m.changing.Lock()
	defer m.changing.Unlock()
	if err := m.etcd.Server.LinearizableReadNotify(ctx); err != nil {
		return err
	}
	survey := m.Survey(ctx)
	i := indexOf(survey, name)
	if err := checkRemoval(survey, name); err != nil || i < 0 {
		return err
	}
	if err := m.handOver(ctx, survey[i], survey); err != nil {
		return err
	}
	if _, err := m.etcd.Server.RemoveMember(ctx, uint64(survey[i].id)); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Removed a revoked replica from etcd", "replica", name)
	return nil
}

// MemberAddresses returns the API address of each member, from a read that needs a quorum. It returns
// none on a server that has always been alone.
func (m *Member) MemberAddresses(ctx context.Context) (addresses []string, err error) {
	if !m.isClustered() {
		return nil, nil
	}
	if err := m.etcd.Server.LinearizableReadNotify(ctx); err != nil {
		return nil, err
	}
	for _, member := range m.members() {
		addresses = append(addresses, apiAddressOf(member))
	}
	return addresses, nil
}

// CheckOthersStopped fails if another member of a stopped replica's cluster answers. A restore beside
// it would make a second cluster with the same CAs.
func CheckOthersStopped(ctx context.Context, dataDir string, stored *datadir.Membership) error {
	others, err := newClient(dataDir)
	if err != nil {
		return nil // Without its CAs it cannot ask, and a restore is how to get them back.
	}
	for _, other := range others.askAll(ctx, stored.Others, identity{stored.ClusterID, stored.MemberID}) {
		if other.err == nil {
			return fmt.Errorf("the replica %s is running at %s, and there must not be two clusters; stop all replicas first, or if that one works, let this one join it", other.Name, other.PeerURL)
		}
	}
	return nil
}
