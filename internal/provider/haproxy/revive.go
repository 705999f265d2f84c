package haproxy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"k8s.io/klog/v2"
)

// revivalTimeout is how long a master that was told to reload has to answer again.
const revivalTimeout = 15 * time.Second

// revive lists the processes, and recovers a master that keeps its socket open but answers nothing.
// HAProxy can stay stuck that way for good, and its balancers could then never change again.
//
// A reload cures a master whose few command slots are taken, and cuts no connection.
// One that ignores even that is killed, for supervise to start again.
func (p *process) revive(ctx context.Context) (processes, error) {
	procs, err := p.list()
	if err == nil {
		return p.processes()
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, syscall.EAGAIN) {
		return procs, err
	}
	pid, pidErr := p.masterPID()
	if pidErr != nil {
		return procs, errors.Join(err, pidErr)
	}
	logger := klog.FromContext(ctx).WithValues("directory", p.dir.root)
	logger.Info("HAProxy's master is stuck; reloading it by signal")
	_ = syscall.Kill(pid, syscall.SIGUSR2)

	patience, cancel := context.WithTimeout(ctx, revivalTimeout)
	defer cancel()
	if procs, err = p.await(patience, func(processes) bool { return true }); err != nil && ctx.Err() == nil {
		logger.Error(err, "HAProxy's master is still stuck; restarting HAProxy, which cuts its connections")
		_ = syscall.Kill(-pid, syscall.SIGKILL)
	}
	return procs, err
}

func (p *process) masterPID() (int, error) {
	content, err := os.ReadFile(p.dir.path(pidFile))
	if err != nil {
		return 0, err
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(content)))
	if err != nil || pid <= 1 {
		return 0, fmt.Errorf("%s contains no process ID", pidFile)
	}
	return pid, nil
}

// restorePIDFile writes the PID file again, since HAProxy leaves it empty if the disk is full.
func (p *process) restorePIDFile() error {
	procs := p.lastListed.Load()
	if procs == nil || syscall.Kill(procs.master, 0) != nil {
		return nil
	}
	return p.dir.write(pidFile, fmt.Appendln(nil, procs.master))
}
