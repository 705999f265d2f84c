package integration

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/backup"
)

func FuzzARefusedBackupLeavesNoFile(f *testing.F) {
	for _, name := range []string{"etcd.db", "pki/serving-ca.crt", "../../outside", "pki/../../../outside", "/pki/x", "pki/a/b"} {
		f.Add(name, []byte("content"))
	}
	f.Fuzz(func(t *testing.T, name string, content []byte) {
		var file bytes.Buffer
		compressed := gzip.NewWriter(&file)
		archive := tar.NewWriter(compressed)
		if archive.WriteHeader(&tar.Header{Name: name, Typeflag: tar.TypeReg, Size: int64(len(content))}) != nil {
			return
		}
		_, err := archive.Write(content)
		must(t, errors.Join(err, archive.Close(), compressed.Close()))

		root := t.TempDir()
		_, err = backup.Restore(t.Context(), &file, filepath.Join(root, "data"))
		wantError(t, err, nil, "not a usable backup")
		var left []string
		must(t, filepath.WalkDir(root, func(_ string, entry fs.DirEntry, err error) error {
			left = append(left, entry.Name())
			return err
		}))
		if !slices.Equal(left[1:], []string{"data", "lock"}) {
			t.Errorf("the entry %q left %v", name, left[1:])
		}
	})
}
