package haproxy

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"syscall"
)

// list returns the processes as the master sees them.
func (p *process) list() (processes, error) {
	reply, err := p.master.ask("show proc")
	if err != nil {
		return processes{}, err
	}
	procs, err := parseProcesses(reply)
	if err == nil {
		p.lastListed.Store(&procs)
	}
	return procs, err
}

// processes corrects what list returns: from HAProxy 3.1, a failed reload leaves the worker that still serves among the old ones.
func (p *process) processes() (processes, error) {
	procs, err := p.list()
	if err != nil || procs.worker != 0 || len(procs.old) == 0 {
		return procs, err
	}
	info, err := p.runtime.ask("show info")
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT) {
		return procs, nil
	} else if err != nil {
		return processes{}, err
	}
	if i := slices.Index(procs.old, servingWorker(info)); i >= 0 {
		procs.worker, procs.old = procs.old[i], slices.Concat(procs.old[:i], procs.old[i+1:])
	}
	return procs, nil
}

// serving returns the worker that answers on the runtime socket, or 0.
func (p *process) serving() int {
	info, _ := p.runtime.ask("show info")
	return servingWorker(info)
}

// soleWorker returns the current worker, or 0 if the runtime socket may
// still lead to the worker before it, as during a reload.
func (p *process) soleWorker() int {
	procs, err := p.processes()
	if err != nil || p.serving() != procs.worker {
		return 0
	}
	if len(procs.old) > 0 {
		if info, err := p.askWorker(procs.old[len(procs.old)-1], "show info"); err != nil || servingWorker(info) != 0 {
			return 0
		}
	}
	return procs.worker
}

// servingWorker returns the worker that gave a reply to "show info", or 0 if it is stopping.
func servingWorker(info string) int {
	if infoField(info, "Stopping") != "0" {
		return 0
	}
	pid, _ := strconv.Atoi(infoField(info, "Pid"))
	return pid
}

// askWorker reaches an old worker, which has no socket of its own.
func (p *process) askWorker(pid int, command string) (string, error) {
	return p.master.ask(forWorker(pid, command))
}

// forWorker has the master pass a command on.
func forWorker(pid int, command string) string { return fmt.Sprintf("@!%d %s", pid, command) }

// loaded returns the fingerprint of the configuration that the current worker runs.
func (p *process) loaded() (string, error) {
	info, err := p.runtime.ask("show info")
	if err == nil && infoField(info, "Pid") == "" {
		err = fmt.Errorf("HAProxy does not describe itself: %.200q", info)
	}
	return infoField(info, "description"), err
}
