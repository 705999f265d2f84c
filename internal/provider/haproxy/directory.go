package haproxy

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// The contents of the state directory. Only the state file cannot be made anew.
const (
	stateFile     = "state.json"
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

// maxSocketPath is the longest path that a Unix socket address holds on every system.
const maxSocketPath = 103

// directory is the locked state directory.
type directory struct {
	root   string
	handle *os.File
	lock   *flock.Flock
}

func openDirectory(path string) (*directory, error) {
	root, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Join(root, includeDir), 0o700); err != nil {
		return nil, fmt.Errorf("create the state directory: %w", err)
	}
	d := &directory{root: root, lock: flock.New(filepath.Join(root, lockFile))}
	if locked, err := d.lock.TryLock(); err != nil {
		return nil, fmt.Errorf("lock the state directory: %w", err)
	} else if !locked {
		return nil, fmt.Errorf("the state directory %s is in use by another haproxy provider", root)
	}
	if err := atomicfile.Sweep(root); err != nil {
		return nil, errors.Join(err, d.lock.Unlock())
	}
	if d.handle, err = os.Open(root); err != nil {
		return nil, errors.Join(err, d.lock.Unlock())
	}
	return d, nil
}

func (d *directory) close() error { return errors.Join(d.handle.Close(), d.lock.Unlock()) }

func (d *directory) path(name string) string { return filepath.Join(d.root, name) }

// socket returns a path to dial. Linux offers a short one however deep the directory lies.
func (d *directory) socket(name string) socket {
	if path := d.path(name); len(path) <= maxSocketPath {
		return socket(path)
	}
	return socket(fmt.Sprintf("/proc/self/fd/%d/%s", d.handle.Fd(), name))
}

// write replaces a file atomically, unless it has that content already. It does not wait for the disk.
func (d *directory) write(name string, content []byte) error {
	path := d.path(name)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return nil
	}
	temporary := path + ".new"
	if err := os.WriteFile(temporary, content, 0o600); err != nil {
		_ = os.Remove(temporary)
		return err
	}
	return os.Rename(temporary, path)
}

// writeDurably is write for a file that has to survive a loss of power.
func (d *directory) writeDurably(name string, content []byte) error {
	return atomicfile.Update(d.path(name), content, 0o600)
}

func (d *directory) writeIncludes(b *balancer) error {
	for name, content := range b.includes() {
		if err := d.write(name, content); err != nil {
			return err
		}
	}
	return nil
}

// writeConfig writes a whole configuration under the given name, after the files that it refers to.
func (d *directory) writeConfig(name string, all balancers) error {
	for _, b := range all {
		if err := d.writeIncludes(b); err != nil {
			return err
		}
	}
	return d.write(name, all.render())
}

// prune removes the included files that no balancer refers to.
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
			err = errors.Join(err, os.Remove(filepath.Join(d.root, includeDir, entry.Name())))
		}
	}
	return err
}
