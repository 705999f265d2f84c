package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

// Recover makes a stopped replica a cluster of one, by restoring a backup of its own data. Like
// Restore, it returns the directory that has the former contents.
func Recover(ctx context.Context, dataDir string) (aside string, err error) {
	release, err := datadir.Lock(dataDir)
	if err != nil {
		return "", fmt.Errorf("%w; stop the server first", err)
	}
	membership, err := leaveCluster(ctx, dataDir)
	release()
	switch {
	case err != nil:
		return "", err
	case membership == nil:
		return "", fmt.Errorf("the server in %s has never had other replicas, so it has no quorum to recover", dataDir)
	case membership.State != datadir.Voter:
		return "", fmt.Errorf("the replica %s was removed or has not finished joining, so its data is not the cluster's; recover another replica, or to use this data anyway, back it up and restore that", membership.Name)
	}
	archive, err := os.CreateTemp(dataDir, ".recover-*")
	if err != nil {
		return "", err
	}
	defer os.Remove(archive.Name())
	defer archive.Close()
	err = Write(ctx, dataDir, archive)
	if _, seekErr := archive.Seek(0, io.SeekStart); err != nil || seekErr != nil {
		return "", errors.Join(err, seekErr)
	}
	return Restore(ctx, archive, dataDir)
}
