// Package backup saves a data directory to one file and restores it.
//
// The file is a gzipped tar of etcd.db, which is an ordinary etcd snapshot, and the
// files of pki/, which has the CAs and a standalone server's cluster name.
package backup

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
)

const (
	snapshotName = "etcd.db"
	pkiName      = "pki"
)

// Write saves a data directory to out. The server may be running or stopped.
func Write(ctx context.Context, dataDir string, out io.Writer) error {
	if _, err := os.Stat(datadir.Etcd(dataDir)); err != nil {
		return fmt.Errorf("%s has no embedded etcd; an external one is backed up with its own tools: %w", dataDir, err)
	}
	// A tar header needs the size first, so the snapshot goes to a file. In a container,
	// the data directory is the only writable place.
	snapshot, err := os.CreateTemp(dataDir, ".snapshot-*")
	if err != nil {
		return err
	}
	defer os.Remove(snapshot.Name())
	if err := errors.Join(embedded.Snapshot(ctx, dataDir, snapshot), snapshot.Close()); err != nil {
		return err
	}

	compressed := gzip.NewWriter(out)
	archive := tar.NewWriter(compressed)
	if err := add(archive, snapshotName, snapshot.Name()); err != nil {
		return err
	}
	files, err := os.ReadDir(datadir.PKI(dataDir))
	if err != nil {
		return err
	}
	for _, file := range files {
		// A backup belongs to no one replica, so it leaves the membership out.
		if !file.IsDir() && !strings.HasPrefix(file.Name(), ".") && file.Name() != filepath.Base(datadir.MembershipFile(dataDir)) {
			if err := add(archive, pkiName+"/"+file.Name(), filepath.Join(datadir.PKI(dataDir), file.Name())); err != nil {
				return err
			}
		}
	}
	return errors.Join(archive.Close(), compressed.Close())
}

func add(archive *tar.Writer, name, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o600, Size: info.Size(), ModTime: time.Now()}); err != nil {
		return err
	}
	_, err = io.Copy(archive, file)
	return err
}
