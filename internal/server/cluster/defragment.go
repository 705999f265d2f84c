package cluster

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// defragmentPause is the least time between two runs on one member. A store that is full of objects stays so.
const defragmentPause = 5 * time.Minute

// defragmenter is a member's side of defragmenting. The leader of etcd gives the order. A lock in
// etcd could not do that, since a full etcd refuses writes.
type defragmenter struct {
	ordered chan struct{}
	running atomic.Bool
	// lastRun is nil before the first.
	lastRun atomic.Pointer[time.Time]
}

func newDefragmenter() defragmenter { return defragmenter{ordered: make(chan struct{}, 1)} }

func (d *defragmenter) orderDefragment() {
	if !d.running.Swap(true) {
		d.ordered <- struct{}{}
	}
}

func (m *Member) defragmentState() (running, needed bool) {
	if m.running.Load() {
		return true, false
	}
	last := m.lastRun.Load()
	return false, (last == nil || time.Since(*last) > defragmentPause) && m.etcd.NeedsDefragmenting()
}

func (m *Member) defragmentOnOrder(ctx context.Context) {
	for {
		select {
		case <-m.ordered:
		case <-ctx.Done():
			return
		}
		klog.FromContext(ctx).Info("Defragmenting the embedded etcd", "leadsEtcd", m.etcd.Server.Leader() == m.id())
		if err := m.etcd.Defragment(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot defragment the embedded etcd")
		}
		m.lastRun.Store(new(time.Now()))
		m.running.Store(false)
	}
}

// nextToDefragment returns a follower before the leader. It returns none while one is at it, or while
// any is unhealthy, unless etcd is full and refuses writes anyway.
func nextToDefragment(survey []Status, isFull bool) (next Status, found bool) {
	if slices.ContainsFunc(survey, func(s Status) bool { return s.answer.Defragmenting || !s.Etcd.Healthy && !isFull }) {
		return next, false
	}
	for _, s := range survey {
		if s.Etcd.Healthy && s.answer.NeedsDefragmenting && (!found || next.Etcd.Role == peering.EtcdRoleLeader) {
			next, found = s, true
		}
	}
	return next, found
}

// tendFragmentation runs on the leader of etcd. That times every lease, so it hands over before its own pause.
func (m *Member) tendFragmentation(ctx context.Context, survey []Status) {
	next, found := nextToDefragment(survey, m.etcd.IsFull())
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	var err error
	switch {
	case !found:
	case len(survey) == 1:
		m.orderDefragment()
	case next.id == m.id():
		err = m.handOver(ctx, next, survey)
	default:
		_, err = m.others.call(ctx, next.answer.PeerURL, pathDefragment, request{identity: m.identity()})
	}
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Cannot have a member defragmented yet", "replica", next.Name, "err", err)
	}
}
