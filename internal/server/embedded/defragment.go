package embedded

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	defragmentPeriod = 5 * time.Minute
	// minWaste is the least free space worth defragmenting for, since that pauses etcd.
	minWaste = 32 << 20
)

// Maintain gives space that compaction has freed back to the disk, until ctx ends.
// k8s.io/apiserver compacts, every --etcd-compaction-interval. Maintain does so only when etcd is full.
func (e *Etcd) Maintain(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := e.defragment(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot defragment the embedded etcd")
		}
	}, defragmentPeriod)
}

func (e *Etcd) defragment(ctx context.Context) error {
	server := e.etcd.Server
	// etcd refuses writes from when its quota is hit until these alarms are cleared.
	full := slices.DeleteFunc(server.Alarms(), func(alarm *etcdserverpb.AlarmMember) bool {
		return alarm.Alarm != etcdserverpb.AlarmType_NOSPACE
	})
	size, used := server.Backend().Size(), server.Backend().SizeInUse()
	if len(full) > 0 {
		// The API server cannot do this now: its compaction begins with a write.
		klog.FromContext(ctx).Info("The embedded etcd has hit its quota; dropping its history", "bytes", size)
		_, err := server.Compact(ctx, &etcdserverpb.CompactionRequest{Revision: server.KV().Rev(), Physical: true})
		if err != nil && !errors.Is(err, mvcc.ErrCompacted) {
			return fmt.Errorf("compact: %w", err)
		}
	} else if waste := size - used; waste < minWaste || waste < used {
		return nil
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
