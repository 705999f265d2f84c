package embedded

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

// revisionBump puts a restored store ahead of every resourceVersion that a client
// may remember, so that watchers list again and do not wait at a revision that it has not reached.
const revisionBump = 1_000_000_000

// Snapshot writes a snapshot of the etcd in a data directory. If no server is running there, it starts etcd itself.
func Snapshot(ctx context.Context, dataDir string, out io.Writer) error {
	release, err := datadir.Lock(dataDir)
	if err == nil {
		defer release()
		etcd, err := Start(ctx, dataDir)
		if err != nil {
			return err
		}
		defer etcd.Close()
	} else if !errors.Is(err, datadir.ErrLocked) {
		return err
	}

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
	response, err := client.SnapshotWithVersion(ctx)
	if err != nil {
		return fmt.Errorf("snapshot of the embedded etcd: %w", err)
	}
	defer response.Snapshot.Close()
	_, err = io.Copy(out, response.Snapshot)
	return err
}

// Restore verifies a snapshot file's checksum, and creates etcd's files from it in a data directory that has none.
func Restore(snapshotFile, dataDir string) error {
	return snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
		SnapshotPath:        snapshotFile,
		OutputDataDir:       datadir.Etcd(dataDir),
		Name:                memberName,
		PeerURLs:            []string{peerURL},
		InitialCluster:      memberName + "=" + peerURL,
		InitialClusterToken: "etcd-cluster",
		RevisionBump:        revisionBump,
		MarkCompacted:       true,
	})
}
