package backup

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/cluster"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
)

// maxUnpackedBytes is above the size of any etcd database.
const maxUnpackedBytes = 16 << 30

// Restore fills a data directory from a backup. Nothing is touched unless the whole
// backup is good. Any previous CAs and etcd are moved to the directory aside.
func Restore(ctx context.Context, archive io.Reader, dataDir string) (aside string, err error) {
	release, err := datadir.Lock(dataDir)
	if err != nil {
		return "", fmt.Errorf("%w; stop the server first", err)
	}
	defer release()
	membership, err := leaveCluster(ctx, dataDir)
	if err != nil {
		return "", err
	}
	staging, err := os.MkdirTemp(dataDir, datadir.RestoreStaging)
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(staging)

	if err = unpack(archive, staging); err == nil {
		_, err = pki.Load(datadir.PKI(staging), pki.Serving)
	}
	if err == nil {
		err = embedded.Restore(filepath.Join(staging, snapshotName), staging)
	}
	if err != nil {
		return "", fmt.Errorf("not a usable backup: %w", err)
	}
	if membership != nil {
		if err := membership.AfterRestore().Write(staging); err != nil {
			return "", err
		}
	}
	if err := atomicfile.SyncDir(datadir.PKI(staging)); err != nil {
		return "", err
	}
	return swap(staging, dataDir)
}

// leaveCluster returns the directory's Membership, if it has one, provided that no other member runs.
func leaveCluster(ctx context.Context, dataDir string) (*datadir.Membership, error) {
	membership, err := datadir.ReadMembership(dataDir)
	if err != nil {
		return nil, fmt.Errorf("%w; if no other replica runs, delete that file and try again", err)
	}
	if membership == nil {
		return nil, nil
	}
	return membership, cluster.CheckOthersStopped(ctx, dataDir, membership)
}

func unpack(in io.Reader, dir string) error {
	compressed, err := gzip.NewReader(in)
	if err != nil {
		return err
	}
	if err := os.Mkdir(filepath.Join(dir, pkiName), 0o700); err != nil {
		return err
	}
	limited := io.LimitReader(compressed, maxUnpackedBytes)
	for archive := tar.NewReader(limited); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			// gzip verifies its checksum only when it is read to the end.
			_, err = io.Copy(io.Discard, limited)
			return err
		}
		if err != nil {
			return err
		}
		name := path.Clean(header.Name)
		if header.Typeflag == tar.TypeDir {
			continue
		}
		if header.Typeflag != tar.TypeReg || name != snapshotName && path.Dir(name) != pkiName {
			return fmt.Errorf("it has the unexpected entry %q", header.Name)
		}
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, archive)
		if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
			return err
		}
	}
}
