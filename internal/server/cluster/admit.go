package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

// maxMembers is the most that etcd's authors advise: each write waits for a majority.
const maxMembers = 7

var errJoinUnderWay = apierrors.NewServiceUnavailable("another replica is joining, and they join one at a time; try again")

// RefusedError is why a change of the members must not be made. Trying again does not help.
type RefusedError struct{ reason string }

func (e RefusedError) Error() string { return e.reason }

// Refuse returns a RefusedError.
func Refuse(format string, args ...any) error { return RefusedError{fmt.Sprintf(format, args...)} }

// CheckJoiner returns a RefusedError if a replica cannot be admitted.
func (m *Member) CheckJoiner(ctx context.Context, joiner datadir.Member) error {
	if err := m.etcd.Server.LinearizableReadNotify(ctx); err != nil {
		return err
	}
	var voters []datadir.Member
	for _, member := range m.members() {
		if member.ID == m.id() {
			voters = append(voters, m.self) // etcd may have an old URL for a member that has been alone.
		} else if !member.IsLearner {
			voters = append(voters, datadir.Member{Name: member.Name, PeerURL: member.PeerURLs[0]})
		}
	}
	return checkJoiner(joiner, voters)
}

func checkJoiner(joiner datadir.Member, voters []datadir.Member) error {
	if err := checkReachable(joiner.PeerURL, voters); err != nil {
		return err
	}
	for _, voter := range voters {
		if voter.Name == joiner.Name || voter.PeerURL == joiner.PeerURL {
			return Refuse(`the replica %[1]s at %[2]s has this name or address; to replace it, run "kubectl peering revoke --role replica %[1]s" and make a new token, `+
				"or else give this one another --name or --secure-port", voter.Name, voter.PeerURL)
		}
	}
	if len(voters) >= maxMembers {
		return Refuse("there are %d replicas, which is the most", maxMembers)
	}
	return nil
}

// checkReachable refuses a URL that the others could not dial, or from which they could not be dialled.
func checkReachable(peerURL string, others []datadir.Member) error {
	own, err := addressOf(peerURL)
	if err != nil {
		return Refuse("the URL of a replica's etcd must be https://IP:PORT")
	}
	for _, other := range others {
		if theirs, err := addressOf(other.PeerURL); err == nil && theirs.Addr().IsLoopback() != own.Addr().IsLoopback() {
			return Refuse("this replica has the address %s, and %s has %s: give the one on loopback a --bind-address that the other can reach", own.Addr(), other.Name, theirs.Addr())
		}
	}
	return nil
}

func addressOf(peerURL string) (netip.AddrPort, error) {
	hostPort, isHTTPS := strings.CutPrefix(peerURL, "https://")
	address, err := netip.ParseAddrPort(hostPort)
	if err == nil && (!isHTTPS || address.Addr().IsUnspecified() || address.Addr().Zone() != "" || address.Port() == 0) {
		err = errors.New("not an address to dial")
	}
	return address, err
}

// Admit adds a replica as a learner, and returns the URLs of all members by name. A learner with its name
// or URL is an earlier attempt, and is replaced.
func (m *Member) Admit(ctx context.Context, joiner datadir.Member) (peerURLs map[string]string, err error) {
	m.changing.Lock()
	defer m.changing.Unlock()
	if err := m.CheckJoiner(ctx, joiner); err != nil {
		return nil, err
	}
	for _, member := range m.members() {
		if !member.IsLearner {
			continue
		}
		if member.Name != joiner.Name && member.PeerURLs[0] != joiner.PeerURL {
			return nil, errJoinUnderWay
		}
		if err := m.dropLearner(ctx, member.ID); err != nil {
			return nil, err
		}
	}
	if err := m.openToOthers(ctx); err != nil {
		return nil, err
	}
	address, _ := url.Parse(joiner.PeerURL) // CheckJoiner has parsed it.
	// The random text makes the ID differ from that of an earlier attempt, which etcd would refuse for ever.
	members, err := m.etcd.Server.AddMember(ctx, *membership.NewMemberAsLearner(joiner.Name, types.URLs{*address}, rand.Text(), nil))
	if errors.Is(err, membership.ErrTooManyLearners) {
		return nil, errJoinUnderWay
	} else if err != nil {
		return nil, err
	}
	klog.FromContext(ctx).Info("A replica is joining as a learner", "replica", joiner.Name, "url", joiner.PeerURL)
	peerURLs = map[string]string{}
	for _, member := range members {
		peerURLs[member.Name] = member.PeerURLs[0]
	}
	return peerURLs, m.recordMembers()
}

// openToOthers gives a server that has been alone its port, its Membership and its URL in etcd.
func (m *Member) openToOthers(ctx context.Context) error {
	if !m.isClustered() {
		listener, err := m.listen()
		if err != nil {
			return apierrors.NewServiceUnavailable(fmt.Sprintf("the replica %s cannot open %v", m.self.Name, err))
		}
		if err := m.recordMembers(); err != nil {
			return errors.Join(err, listener.Close())
		}
		m.serve(listener)
	}
	return m.announceURL(ctx)
}
