package haproxy

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

// Together these find a frozen worker within 3 s.
const (
	probePeriod  = 500 * time.Millisecond
	probeTimeout = 250 * time.Millisecond
	// frozenAfter is how long a worker must neither run nor be runnable, while a command waits for it.
	frozenAfter = 2 * time.Second
)

// exitTimeout is how long a worker has to end after a signal.
const exitTimeout = 500 * time.Millisecond

var errFrozen = errors.New("it has not run for " + frozenAfter.String())

// killFrozenWorkers runs until ctx ends, and sets killed after each kill. It has
// a goroutine of its own, because a frozen worker blocks the engine for seconds at a time.
// A reload alone would not help, since the new worker asks the old one for its sockets.
func (p *process) killFrozenWorkers(ctx context.Context, killed *atomic.Bool) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		procs := p.lastListed.Load()
		if procs == nil {
			return
		}
		for _, pid := range p.frozenWorkers(ctx, *procs) {
			klog.FromContext(ctx).Error(errFrozen, "Killing a frozen HAProxy worker, which cuts its connections", "pid", pid, "directory", p.dir.root)
			if pid == procs.newest() && isStopped(procs.master) {
				// A stopped master would start no other worker.
				signalAndWait(ctx, -procs.master, syscall.SIGKILL)
			} else if !signalAndWait(ctx, pid, syscall.SIGTERM, syscall.SIGCONT) {
				// SIGKILL is the last resort: the master of 2.6 takes it for a crash, and ends the old workers too.
				signalAndWait(ctx, pid, syscall.SIGKILL)
			}
			killed.Store(true)
		}
	}, probePeriod)
}

// signalAndWait reports whether a process, or a group, is gone soon after the signals.
func signalAndWait(ctx context.Context, pid int, signals ...syscall.Signal) bool {
	for _, signal := range signals {
		_ = syscall.Kill(pid, signal)
	}
	return wait.PollUntilContextTimeout(ctx, loadPoll, exitTimeout, true, func(context.Context) (bool, error) {
		return syscall.Kill(pid, 0) != nil, nil
	}) == nil
}

// frozenWorkers asks the kernel, since silence alone does not tell a frozen worker from a busy one.
func (p *process) frozenWorkers(ctx context.Context, procs processes) []int {
	suspects := slices.DeleteFunc(slices.Clone(procs.old), func(pid int) bool { return !isStopped(pid) })
	if _, err := p.runtime.askWithin(probeTimeout, "show info"); err != nil {
		suspects = append(suspects, procs.newest())
	}
	before := map[int]activity{}
	for _, pid := range suspects {
		if a, err := readActivity(pid); err == nil && !a.runnable {
			before[pid] = a
		}
	}
	if len(before) == 0 {
		return nil
	}

	began := time.Now()
	// An idle worker sleeps too, so send it a command that must wake it. Send that
	// through the master, since the worker's own socket may be at its connection limit.
	var ignoredMaster bool
	if _, suspected := before[procs.newest()]; suspected && p.masterAnswers() {
		_, err := p.master.askWithin(frozenAfter, forWorker(procs.newest(), "show info"))
		if err == nil && len(before) == 1 && !isStopped(procs.newest()) {
			return nil
		}
		ignoredMaster = errors.Is(err, os.ErrDeadlineExceeded) && p.masterAnswers()
	}
	select {
	case <-ctx.Done():
		return nil
	case <-time.After(frozenAfter - time.Since(began)):
	}
	if time.Since(began) > 2*frozenAfter {
		// This process did not run either, as when the whole machine is paused.
		return nil
	}

	return slices.DeleteFunc(slices.Collect(maps.Keys(before)), func(pid int) bool {
		after, err := readActivity(pid)
		group, _ := syscall.Getpgid(pid)
		idle := err == nil && after == before[pid] && group == procs.master
		frozen := idle && (isStopped(pid) || pid == procs.newest() && ignoredMaster)
		return !frozen
	})
}

func (p *process) masterAnswers() bool {
	reply, err := p.master.askWithin(probeTimeout, "show proc")
	return err == nil && reply != ""
}
