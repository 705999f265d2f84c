package haproxy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/hostlb"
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

// engine owns HAProxy and its directory. Apart from the channels and current, only
// the goroutine in run may use it.
type engine struct {
	host    hostlb.Host
	dir     *directory
	process *process

	changes   chan *change
	queries   chan *query
	published atomic.Pointer[balancers]

	waiting    reloadQueue
	oldWorkers oldWorkers
	// worker is the process that was last brought up to date.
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

func newEngine(host hostlb.Host, dir *directory, proc *process) (*engine, error) {
	content, err := os.ReadFile(dir.path(stateFile))
	if errors.Is(err, fs.ErrNotExist) {
		// To adopt it with no state would be to remove every balancer that it serves.
		if running, _ := proc.running(); running {
			return nil, fmt.Errorf("HAProxy is running in %s, but %s is missing; restore the file, or stop the process in %s to start empty", dir.root, stateFile, pidFile)
		}
		content = encodeState(nil)
		err = dir.writeDurably(stateFile, content)
	}
	if err != nil {
		return nil, err
	}
	all, err := decodeState(content)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", dir.path(stateFile), err)
	}
	e := &engine{
		host: host, dir: dir, process: proc, stale: true,
		changes: make(chan *change), queries: make(chan *query),
		oldWorkers: oldWorkers{process: proc},
	}
	e.publish(all)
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
		case <-ticker.C:
			e.supervise(ctx)
			e.sweep(ctx)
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
