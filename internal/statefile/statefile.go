// Package statefile keeps a balancer host working when its state files cannot be
// saved or read. Traffic matters more than the files, so such trouble goes
// into the log and the bindings' status, and fails no call.
package statefile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// damagedMarker is in the name of a file that was set aside: NAME.damaged-TIME.
const damagedMarker = ".damaged-"

// Tracker knows which state files are unsaved or damaged. The zero value is ready for use.
type Tracker struct {
	// saving keeps a retry from overwriting newer content. Only Retry locks it exclusively.
	saving sync.RWMutex

	mu       sync.Mutex
	unsaved  map[string]failedSave
	damaged  []string
	revision int
}

type failedSave struct {
	save func() error
	err  error
}

// Save calls save. If that fails, Retry calls it again until it succeeds or a
// later Save for the same path replaces it. Calls for one path must not overlap.
func (t *Tracker) Save(ctx context.Context, path string, save func() error) {
	t.saving.RLock()
	defer t.saving.RUnlock()
	t.try(ctx, path, save)
}

// Write is Save for a durable write of one file.
func (t *Tracker) Write(ctx context.Context, path string, content []byte) {
	t.Save(ctx, path, func() error { return atomicfile.Update(path, content, 0o600) })
}

// Remove deletes a file durably, and ends the retries of a failed save of it.
func (t *Tracker) Remove(ctx context.Context, path string) error {
	t.Save(ctx, path, func() error { return nil })
	return atomicfile.Remove(path)
}

// Retry repeats each save that has failed.
func (t *Tracker) Retry(ctx context.Context) {
	t.mu.Lock()
	paths := slices.Collect(maps.Keys(t.unsaved))
	t.mu.Unlock()
	for _, path := range paths {
		t.saving.Lock()
		t.mu.Lock()
		failed, unsaved := t.unsaved[path]
		t.mu.Unlock()
		if unsaved {
			t.try(ctx, path, failed.save)
		}
		t.saving.Unlock()
	}
}

func (t *Tracker) try(ctx context.Context, path string, save func() error) {
	err := save()
	t.mu.Lock()
	defer t.mu.Unlock()
	wasFailing := len(t.unsaved) > 0
	if delete(t.unsaved, path); err != nil {
		if t.unsaved == nil {
			t.unsaved = map[string]failedSave{}
		}
		t.unsaved[path] = failedSave{save: save, err: err}
	}
	switch failing := len(t.unsaved) > 0; {
	case failing == wasFailing:
		return
	case failing:
		klog.FromContext(ctx).Error(err, "Cannot save the state; changes still take effect, and will be saved when possible", "path", path)
	default:
		klog.FromContext(ctx).Info("The state is saved again")
	}
	t.revision++
}

// SetAsideIfDamaged handles the error, if any, from reading a file. It renames a damaged file, so that
// a new one can take its place. It returns the error only if the file is intact and yet cannot
// be read: a later release wrote it, or permission is denied. A missing file is no error.
func (t *Tracker) SetAsideIfDamaged(ctx context.Context, path string, cause error) error {
	if cause == nil || errors.Is(cause, fs.ErrNotExist) {
		return nil
	}
	if errors.Is(cause, errLaterVersion) || errors.Is(cause, fs.ErrPermission) {
		return cause
	}
	aside := path + damagedMarker + time.Now().UTC().Format("20060102T150405.000Z")
	if err := os.Rename(path, aside); err != nil {
		klog.FromContext(ctx).Error(errors.Join(cause, err), "A state file is damaged and cannot be set aside; going on without it", "file", path)
		return nil
	}
	klog.FromContext(ctx).Error(cause, "Set a damaged state file aside; going on without it", "file", aside)
	t.addDamaged(aside)
	return nil
}

// FindDamaged takes note of the files in a directory that an earlier process set aside.
func (t *Tracker) FindDamaged(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if strings.Contains(entry.Name(), damagedMarker) {
			t.addDamaged(filepath.Join(dir, entry.Name()))
		}
	}
	return err
}

func (t *Tracker) addDamaged(path string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.damaged = append(t.damaged, path)
	t.revision++
}

// Poll forgets the damaged files that the operator has removed, and returns a
// revision that grows whenever a problem begins or ends.
func (t *Tracker) Poll() (revision int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	before := len(t.damaged)
	t.damaged = slices.DeleteFunc(t.damaged, func(path string) bool {
		_, err := os.Lstat(path)
		return errors.Is(err, fs.ErrNotExist)
	})
	if len(t.damaged) != before {
		t.revision++
	}
	return t.revision
}

// Problems describes the trouble for a binding's status, or returns "".
func (t *Tracker) Problems() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	var unsaved, damaged string
	if len(t.unsaved) > 0 {
		cause := t.unsaved[slices.Min(slices.Collect(maps.Keys(t.unsaved)))].err
		// The full text names a temporary file, and would change the status at every try.
		if errno, ok := errors.AsType[syscall.Errno](cause); ok {
			cause = errno
		}
		unsaved = fmt.Sprintf("the state cannot be saved (%v), so a reboot would lose recent changes until the server sends them again", cause)
	}
	if len(t.damaged) > 0 {
		// One name is enough to find the others by.
		damaged = fmt.Sprintf("damaged state was set aside as %s", t.damaged[0])
		if more := len(t.damaged) - 1; more > 0 {
			damaged += fmt.Sprintf(" and %d more", more)
		}
		damaged += "; check the disk, and remove what was set aside to clear this"
	}
	return Join(unsaved, damaged)
}

// Join makes one status message of those that are not empty.
func Join(messages ...string) string {
	return strings.Join(slices.DeleteFunc(messages, func(m string) bool { return m == "" }), "; ")
}
