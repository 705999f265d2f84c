package haproxy

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// The contents of the state directory. The other files are generated from the state file, or else from its copy.
const (
	stateFile     = "state.json"
	copyFile      = "state.copy.json"
	lockFile      = "provider.lock"
	configFile    = "haproxy.cfg"
	candidateFile = "candidate.cfg"
	healthFile    = "health.state"
	includeDir    = "include"
	pidFile       = "haproxy.pid"
	aliveFile     = "haproxy.lock"
	startLogFile  = "start.log"
	masterSocket  = "master.sock"
	runtimeSocket = "runtime.sock"
)

// maxSocketPath is the longest path that fits a Unix socket address on every system.
const maxSocketPath = 103

// directory is the locked state directory.
type directory struct {
	root   string
	handle *os.File
	lock   *flock.Flock
	// overflowed has the path in memory of each file that did not fit on the disk, by name.
	overflowed map[string]string
}

func openDirectory(path string) (*directory, error) {
	root, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Join(root, includeDir), 0o700); err != nil {
		return nil, fmt.Errorf("create the state directory: %w", err)
	}
	d := &directory{root: root, lock: flock.New(filepath.Join(root, lockFile)), overflowed: map[string]string{}}
	if locked, err := d.lock.TryLock(); err != nil {
		return nil, fmt.Errorf("lock the state directory: %w", err)
	} else if !locked {
		return nil, fmt.Errorf("the state directory %s is in use by another haproxy provider", root)
	}
	if err := errors.Join(atomicfile.Sweep(root), d.adoptOverflow()); err != nil {
		return nil, errors.Join(err, d.lock.Unlock())
	}
	if d.handle, err = os.Open(root); err != nil {
		return nil, errors.Join(err, d.lock.Unlock())
	}
	return d, nil
}

func (d *directory) close() error { return errors.Join(d.handle.Close(), d.lock.Unlock()) }

func (d *directory) path(name string) string { return filepath.Join(d.root, name) }

// socket returns a path to dial. If the real one is too long, it goes through /proc/self/fd on Linux.
func (d *directory) socket(name string) socket {
	if path := d.path(name); len(path) <= maxSocketPath {
		return socket(path)
	}
	return socket(fmt.Sprintf("/proc/self/fd/%d/%s", d.handle.Fd(), name))
}

// write replaces a file atomically, unless it has that content already. It does not
// wait for the disk, and if that is full the file overflows into memory.
func (d *directory) write(name string, content []byte) error {
	same := d.has(name, content)
	if same && d.overflowed[name] == "" {
		return nil
	}
	err := d.replace(name, func(temporary string) error { return os.WriteFile(temporary, content, 0o600) })
	switch {
	case !isDiskFull(err):
		return err
	case same:
		return nil
	}
	if overflowErr := d.overflow(name, content); overflowErr != nil {
		return fmt.Errorf("%w; nor can the file be kept in memory: %w", err, overflowErr)
	}
	return nil
}

// writeDurably is like write, but waits for the disk, and fails if that is full.
func (d *directory) writeDurably(name string, content []byte) error {
	if d.has(name, content) {
		return nil
	}
	return atomicfile.Write(d.path(name), content, 0o600)
}

// has reports whether a file has this content. It does not read one of another size, which may be megabytes.
func (d *directory) has(name string, content []byte) bool {
	if info, err := os.Stat(d.path(name)); err != nil || info.Size() != int64(len(content)) {
		return false
	}
	old, err := os.ReadFile(d.path(name))
	return err == nil && bytes.Equal(old, content)
}

// replace calls create to make a temporary file or link, and renames that to name.
func (d *directory) replace(name string, create func(temporary string) error) error {
	temporary := d.path(name) + ".new"
	_ = os.Remove(temporary)
	err := create(temporary)
	if err == nil {
		err = os.Rename(temporary, d.path(name))
	}
	if err != nil {
		_ = os.Remove(temporary)
		return err
	}
	d.dropOverflow(name)
	return nil
}

func (d *directory) remove(name string) error {
	if err := os.Remove(d.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	d.dropOverflow(name)
	return nil
}

func (d *directory) writeIncludes(some balancers) error {
	for _, b := range some {
		for name, content := range b.includes() {
			if err := d.write(name, content); err != nil {
				return err
			}
		}
	}
	return nil
}

// writeConfig writes a whole configuration under the given name, after the files that it refers to.
func (d *directory) writeConfig(name string, all balancers) error {
	if err := d.writeIncludes(all); err != nil {
		return err
	}
	return d.write(name, all.render())
}

// prune removes the included files that no balancer refers to, and the last candidate.
func (d *directory) prune(all balancers) error {
	used := map[string]bool{}
	for _, b := range all {
		for name := range b.includes() {
			used[filepath.Base(name)] = true
		}
	}
	entries, err := os.ReadDir(d.path(includeDir))
	for _, entry := range entries {
		if !used[entry.Name()] {
			err = errors.Join(err, d.remove(filepath.Join(includeDir, entry.Name())))
		}
	}
	return errors.Join(err, d.remove(candidateFile))
}
