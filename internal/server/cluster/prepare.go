package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"time"

	etcddir "go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Prepare decides whether this replica may run, and joins with its token if it must. It comes before
// the CAs are opened, since a join brings them. Call Start after those.
func Prepare(ctx context.Context, config *options.Config) (*Member, error) {
	stored, err := datadir.ReadMembership(config.DataDir)
	if err := errors.Join(err, datadir.CheckNoRestoreWasCutShort(config.DataDir)); err != nil {
		return nil, err
	}
	m := &Member{config: config, membership: stored, defragmenter: newDefragmenter()}
	m.self.PeerURL = config.EtcdPeerURL()
	if m.self.Name, err = chooseName(config, stored); err != nil {
		return nil, err
	}
	if err := m.checkStanding(ctx); err != nil {
		return nil, err
	}
	found := findings{dataDir: config.DataDir, membership: m.membership, token: config.JoinToken, hasEtcdData: hasEtcdData(config.DataDir)}
	if ca, err := pki.Load(datadir.PKI(config.DataDir), pki.Serving); err == nil {
		found.caHash = ca.KeyHash()
	}
	mustJoin, err := found.decide()
	switch {
	case err != nil:
		return nil, err
	case mustJoin:
		return m, m.join(ctx)
	case found.hasForeignToken():
		klog.FromContext(ctx).Error(nil, "Ignoring the token, which is for another installation than the one that this replica belongs to")
	}
	return m, nil
}

func hasEtcdData(dataDir string) bool { return wal.Exist(etcddir.ToWALDir(datadir.Etcd(dataDir))) }

// chooseName keeps the name that the other members know.
func chooseName(config *options.Config, stored *datadir.Membership) (string, error) {
	if stored.IsMember() {
		if config.Name != "" && config.Name != stored.Name {
			return "", fmt.Errorf("--name is %q, but this replica is known as %q; leave --name out", config.Name, stored.Name)
		}
		return stored.Name, nil
	}
	fromHostname, _ := join.DefaultName(v1alpha1.CredentialRoleReplica) // A server that stays alone needs none.
	if stored != nil && stored.State == datadir.Removed {
		fromHostname = stored.Name
	}
	return cmp.Or(config.Name, fromHostname, embedded.DefaultName), nil
}

// checkStanding asks the other members whether this one was removed while it was down, and records
// that. It fails if this member already runs at its old address.
func (m *Member) checkStanding(ctx context.Context) error {
	stored := m.membership
	if !stored.IsMember() {
		return nil
	}
	others, err := newClient(m.config.DataDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The CA is being replaced. Start asks once there is a new one.
	} else if err != nil {
		return err
	}
	asked, own := slices.Clone(stored.Others), identity{stored.ClusterID, stored.MemberID}
	if stored.PeerURL != m.self.PeerURL {
		asked = append(asked, stored.Member)
	}
	// A member that is silent must not delay every start. If it knows more, Start hears that later.
	ctx, cancel := context.WithTimeout(ctx, callTimeout*3/4)
	defer cancel()
	for _, other := range others.askAll(ctx, asked, own) {
		switch {
		case other.err != nil:
		case other.identity == own:
			return fmt.Errorf("the replica %s is running at %s, so %s is a copy of its data directory; a new replica needs an empty one, and a token from: kubectl peering invite replica",
				stored.Name, other.PeerURL, m.config.DataDir)
		case other.CallerIsOut:
			return m.recordRemoval()
		}
	}
	return nil
}

// recordRemoval lets a replica that never had a vote try again with the same token.
func (m *Member) recordRemoval() error {
	return m.update(func(stored *datadir.Membership) {
		if stored.State == datadir.Voter || stored.State == datadir.Removed {
			stored.State = datadir.Removed
		} else {
			stored.State = datadir.Joining
		}
	})
}

// join gets the CAs and a place as a learner.
func (m *Member) join(ctx context.Context) error {
	// Find a port that is taken before a use of the token is.
	for _, address := range []string{m.config.ListenAddress(), m.config.EtcdPeerListenAddress()} {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return fmt.Errorf("cannot join: %w", err)
		}
		_ = listener.Close()
	}
	storage, storageErr := m.config.StorageSettings()
	newKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err := errors.Join(storageErr, err); err != nil {
		return err
	}
	// Its old key has the Credential of its name, if a restore has brought that back.
	if err := m.update(func(stored *datadir.Membership) {
		if stored.Key == "" {
			stored.Key = string(newKey)
		}
		if stored.State != datadir.Removed {
			stored.State = datadir.Joining
		}
	}); err != nil {
		return err
	}
	token, dataDir := m.config.JoinToken, m.config.DataDir
	grant, err := join.AsReplica(ctx, token, m.self.Name, m.membership.Key, join.ReplicaRequest{PeerURL: m.self.PeerURL, Storage: storage})
	if err != nil {
		return err
	}
	cas, err := pki.Import(grant.CAs)
	if err != nil {
		return fmt.Errorf("the server's answer cannot be used: %w", err)
	}
	if given := m.config.ClusterName; given != "" && given != grant.ClusterName {
		return fmt.Errorf("--cluster-name is %q, but the other replicas have %q; leave it out", given, grant.ClusterName)
	}
	if err := m.setOldDataAside(ctx); err != nil {
		return err
	}
	m.joinPeerURLs = grant.PeerURLs
	return errors.Join(
		m.update(func(stored *datadir.Membership) {
			*stored = datadir.Membership{State: datadir.Joining, Member: m.self, Key: stored.Key, Invitation: token.Invitation}
		}),
		cas.Save(datadir.PKI(dataDir)), datadir.SetClusterName(dataDir, grant.ClusterName))
}

// setOldDataAside keeps what a removed member had, which may be newer than a backup that was restored elsewhere.
func (m *Member) setOldDataAside(ctx context.Context) error {
	dir := datadir.Etcd(m.config.DataDir)
	if m.membership.State != datadir.Removed || !hasEtcdData(m.config.DataDir) {
		return os.RemoveAll(dir)
	}
	aside := dir + "-before-join-" + time.Now().UTC().Format("20060102T150405Z")
	klog.FromContext(ctx).Info("Joining again; delete the old etcd data once it is not needed", "movedTo", aside)
	return os.Rename(dir, aside)
}
