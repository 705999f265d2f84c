package backup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

type move struct{ from, to string }

// swap puts the staged keys and etcd in place, both or neither, and returns the folder that has the old ones.
func swap(staging, dataDir string) (string, error) {
	aside, err := os.MkdirTemp(dataDir, "before-restore-"+time.Now().UTC().Format("20060102T150405Z")+"-*")
	if err != nil {
		return "", err
	}
	var out, in []move
	for _, dir := range []func(string) string{datadir.PKI, datadir.Etcd} {
		if _, err := os.Lstat(dir(dataDir)); !errors.Is(err, fs.ErrNotExist) {
			out = append(out, move{dir(dataDir), dir(aside)})
		}
		in = append(in, move{dir(staging), dir(dataDir)})
	}
	// Both old directories move out before a new one moves in, so that not even
	// a crash leaves one server's keys with another's etcd.
	err = errors.Join(moveAll(slices.Concat(out, in)), atomicfile.SyncDir(aside), atomicfile.SyncDir(dataDir))
	// Remove succeeds only if aside is empty: there was nothing to keep, or the moves were undone.
	if os.Remove(aside) == nil {
		return "", err
	}
	if err != nil {
		return "", fmt.Errorf("%w; the former contents of the directory are in %s", err, aside)
	}
	return aside, nil
}

// moveAll undoes the earlier moves if one fails, as happens when it is a mount point.
func moveAll(moves []move) error {
	for i, next := range moves {
		if err := os.Rename(next.from, next.to); err != nil {
			for _, done := range slices.Backward(moves[:i]) {
				err = errors.Join(err, os.Rename(done.to, done.from))
			}
			return err
		}
	}
	return nil
}
