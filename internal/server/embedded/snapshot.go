package embedded

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

// revisionBump puts a restored store ahead of every resourceVersion that a client
// may remember, so that watchers list again and do not wait at a revision that it has not reached.
const revisionBump = 1_000_000_000

// quorumWait is how long a snapshot waits for a running member to catch up with the others.
const quorumWait = 3 * time.Second

// Snapshot writes a snapshot of the etcd in a data directory. If no server is running there, it starts etcd itself.
func Snapshot(ctx context.Context, dataDir string, out io.Writer) error {
	release, err := datadir.Lock(dataDir)
	if errors.Is(err, datadir.ErrLocked) {
		return snapshotRunning(ctx, dataDir, out)
	} else if err != nil {
		return err
	}
	defer release()
	membership, err := datadir.ReadMembership(dataDir)
	if err != nil {
		return err
	}
	config := Config{DataDir: dataDir}
	if membership != nil && len(membership.Others) > 0 {
		// Without the others it could not start. So start a copy that has forgotten them.
		if config.DataDir, err = os.MkdirTemp(dataDir, ".alone-*"); err != nil {
			return err
		}
		defer os.RemoveAll(config.DataDir)
		config.forceAlone = true
		if err := os.CopyFS(datadir.Etcd(config.DataDir), os.DirFS(datadir.Etcd(dataDir))); err != nil {
			return fmt.Errorf("copying the member's files: %w", err)
		}
	}
	etcd, err := start(ctx, config)
	if err != nil {
		return err
	}
	defer etcd.Close()
	return snapshotRunning(ctx, config.DataDir, out)
}

func snapshotRunning(ctx context.Context, dataDir string, out io.Writer) error {
	socket := datadir.EtcdSocket(dataDir)
	// If that is a link, its own path may be too long to dial.
	if target, err := os.Readlink(socket); err == nil {
		socket = target
	}
	dial := func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	// Dial once first, because the etcd client would retry a missing socket for ever.
	conn, err := dial(ctx, "")
	if err != nil {
		return fmt.Errorf("the server in %s has no embedded etcd running: %w", dataDir, err)
	}
	_ = conn.Close()
	client, err := clientv3.New(clientv3.Config{
		Endpoints: []string{"http://embedded"}, DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)}, Logger: zap.NewNop(),
	})
	if err != nil {
		return err
	}
	defer client.Close()
	if err := catchUp(ctx, client); err != nil {
		return err
	}
	response, err := client.SnapshotWithVersion(ctx)
	if err != nil {
		return fmt.Errorf("snapshot of the embedded etcd: %w", err)
	}
	defer response.Snapshot.Close()
	_, err = io.Copy(out, response.Snapshot)
	return err
}

// catchUp makes sure that a snapshot has every acknowledged write, or warns that it may not.
func catchUp(ctx context.Context, client *clientv3.Client) error {
	read := func(options ...clientv3.OpOption) error {
		ctx, cancel := context.WithTimeout(ctx, quorumWait)
		defer cancel()
		_, err := client.Get(ctx, "/", options...)
		return err
	}
	if read() == nil {
		return nil
	}
	if err := read(clientv3.WithSerializable()); err != nil {
		return fmt.Errorf("the embedded etcd does not answer; if the server is waiting for other replicas, stop it and try again: %w", err)
	}
	klog.FromContext(ctx).Error(nil, "This member has no quorum, so its snapshot may lack the latest writes")
	return nil
}

// Restore verifies a snapshot file's checksum, and creates etcd's files from it in a data directory that has none.
// The result is a cluster of one with a new ID, so that no member of the old cluster can disturb it.
func Restore(snapshotFile, dataDir string) error {
	return snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
		SnapshotPath:        snapshotFile,
		OutputDataDir:       datadir.Etcd(dataDir),
		Name:                DefaultName,
		PeerURLs:            []string{lonePeerURL},
		InitialCluster:      DefaultName + "=" + lonePeerURL,
		InitialClusterToken: rand.Text(),
		RevisionBump:        revisionBump,
		MarkCompacted:       true,
	})
}
