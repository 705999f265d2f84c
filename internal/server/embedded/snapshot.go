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
)

// revisionBump puts a restored store ahead of every resourceVersion that a client
// may remember, so that watchers list again and do not wait for the past.
const revisionBump = 1_000_000_000

// Snapshot writes a snapshot of the etcd in a data directory, which it starts if no server has.
func Snapshot(ctx context.Context, dataDir string, out io.Writer) error {
	release, err := Lock(dataDir)
	if err == nil {
		defer release()
		etcd, err := Start(ctx, dataDir)
		if err != nil {
			return err
		}
		defer etcd.Close()
	} else if !errors.Is(err, ErrLocked) {
		return err
	}

	dial := func(ctx context.Context, _ string) (net.Conn, error) { return dialSocket(ctx, dataDir) }
	// Tried once by itself, since the client would wait for it for ever.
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

// Restore makes the etcd of a data directory that has none from a snapshot file, whose checksum it verifies.
func Restore(snapshotFile, dataDir string) error {
	return snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
		SnapshotPath:        snapshotFile,
		OutputDataDir:       Dir(dataDir),
		Name:                memberName,
		PeerURLs:            []string{peerURL},
		InitialCluster:      memberName + "=" + peerURL,
		InitialClusterToken: "etcd-cluster",
		RevisionBump:        revisionBump,
		MarkCompacted:       true,
	})
}

func dialSocket(ctx context.Context, dataDir string) (net.Conn, error) {
	path := socketLink(dataDir)
	// The link's own path may be too long to dial.
	if target, err := os.Readlink(path); err == nil {
		path = target
	}
	return new(net.Dialer).DialContext(ctx, "unix", path)
}
