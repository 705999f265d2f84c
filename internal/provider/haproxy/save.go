package haproxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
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
	// The copy is not always synced, so a loss of power may have damaged it. The next save replaces it.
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

// save brings the files up to date after a change to some balancers that needed no reload.
func (d *driver) save(ctx context.Context, changed balancers) {
	// Only a whole save can use memory in place of a full disk, or make up for an earlier failure.
	if d.rebuilding || d.unsaved || len(d.dir.overflowed) > 0 || d.patchFiles(changed) != nil {
		d.saveAll(ctx)
	}
}

func (d *driver) patchFiles(changed balancers) error {
	err := d.dir.writeIncludes(changed)
	// Before the configuration, so that a new server is never in that alone.
	if err == nil && (d.healthUnsaved || len(changed.withChecks()) > 0) {
		err = d.saveHealth()
	}
	if err = cmp.Or(err, d.dir.overflowError()); err != nil {
		return err
	}
	if d.patcher == nil {
		d.patcher = newPatcher(d.dir, d.state.All())
	}
	return d.patcher.save(changed)
}

// saveAll writes the files whole. A failure stops nothing: it shows in
// the status, and the engine retries the save until it succeeds.
func (d *driver) saveAll(ctx context.Context) {
	if d.rebuilding {
		// After a restart, the balancers that are known so far would be mistaken for all of them.
		return
	}
	d.dropPatcher()
	d.state.Files.Save(ctx, d.dir.root, func() error {
		err := d.writeFiles()
		d.unsaved = err != nil
		return err
	})
}

func (d *driver) writeFiles() error {
	all := balancers(d.state.All())
	encoded := encodeState(all)
	err := errors.Join(
		d.dir.writeIncludes(all),
		// Before the configuration, as in patchFiles.
		d.saveHealth(),
		d.dir.write(configFile, all.render()),
		d.dir.write(copyFile, encoded),
		d.dir.writeDurably(stateFile, encoded),
		d.process.restorePIDFile(),
		d.dir.prune(all))
	return cmp.Or(err, d.dir.overflowError())
}
