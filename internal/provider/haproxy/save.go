package haproxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"k8s.io/klog/v2"
)

// restore reads the balancers from the state file or its copy, whichever is newer.
// If the state file is lost, a rebuild begins.
func (d *driver) restore(ctx context.Context) error {
	if err := d.state.Files.FindDamaged(d.dir.root); err != nil {
		return err
	}
	all, savedAt, err := d.dir.readState(stateFile)
	if err := d.state.Files.SetAsideIfDamaged(ctx, d.dir.path(stateFile), err); err != nil {
		return fmt.Errorf("read %s: %w", d.dir.path(stateFile), err)
	}
	d.rebuilding = err != nil
	// The copy is not synced, so a loss of power may have damaged it. The next save replaces it.
	if copied, copiedAt, err := d.dir.readState(copyFile); err == nil && !copiedAt.Before(savedAt) && !d.dir.wasRolledBack() {
		all = copied
		if d.rebuilding {
			klog.FromContext(ctx).Info("Restoring the balancers from the copy of the state", "file", d.dir.path(copyFile))
		}
	}
	for _, b := range all {
		d.state.Put(b)
	}
	return nil
}

// wasRolledBack reports whether the first release wrote the configuration, which then lacks
// keepOldWorkers. That release does not update the copy, so the copy may name removed peers.
func (d *directory) wasRolledBack() bool {
	config, _ := os.ReadFile(d.path(configFile))
	return bytes.Contains(config, []byte(runtimeSocket)) && !bytes.Contains(config, []byte(keepOldWorkers))
}

// readState returns no balancers and the zero time along with an error.
func (d *directory) readState(name string) (all balancers, savedAt time.Time, err error) {
	info, statErr := os.Stat(d.path(name))
	content, err := os.ReadFile(d.path(name))
	if err = cmp.Or(statErr, err); err == nil {
		all, err = decodeState(content)
	}
	if err != nil {
		return balancers{}, time.Time{}, err
	}
	return all, info.ModTime(), nil
}

// save brings the files up to date after a change to some balancers. A failure stops
// nothing: it shows in the status, and the engine retries the save until it succeeds.
func (d *driver) save(ctx context.Context, changed balancers) {
	if d.rebuilding {
		// After a restart, the balancers that are known so far would be mistaken for all of them.
		return
	}
	d.state.Files.Save(ctx, d.dir.root, func() error {
		if d.unsaved {
			changed = d.state.All()
		}
		err := d.writeFiles(changed)
		d.unsaved = err != nil
		return err
	})
}

func (d *driver) saveAll(ctx context.Context) { d.save(ctx, d.state.All()) }

func (d *driver) writeFiles(changed balancers) error {
	all := balancers(d.state.All())
	d.layout.update(all)
	d.encoded, d.rendered = appendState(d.encoded[:0], d.layout.sorted), all.appendConfig(d.rendered[:0], d.layout)
	err := errors.Join(
		d.dir.writeIncludes(changed),
		// Before the configuration, so that a new server is never in that alone.
		d.saveHealth(),
		d.dir.write(configFile, d.rendered),
		d.dir.write(copyFile, d.encoded),
		d.dir.writeDurably(stateFile, d.encoded))
	// Skip the tidying after a change to only some balancers, which leaves no unused file and should be quick.
	if len(changed) == len(all) || len(d.dir.overflowed) > 0 {
		err = errors.Join(err, d.process.restorePIDFile(), d.dir.prune(all))
	}
	if err == nil && len(d.dir.overflowed) > 0 {
		return syscall.ENOSPC
	}
	return err
}
