package haproxy

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// HAProxy reloads only from files. When the disk is full, a file therefore goes into
// shared memory, and the state directory gets a symbolic link, which takes no data block.
const (
	overflowDir    = "/dev/shm"
	overflowPrefix = "peer-haproxy-"
)

func isDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// overflow puts a file into memory in place of the disk.
func (d *directory) overflow(name string, content []byte) error {
	file, err := os.CreateTemp(overflowDir, overflowPrefix)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Close()); err == nil {
		err = d.replace(name, func(temporary string) error { return os.Symlink(file.Name(), temporary) })
	}
	if err != nil {
		_ = os.Remove(file.Name())
		return err
	}
	d.overflowed[name] = file.Name()
	return nil
}

// overflowError returns an error while any file is in memory.
func (d *directory) overflowError() error {
	if len(d.overflowed) > 0 {
		return syscall.ENOSPC
	}
	return nil
}

// dropOverflow frees the memory behind a file that has been replaced or removed.
func (d *directory) dropOverflow(name string) {
	if target, ok := d.overflowed[name]; ok {
		_ = os.Remove(target)
		delete(d.overflowed, name)
	}
}

// adoptOverflow takes over the files that an earlier process left in memory.
func (d *directory) adoptOverflow() error {
	for _, subdir := range []string{".", includeDir} {
		entries, err := os.ReadDir(d.path(subdir))
		if err != nil {
			return err
		}
		for _, entry := range entries {
			name := filepath.Join(subdir, entry.Name())
			target, err := os.Readlink(d.path(name))
			if err != nil || !strings.HasPrefix(target, filepath.Join(overflowDir, overflowPrefix)) {
				continue
			}
			// A reboot empties the memory, and after it any user can make a file of that name.
			if info, err := os.Lstat(target); err == nil && isOwn(info) {
				d.overflowed[name] = target
			} else if err := os.Remove(d.path(name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func isOwn(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && info.Mode().IsRegular() && int(stat.Uid) == os.Geteuid()
}
