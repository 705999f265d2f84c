package backup

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
)

// maxUnpackedBytes is more than etcd can hold.
const maxUnpackedBytes = 16 << 30

// Restore fills a data directory from a backup. Nothing is touched unless the whole
// backup is good. What the directory held is moved to the folder returned, if anything.
func Restore(archive io.Reader, dataDir string) (aside string, err error) {
	release, err := embedded.Lock(dataDir)
	if err != nil {
		return "", fmt.Errorf("%w; stop the server first", err)
	}
	defer release()
	staging, err := os.MkdirTemp(dataDir, ".restore-*")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(staging)

	if err := unpack(archive, staging); err != nil {
		return "", fmt.Errorf("not a usable backup: %w", err)
	}
	if _, err := pki.Load(pki.Dir(staging), pki.Serving); err != nil {
		return "", fmt.Errorf("not a usable backup: %w", err)
	}
	if err := embedded.Restore(filepath.Join(staging, snapshotName), staging); err != nil {
		return "", fmt.Errorf("not a usable backup: %w", err)
	}
	if err := atomicfile.SyncDir(pki.Dir(staging)); err != nil {
		return "", err
	}
	return swap(staging, dataDir)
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
			// gzip checks its sum only at its own end.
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
