package haproxy

// A worker counts only its own connections against a server's maxconn. So that maxConnectionsPerBackend
// holds through reloads, this file lowers the current worker's limits by what the old workers have open.
// It also moves waiting clients on after a change of weight or verdict, which HAProxy does not do by itself.

import (
	"fmt"
	"maps"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
)

const (
	// limitLine is not in the fingerprint, because the runtime API can change a limit.
	limitLine = "    default-server maxconn %d\n"
	// lowestLimit is as low as HAProxy goes: 0 would mean no limit.
	lowestLimit = 1
	// allServersRow is the row of "show stat" that has the queue which the servers share.
	allServersRow = "BACKEND"
)

// connectionLimit returns 0 if there is none.
func (b *balancer) connectionLimit() int32 { return ptr.Deref(b.Spec.MaxConnectionsPerBackend, 0) }

func setLimit(key serverKey, limit int32) string {
	return fmt.Sprintf("set maxconn server %s %d", key, limit)
}

// withLowestLimits returns the balancers for a worker that is about to take
// over. Its limits are raised once the old workers' connections have been counted.
func (all balancers) withLowestLimits() balancers {
	lowered := maps.Clone(all)
	for id, b := range all {
		if b.connectionLimit() > 0 {
			copied := *b
			copied.Spec.MaxConnectionsPerBackend = new(int32(lowestLimit))
			lowered[id] = &copied
		}
	}
	return lowered
}

// followLimit keeps the servers of a balancer that has a limit at their share of it.
func (d *driver) followLimit(b *balancer) error {
	if b.connectionLimit() == 0 {
		return nil
	}
	return d.applyLimit(b)
}

// applyLimit gives each server the connections that old workers leave it. If the balancer has no limit, it lifts any that was set by hand.
func (d *driver) applyLimit(b *balancer) error {
	if b.Parked != nil {
		return nil
	}
	limit := b.connectionLimit()
	if limit > 0 {
		if err := d.oldWorkers.refresh(b); err != nil {
			return err
		}
	}
	rows, err := d.process.stats(b, statBackends|statServers)
	if err != nil {
		return err
	}
	return d.process.runtime.run(limitSteps(rows, limit, d.oldWorkers.count))
}

// limitSteps returns the steps that correct the servers' limits, and get waiting
// clients to the servers that have room. openBefore counts a server's connections in old workers.
func limitSteps(rows []statRow, limit int32, openBefore func(serverKey) int32) (steps []step) {
	hasQueue := sets.New[string]()
	for _, row := range rows {
		if row.key.name == allServersRow && row.queued > 0 {
			hasQueue.Insert(row.key.proxy)
		}
	}
	for _, row := range rows {
		if row.key.name == allServersRow {
			continue
		}
		var wanted int32
		if limit > 0 {
			wanted = max(limit-openBefore(row.key.owner()), lowestLimit)
		}
		// Setting a limit, even the same one, has the server take what clients it may from the queue. Otherwise
		// only the end of one of its connections would, and under round robin new clients join a queue that is not empty.
		hasRoom := row.weight > 0 && row.open < wanted && !strings.HasPrefix(row.status, "DOWN")
		if current, _ := strconv.Atoi(row.limit); current != int(wanted) || hasRoom && hasQueue.Has(row.key.proxy) {
			steps = append(steps, step{setLimit(row.key, wanted)})
		}
	}
	return steps
}
