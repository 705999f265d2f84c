// Package haproxy runs balancers in a real HAProxy, which outlives this process. It is a driver
// of package hostlb: it renders the configuration, talks to HAProxy's sockets and supervises it.
//
// A change of backends goes through the runtime API at once. A change that needs
// a reload waits a moment, so that other such changes can share the reload.
package haproxy

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// tickPeriod is how long a dead HAProxy can go unnoticed.
	tickPeriod = 100 * time.Millisecond
	// answerTimeout lets an answer count that a reload or a busy machine has delayed.
	answerTimeout = time.Second
)

// Provider runs the TCP ports of balancers in one HAProxy, and relays their UDP ports in this process.
// Close releases the state directory and stops the relay, and HAProxy goes on serving.
type Provider struct{ *proxy.WithUDP }

// plane is the part of a Provider that HAProxy carries.
type plane struct {
	*hostlb.Engine[*balancer]
	driver *driver
}

// driver implements hostlb.Driver. Only the engine's goroutine may use it, apart from its atomic fields.
type driver struct {
	state      *hostlb.State[*balancer]
	dir        *directory
	process    *process
	waiting    reloadQueue
	oldWorkers oldWorkers
	// worker is the process that was last brought up to date, or 0 if that is not certain.
	worker int

	// stale is set while HAProxy or the files may differ from the balancers.
	stale bool
	// failure is why the last repair failed. The next one is not before retryAt.
	failure   error
	retryAt   time.Time
	inspectAt time.Time
	// unsaved is true if the last save failed.
	unsaved bool
	// patcher is nil if the files were last written whole.
	patcher *patcher

	// verdicts has those of each balancer that runs checks, by ID. Each load and adoption brings its IDs up to date.
	verdicts map[string]verdicts
	reading  lastReading
	// healthUnsaved is true if a verdict has changed since the health file was written, or that write failed.
	healthUnsaved bool

	// rebuilding is set while a reload could drop a balancer that was only in a lost state file.
	rebuilding bool
	unknown    atomic.Pointer[unknownBalancers]

	// killed is set by the watchdog when it has killed a frozen worker.
	killed       atomic.Bool
	watchdog     sync.WaitGroup
	stopWatchdog context.CancelFunc
}

// New locks the state directory, and adopts the HAProxy that runs there or starts
// one with the stored balancers. If HAProxy fails, calls say why while it is retried.
func New(config Config) (*Provider, error) {
	if errs := config.Validate(nil); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	host, err := hostlb.NewHost(config.BindAddress, config.AllowedAddresses)
	if err != nil {
		return nil, err
	}
	binary, err := findBinary(config.Binary)
	if err != nil {
		return nil, err
	}
	dir, err := openDirectory(config.StateDir)
	if err != nil {
		return nil, err
	}
	ctx := klog.NewContext(context.Background(), klog.Background().WithName("haproxy"))
	var state *hostlb.State[*balancer]
	state = hostlb.NewState(host, cmp.Or(config.Files, &statefile.Tracker{}), func(b hostlb.Balancer) (*balancer, error) {
		return newBalancer(b, state.All()[b.ID])
	})
	proc := &process{binary: binary, dir: dir, master: dir.socket(masterSocket), runtime: dir.socket(runtimeSocket)}
	d := &driver{state: state, dir: dir, process: proc, oldWorkers: oldWorkers{process: proc}, verdicts: map[string]verdicts{}, stale: true}
	if err := d.restore(ctx); err != nil {
		return nil, errors.Join(err, dir.close())
	}
	watchdogCtx, stop := context.WithCancel(ctx)
	d.stopWatchdog = stop
	d.watchdog.Go(func() { proc.killFrozenWorkers(watchdogCtx, &d.killed) })
	d.supervise(ctx)
	tcp := &plane{Engine: hostlb.Start(ctx, state, d, tickPeriod), driver: d}
	both, err := proxy.AddUDP(tcp, proxy.Config{BindAddress: config.BindAddress, AllowedAddresses: config.AllowedAddresses, Store: &hostlb.Store{Dir: dir.root}})
	if err != nil {
		return nil, errors.Join(err, tcp.Close())
	}
	return &Provider{both}, nil
}

// Get also finds the balancers that HAProxy serves and that were lost from the state.
func (p *plane) Get(ctx context.Context, wanted provider.Balancer) (provider.Status, error) {
	// Read this first: a balancer is added to the state before it is removed from the unknown ones.
	unknown := p.driver.currentUnknown().has(wanted.ID)
	status, err := p.Engine.Get(ctx, wanted)
	if err != nil && unknown {
		return p.WithProblems(status), nil
	}
	return status, err
}

// Answers implements hostlb.Plane. It asks the worker that takes new connections.
func (p *plane) Answers() error {
	reply, err := p.driver.process.runtime.askWithin(answerTimeout, "show version")
	if err == nil && reply == "" {
		err = errors.New("HAProxy closed its socket with no reply")
	}
	return err
}

func (d *driver) Tick(ctx context.Context) bool {
	if batch := d.waiting.takeIfDue(time.Now()); batch != nil {
		d.applyWithReload(ctx, batch)
	} else if len(d.waiting.changes) > 0 {
		d.state.WakeAt(d.waiting.deadline())
	}
	d.supervise(ctx)
	d.followVerdicts(ctx)
	return !d.stale
}

func (d *driver) Close() error {
	d.stopWatchdog()
	d.watchdog.Wait()
	if d.healthUnsaved {
		_ = d.saveHealth()
	}
	return d.dir.close()
}
