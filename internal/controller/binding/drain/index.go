package drain

import (
	"iter"
	"maps"
	"slices"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
)

// Index finds the balancers that a drain must wait for, without looking at unrelated ones.
// A Tracker that has been added keeps its own entries up to date.
type Index struct {
	// byPeer has, for each peer, the trackers that have it in serving or stoppedAt.
	byPeer membership.Index[cache.ObjectName, *Tracker]
	// inherited has, for each namespace, the trackers that may also delay peers that they do not know by name.
	inherited membership.Index[string, *Tracker]
}

// NewIndex returns an empty index.
func NewIndex() *Index {
	return &Index{membership.Index[cache.ObjectName, *Tracker]{}, membership.Index[string, *Tracker]{}}
}

// Add takes a tracker that is fresh from NewTracker. The tracker must not be copied afterwards.
func (x *Index) Add(t *Tracker) {
	t.index = x
	t.indexInherited()
}

// Remove is for a tracker whose binding is gone.
func (x *Index) Remove(t *Tracker) {
	t.NoBalancer()
	t.index = nil
}

// Unfinished yields each binding whose part in a drain is not over. now must not go back between calls.
func (x *Index) Unfinished(d *Drain, now time.Time) iter.Seq2[cache.ObjectName, Progress] {
	return func(yield func(cache.ObjectName, Progress) bool) {
		visit := func(t *Tracker) (more bool) {
			p := t.ProgressOf(d)
			return p.Over(now) || yield(t.binding, p)
		}
		byName := x.byPeer[cache.MetaObjectToName(d.peer)]
		for t := range byName {
			if !visit(t) {
				return
			}
		}
		for t := range x.inherited[d.peer.Namespace] {
			if !t.firstApplied.IsZero() && !now.Before(t.firstApplied.Add(t.timeout)) {
				// All connections from before this term have timed out. Applied adds it again, since a plan can raise the timeout.
				x.inherited.Remove(d.peer.Namespace, t)
			} else if !byName.Has(t) && !visit(t) {
				return
			}
		}
	}
}

func (t *Tracker) indexInherited() {
	if t.index != nil && t.inherited {
		t.index.inherited.Add(t.binding.Namespace, t)
	}
}

func (t *Tracker) indexPeer(name string) {
	if t.index != nil {
		t.index.byPeer.Add(cache.NewObjectName(t.binding.Namespace, name), t)
	}
}

func (t *Tracker) unindexPeer(name string) {
	if t.index != nil {
		t.index.byPeer.Remove(cache.NewObjectName(t.binding.Namespace, name), t)
	}
}

func (t *Tracker) unindexAll() {
	if t.index == nil {
		return
	}
	t.index.inherited.Remove(t.binding.Namespace, t)
	for _, name := range slices.AppendSeq(slices.Clip(t.serving), maps.Keys(t.stoppedAt)) {
		t.unindexPeer(name)
	}
}
