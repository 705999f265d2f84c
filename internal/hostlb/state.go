package hostlb

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// State is the balancers of one data plane. Its owner is the engine's goroutine, on which
// the driver runs too. Only the owner may call its methods, or before Start, whoever made it.
type State[B Snapshot] struct {
	// Files saves state files. The engine retries what it could not save.
	Files *statefile.Tracker

	host  Host
	build func(Balancer) (B, error)
	// store is nil if the balancers are not saved, or if the driver saves them among its own files.
	store *Store

	// mu lets other goroutines read all. The owner locks it only to write.
	mu  sync.RWMutex
	all map[string]B
	// onPort has, by port, the IDs of the balancers that claim it on some address.
	onPort map[uint16]sets.Set[string]
	// deadlines has the earliest drain deadline of each balancer that has a drain.
	deadlines map[string]time.Time
	// wakeAt is when the engine's next tick is due.
	wakeAt   time.Time
	trouble  atomic.Pointer[Trouble]
	watchers verdictWatchers
}

// Trouble is what is wrong with the data plane as a whole.
type Trouble struct {
	// Failing is true while the driver fails every change.
	Failing bool
	// Message goes into the status of every balancer.
	Message string
}

// NewState returns a State with no balancers. build makes the driver's snapshot of a balancer.
func NewState[B Snapshot](host Host, files *statefile.Tracker, build func(Balancer) (B, error)) *State[B] {
	s := &State[B]{Files: files, host: host, build: build, all: map[string]B{}, onPort: map[uint16]sets.Set[string]{}, deadlines: map[string]time.Time{}}
	s.Report(Trouble{})
	return s
}

// All returns the balancers by ID. The caller must not change the map, and sees later calls of Put in it.
func (s *State[B]) All() map[string]B { return s.all }

// Put adds or replaces a balancer.
func (s *State[B]) Put(snapshot B) {
	b := snapshot.Base()
	s.moveClaims(b.ID, b.Spec.Listeners)
	delete(s.deadlines, b.ID)
	if deadline := b.Deadline(); !deadline.IsZero() {
		s.deadlines[b.ID] = deadline
		s.WakeAt(deadline)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all[b.ID] = snapshot
}

// Commit records a change that the data plane has made.
func (s *State[B]) Commit(c *Change[B]) {
	if !c.Deletes() {
		s.Put(c.Next)
		return
	}
	s.moveClaims(c.ID, nil)
	delete(s.deadlines, c.ID)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.all, c.ID)
}

// Park records why a balancer cannot listen, or with a nil reason that it can.
func (s *State[B]) Park(ctx context.Context, id string, reason error) error {
	b := *s.all[id].Base()
	if fmt.Sprint(reason) == fmt.Sprint(b.Parked) {
		return nil
	}
	if b.Parked = reason; reason != nil {
		klog.FromContext(ctx).Error(reason, "Leaving a balancer out until it can listen", "binding", klog.KRef(b.Namespace, b.Name))
	}
	return s.Build(b)
}

// Build has the driver make its snapshot of a balancer, and puts that in the state.
func (s *State[B]) Build(b Balancer) error {
	snapshot, err := s.build(b)
	if err == nil {
		s.Put(snapshot)
	}
	return err
}

// WakeAt has the engine call the driver's Tick no later than t.
func (s *State[B]) WakeAt(t time.Time) {
	if t.Before(s.wakeAt) {
		s.wakeAt = t
	}
}

// Report records the data plane's trouble. When that changes, Watch reports every balancer.
func (s *State[B]) Report(trouble Trouble) { s.trouble.Store(&trouble) }

// Change is a call of Ensure or Delete.
type Change[B Snapshot] struct {
	ID string
	// Request is nil for a call of Delete.
	Request *provider.Request
	// Next is what the balancer is to become. Prepare sets it, unless the change deletes.
	Next B

	// abandoned is closed if the caller has given up.
	abandoned <-chan struct{}
	err       error
	done      chan struct{}
}

// Deletes reports whether the change is a call of Delete.
func (c *Change[B]) Deletes() bool { return c.Request == nil }

// Finish makes the call return. A driver does so exactly once for each change, after Commit if it succeeded.
func (c *Change[B]) Finish(err error) {
	c.err = err
	close(c.done)
}

// Prepare works out c.Next from the balancer as it is now. If there is nothing
// for the driver to do, it finishes the change and returns false.
func (s *State[B]) Prepare(c *Change[B]) bool {
	var old *Balancer
	if b, ok := s.all[c.ID]; ok {
		old = b.Base()
	}
	var err error
	select {
	case <-c.abandoned:
		err = context.Canceled
	default:
		if !c.Deletes() {
			c.Next, err = s.build(s.host.Next(old, c.Request, time.Now()))
		}
	}
	if err != nil || old == nil && c.Deletes() {
		c.Finish(err)
		return false
	}
	return true
}
