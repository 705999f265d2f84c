package haproxy

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// tickPeriod is how late a drain can end, or a dead HAProxy be noticed.
const tickPeriod = 100 * time.Millisecond

// change is a call of Ensure, or of Delete if request is nil.
type change struct {
	id        string
	request   *provider.Request
	abandoned <-chan struct{}
	// next is what the balancer is to become, or nil if it is to go.
	next *balancer

	status provider.Status
	err    error
	done   chan struct{}
}

func (c *change) finish(err error) {
	if c.err = err; err == nil && c.next != nil {
		c.status = c.next.status()
	}
	close(c.done)
}

// query is a call of Connected.
type query struct {
	id       string
	backends map[string]bool
	err      error
	done     chan struct{}
}

// engine owns HAProxy and its directory. Apart from the channels, the atomic fields
// and files, only the goroutine in run may use it.
type engine struct {
	host    hostlb.Host
	dir     *directory
	process *process

	changes   chan *change
	queries   chan *query
	published atomic.Pointer[balancers]
	// killed tells that a frozen worker has been killed.
	killed chan struct{}

	files statefile.Tracker
	// saveAt, unless it is zero, is when to try again to save the files.
	saveAt time.Time
	// rebuilding is set while a reload could drop a balancer that a lost state file had.
	rebuilding bool
	unknown    atomic.Pointer[unknownBalancers]

	waiting    reloadQueue
	oldWorkers oldWorkers
	// worker is the process that was last brought up to date, or 0 if that is not certain.
	worker int

	// stale is set while HAProxy or the files may differ from the balancers.
	stale bool
	// failure is why the last repair failed. The next one is not before retryAt.
	failure error
	// failing tells other goroutines that there is one.
	failing   atomic.Bool
	retryAt   time.Time
	inspectAt time.Time

	// unswept holds the balancers left in this round of sweeps. The next is not before sweepAfter.
	unswept    []string
	sweepAfter time.Time
}

func newEngine(ctx context.Context, host hostlb.Host, dir *directory, proc *process) (*engine, error) {
	e := &engine{
		host: host, dir: dir, process: proc, stale: true,
		changes: make(chan *change), queries: make(chan *query), killed: make(chan struct{}, 1),
		oldWorkers: oldWorkers{process: proc},
	}
	if err := e.restore(ctx); err != nil {
		return nil, err
	}
	return e, nil
}

func (e *engine) current() balancers    { return *e.published.Load() }
func (e *engine) publish(all balancers) { e.published.Store(&all) }

func (e *engine) run(ctx context.Context) {
	ticker := time.NewTicker(tickPeriod)
	defer ticker.Stop()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case c := <-e.changes:
			e.apply(ctx, e.gather(c))
		case <-e.waiting.due():
			e.applyWithReload(ctx, e.waiting.take(time.Now()))
		case q := <-e.queries:
			q.backends, q.err = e.connected(q.id)
			close(q.done)
		case <-e.killed:
			e.repairNow(ctx)
		case now := <-ticker.C:
			e.supervise(ctx)
			e.sweep(ctx)
			if !e.saveAt.IsZero() && now.After(e.saveAt) {
				e.saveAll(ctx)
			}
		}
	}
}

// gather adds all the changes that arrived during the last step, so that they share one write to disk.
func (e *engine) gather(first *change) []*change {
	for batch := []*change{first}; ; {
		select {
		case c := <-e.changes:
			batch = append(batch, c)
		default:
			return batch
		}
	}
}
