package haproxy

// A new worker takes every server to be up, unless the health file says otherwise. This file writes that file.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// noHealth is a health file with no verdicts.
	noHealth = "1\n"
	// A reload waits this long for the checks that are under way, and longer for one that could take a server down.
	runningCheckTimeout  = 50 * time.Millisecond
	decidingCheckTimeout = time.Second
)

// appendHealth adds a server's line, in the format of "show servers state". HAProxy finds the server by its
// names. The weights of 0 leave the configuration's in force, and so does the lack of the check's port.
func appendHealth(out []byte, s slot, up bool, status int) []byte {
	state := stateStopped
	if up {
		state = stateRunning
	}
	return fmt.Appendf(out, "0 %s %d %s - %d 0 0 0 0 %d 0 0 %d 0 0 1 - %d -\n",
		s.key.proxy, idOf(s.Server), s.key.name, state, status, checkConfigured|checkEnabled, s.Target.Port())
}

// saveHealth writes the health file for a reload or start by someone else, by when it may be out of date.
// So it has only the servers to keep down. One that is absent is up, and goes down at its first failed check.
func (d *driver) saveHealth() error {
	if d.rebuilding {
		// The configuration on disk still has balancers that the state lacks.
		return nil
	}
	out := []byte(noHealth)
	checked := balancers(d.state.All()).withChecks()
	slices.SortFunc(checked, func(a, b *balancer) int { return strings.Compare(a.ID, b.ID) })
	for _, b := range checked {
		for _, s := range b.slots {
			if s.State != hostlb.Unlisted && !d.verdicts[b.ID].servers[s.key].admits() {
				out = appendHealth(out, s, false, statusUnchecked)
			}
		}
	}
	err := d.dir.write(healthFile, out)
	d.healthUnsaved = err != nil
	return err
}

// handOverVerdicts writes the health file for the worker that is about to load the balancers.
// live is the current worker's servers. It returns the streaks that the new worker will not know of.
func (d *driver) handOverVerdicts(checked []*balancer, live liveServers) (streaks map[serverKey]int, err error) {
	out, streaks := []byte(noHealth), map[serverKey]int{}
	for _, b := range checked {
		d.record(b, live)
		current := d.state.All()[b.ID]
		for _, s := range b.slots {
			if s.State == hostlb.Unlisted {
				continue
			}
			v, l := d.verdicts[b.ID].servers[s.key], live.checked(s)
			if current != nil {
				streaks[s.key] = v.fullStreak(l, &current.check)
			}
			switch streak := streaks[s.key]; {
			case v.admits() && streak > 0 && streak+1 >= b.check.failureThreshold:
				// With no line it is up, and its next failure takes it down.
			case v.CheckVerdict == v1alpha1.CheckPending, l.result == noResult:
				out = appendHealth(out, s, v.admits(), statusUnchecked)
			default:
				out = appendHealth(out, s, v.admits(), l.status)
			}
		}
	}
	return streaks, d.dir.write(healthFile, out)
}

func (d *driver) isOneFailureFromDown(id string, l liveServer) bool {
	current := d.state.All()[id]
	return current != nil && l.up() && l.health == current.check.successThreshold
}

// stopChecks stops the balancers' checks in the current worker, and returns
// its servers with their final verdicts, as if those checks were still on.
func (d *driver) stopChecks(ctx context.Context, checked []*balancer) (live liveServers, stopped []serverKey, err error) {
	p := d.process
	if procs, err := p.processes(); err != nil || procs.worker == 0 {
		return nil, nil, err
	}
	if live, err = p.allServers(); err != nil {
		return nil, nil, err
	}
	var deciding []serverKey
	for _, b := range checked {
		for _, s := range b.slots {
			if l := live.checked(s); l.checking {
				if stopped = append(stopped, l.key); d.isOneFailureFromDown(b.ID, l) {
					deciding = append(deciding, l.key)
				}
			}
		}
	}
	if err := p.switchChecks("disable", stopped); err != nil {
		return nil, stopped, err
	}
	began := time.Now()
	waitsFor := func(servers []serverKey, timeout time.Duration) bool {
		return time.Since(began) < timeout && slices.ContainsFunc(servers, func(key serverKey) bool { return live[key].inProgress })
	}
	err = wait.PollUntilContextCancel(ctx, loadPoll, true, func(context.Context) (done bool, err error) {
		live, err = p.allServers()
		return !waitsFor(stopped, runningCheckTimeout) && !waitsFor(deciding, decidingCheckTimeout), err
	})
	for _, key := range stopped {
		if l, ok := live[key]; ok {
			l.checking = true
			live[key] = l
		}
	}
	return live, stopped, err
}

// switchChecks enables or disables the checks of servers.
func (p *process) switchChecks(verb string, servers []serverKey) error {
	// So many of the longest names fit HAProxy's buffer for a line.
	const perLine = 12
	var steps []step
	for some := range slices.Chunk(servers, perLine) {
		var commands step
		for _, key := range some {
			commands = append(commands, fmt.Sprintf("%s health %s", verb, key))
		}
		steps = append(steps, commands)
	}
	return p.runtime.run(steps)
}

// withVerdicts calls load, which starts a worker for next, with the health file in place.
// It stops the current worker's checks first, so that no verdict comes too late for the file.
func (d *driver) withVerdicts(ctx context.Context, next balancers, running bool, load func() error) (err error) {
	var (
		checked = next.withChecks()
		live    liveServers
		stopped []serverKey
		streaks map[serverKey]int
	)
	if running && len(checked) > 0 {
		live, stopped, err = d.stopChecks(ctx, checked)
	}
	if err == nil {
		streaks, err = d.handOverVerdicts(checked, live)
	}
	if err == nil {
		err = load()
	}
	if err != nil {
		// The old worker goes on. If this fails, the repair tries again.
		_ = d.process.switchChecks("enable", stopped)
		return errors.Join(err, d.saveHealth())
	}
	for _, b := range checked {
		known := d.verdicts[b.ID].servers
		for key, v := range known {
			v.streak = streaks[key]
			known[key] = v
		}
	}
	// The caller saves next as the state, which writes the health file again.
	return nil
}
