// Package patchfile changes a part of a large file at the cost of that part. As with
// package atomicfile, a reader or a crash sees either the old content or the new.
//
// A file has a spare, which is the file as it was before the last save. A save writes the blocks
// that the spare lacks, syncs it, and has the two trade names. The file in use is never written to.
package patchfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// spareSuffix ends the name of a spare. Only the File that wrote a spare relies on its content.
const spareSuffix = ".spare"

// File keeps a Text on disk. Several files may share one.
type File struct {
	path           string
	text           *Text
	current, spare version
}

// version is what was left in a file. The zero value stands for unknown content.
type version struct {
	revision int
	info     fs.FileInfo
}

// isAt reports whether the file is at path, and nobody else has changed it.
func (v version) isAt(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && v.info != nil && os.SameFile(info, v.info) &&
		info.Size() == v.info.Size() && info.Mode() == v.info.Mode() && info.ModTime().Equal(v.info.ModTime())
}

// New returns a File that only its owner can read. Its first two saves write the text whole.
func New(path string, text *Text) *File { return &File{path: path, text: text} }

// Save brings files of one directory up to date, in order and durably.
func Save(files ...*File) (err error) {
	var dir string
	for _, f := range files {
		if err == nil && (f.current.revision != f.text.revision || !f.current.isAt(f.path)) {
			dir, err = filepath.Dir(f.path), f.update()
		}
	}
	if err == nil && dir != "" {
		err = atomicfile.SyncDir(dir)
	}
	if err != nil {
		// After a loss of power a spare might be the file in use again, so it must not be written to.
		for _, f := range files {
			f.current, f.spare = version{}, version{}
		}
	}
	return err
}

// RemoveSpare frees the space of the spare that an earlier File left beside path. No new File reuses it.
func RemoveSpare(path string) { _ = os.Remove(path + spareSuffix) }

func (f *File) update() error {
	sparePath := f.path + spareSuffix
	written, err := f.writeSpare(sparePath)
	if err == nil && exchange(sparePath, f.path) != nil {
		// The file is missing, or this system cannot exchange names. The next save makes a new spare.
		err = os.Rename(sparePath, f.path)
	}
	if err != nil {
		_ = os.Remove(sparePath)
		return err
	}
	f.current, f.spare = written, f.current
	return nil
}

func (f *File) writeSpare(path string) (version, error) {
	file, revision, err := f.openSpare(path)
	if err != nil {
		return version{}, err
	}
	for offset, blocks := range f.text.changesSince(revision) {
		if _, err := file.WriteAt(blocks, int64(offset)); err != nil {
			return version{}, errors.Join(err, file.Close())
		}
	}
	info, err := file.Stat()
	return version{f.text.revision, info}, errors.Join(err, syncData(file), file.Close())
}

// openSpare returns the spare and its revision. If it cannot be reused, an empty one takes its place.
func (f *File) openSpare(path string) (file *os.File, revision int, err error) {
	if f.spare.isAt(path) {
		if file, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
			// Whoever opened it while it was in use may still be reading.
			if reserve(file) {
				return file, f.spare.revision, nil
			}
			_ = file.Close()
		}
	}
	_ = os.Remove(path)
	file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	return file, 0, err
}
