package bootstrap

// This file makes the balancers that are not adopted follow the manifest.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// applyTimeout bounds how long a data plane that hangs can hold up an adoption.
const applyTimeout = time.Minute

// Follow applies the manifest at path, and then each edit, until ctx ends. It looks once in each
// period. While the file is missing or has a mistake, the last good one stays in force.
func (p *Plane) Follow(ctx context.Context, path string, period time.Duration) {
	logger := klog.FromContext(ctx).WithValues("file", path)
	file := &editedFile{path: path}
	// pending is a manifest that is not wholly applied yet.
	var pending *Manifest
	var lastFailure string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if edited, err := file.poll(); err != nil {
			logger.Error(err, "Cannot use the --bootstrap file; its balancers stay as they are")
		} else if edited != nil {
			pending, lastFailure = edited, ""
			for _, b := range edited.Balancers {
				if p.ledger.Load().Entries[b.ID].Adopted {
					logger.Info("Ignoring an entry of the --bootstrap file, since a binding has adopted it", "binding", bindingName(b.Ref))
				}
			}
		}
		if pending == nil {
			return
		}
		if err := p.apply(ctx, pending); err == nil {
			logger.Info("Applied the --bootstrap file")
			pending = nil
		} else if ctx.Err() == nil && err.Error() != lastFailure {
			lastFailure = err.Error()
			logger.Error(err, "Cannot apply all of the --bootstrap file; will keep trying")
		}
	}, period)
}

// editedFile tells when a file has been edited.
type editedFile struct {
	path string
	// seen is from the last poll, and used from the last that returned something. Both are nil at first.
	seen, used *reading
}

// reading is a file's content, or why it cannot be read.
type reading struct {
	data []byte
	err  error
}

func (r *reading) equal(other *reading) bool {
	return other != nil && bytes.Equal(r.data, other.data) && fmt.Sprint(r.err) == fmt.Sprint(other.err)
}

// poll returns the manifest or what is wrong with it, or neither if there is nothing new. An edit
// counts once two polls agree, since the start of a file that is being written may be valid too.
func (f *editedFile) poll() (*Manifest, error) {
	now := &reading{}
	now.data, now.err = readFile(f.path)
	settled := f.seen == nil || now.equal(f.seen)
	if f.seen = now; !settled || now.equal(f.used) {
		return nil, nil
	}
	if f.used = now; now.err != nil {
		return nil, now.err
	}
	return parse(f.path, now.data)
}

// apply makes, changes and deletes the balancers that are not adopted.
func (p *Plane) apply(ctx context.Context, m *Manifest) error {
	ctx, cancel := context.WithTimeout(ctx, applyTimeout)
	defer cancel()
	p.changing.Lock()
	defer p.changing.Unlock()
	defer p.announce(ctx)

	wanted, unwanted := p.enter(ctx, m)
	// Deletions come first, since another binding may want their ports.
	deletions := each(unwanted, func(id string) error {
		return p.Provider.Delete(ctx, provider.Balancer{Ref: provider.Ref{ID: id}})
	})
	p.record(ctx, func(l *ledger) {
		for i, id := range unwanted {
			if deletions[i] == nil {
				delete(l.Entries, id)
			} else {
				deletions[i] = fmt.Errorf("delete %s: %w", l.Entries[id].Binding, deletions[i])
			}
		}
	})
	changes := each(wanted, func(b provider.Balancer) error { return p.ensureLocal(ctx, b) })
	return errors.Join(slices.Concat(deletions, changes)...)
}

// enter puts a manifest's bindings in the ledger. It returns the balancers that the manifest has a say
// over, and the IDs of those that have left it. A balancer that the ledger does not know is never among
// the latter: after damage to the ledger, it may be an adopted one.
func (p *Plane) enter(ctx context.Context, m *Manifest) (wanted []provider.Balancer, unwanted []string) {
	fromServer := sets.New[string]()
	refs, _ := p.Provider.List(ctx) // An engine lists from memory.
	for _, ref := range refs {
		if !protocol.IsBootstrapID(ref.ID) {
			fromServer.Insert(bindingName(ref))
		}
	}
	p.record(ctx, func(l *ledger) {
		l.Announce = m.Announce
		gone := sets.KeySet(l.Entries)
		for _, b := range m.Balancers {
			gone.Delete(b.ID)
			if l.Entries[b.ID].Adopted {
				continue
			}
			// A binding that was here before the entry keeps its balancer.
			e := entry{Binding: bindingName(b.Ref), Adopted: fromServer.Has(bindingName(b.Ref)) && p.Provider.Spec(b.ID) == nil}
			if l.Entries[b.ID] = e; !e.Adopted {
				wanted = append(wanted, b)
			}
		}
		unwanted = slices.DeleteFunc(slices.Sorted(maps.Keys(gone)), func(id string) bool { return l.Entries[id].Adopted })
	})
	return wanted, unwanted
}

func (p *Plane) ensureLocal(ctx context.Context, b provider.Balancer) error {
	status, err := p.Provider.Ensure(ctx, provider.Request{Balancer: b})
	if err != nil {
		return fmt.Errorf("%s: %w", bindingName(b.Ref), err)
	}
	// There is no binding whose status could say this.
	logger := klog.FromContext(ctx).WithValues("binding", bindingName(b.Ref))
	for _, skipped := range status.Skipped {
		logger.Info("A peer of the --bootstrap file gets no traffic", "peer", skipped.Name, "reason", skipped.Message)
	}
	return nil
}

// each makes all the calls at once, so that they share HAProxy's reloads. It returns an error or nil for each.
func each[T any](items []T, call func(T) error) []error {
	errs := make([]error, len(items))
	var calls wait.Group
	for i, item := range items {
		calls.Start(func() { errs[i] = call(item) })
	}
	calls.Wait()
	return errs
}
