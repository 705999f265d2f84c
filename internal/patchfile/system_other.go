//go:build !linux

package patchfile

import (
	"errors"
	"os"
)

// On other systems no spare is kept, so each save writes the whole file.

func exchange(_, _ string) error { return errors.ErrUnsupported }

func reserve(*os.File) bool { return false }

func syncData(file *os.File) error { return file.Sync() }
