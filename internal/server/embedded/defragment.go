package embedded

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"k8s.io/klog/v2"
)

// minWaste is the least free space worth defragmenting for, since that pauses etcd.
const minWaste = 32 << 20

// quotaAlarms returns the alarms for a full store. etcd refuses writes until they are cleared.
func (e *Etcd) quotaAlarms() []*etcdserverpb.AlarmMember {
	return slices.DeleteFunc(e.Server.Alarms(), func(alarm *etcdserverpb.AlarmMember) bool {
		return alarm.Alarm != etcdserverpb.AlarmType_NOSPACE
	})
}

// IsFull says whether any member has hit its quota.
func (e *Etcd) IsFull() bool { return len(e.quotaAlarms()) > 0 }

// NeedsDefragmenting says whether Defragment is worth its pause. It blocks while that runs.
func (e *Etcd) NeedsDefragmenting() bool {
	size, used := e.Server.Backend().Size(), e.Server.Backend().SizeInUse()
	return e.IsFull() || size-used >= max(minWaste, used)
}

// Defragment gives space that compaction has freed back to the disk. k8s.io/apiserver compacts, every
// --etcd-compaction-interval. Defragment does so only when etcd is full.
func (e *Etcd) Defragment(ctx context.Context) error {
	server, full := e.Server, e.quotaAlarms()
	size := server.Backend().Size()
	if len(full) > 0 {
		// The API server cannot do this now: its compaction begins with a write.
		klog.FromContext(ctx).Info("The embedded etcd has hit its quota; dropping its history", "bytes", size)
		_, err := server.Compact(ctx, &etcdserverpb.CompactionRequest{Revision: server.KV().Rev(), Physical: true})
		if err != nil && !errors.Is(err, mvcc.ErrCompacted) {
			return fmt.Errorf("compact: %w", err)
		}
	}
	if err := server.Defragment(); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Defragmented the embedded etcd", "bytesBefore", size, "bytesAfter", server.Backend().Size())

	// If the store is still full, the next write raises the alarm again.
	for _, alarm := range full {
		request := &etcdserverpb.AlarmRequest{Action: etcdserverpb.AlarmRequest_DEACTIVATE, MemberID: alarm.MemberID, Alarm: alarm.Alarm}
		if _, err := server.Alarm(ctx, request); err != nil {
			return fmt.Errorf("clear the alarm: %w", err)
		}
	}
	return nil
}
