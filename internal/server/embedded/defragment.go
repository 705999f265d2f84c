package embedded

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	defragmentPeriod = 5 * time.Minute
	// minWaste keeps a small store from being paused for little gain.
	minWaste = 32 << 20
)

// Maintain gives space that compaction has freed back to the disk, until ctx ends.
// The compaction itself is the API server's, at --etcd-compaction-interval.
func (e *Etcd) Maintain(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := e.defragment(ctx, minWaste); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot defragment the embedded etcd")
		}
	}, defragmentPeriod)
}

func (e *Etcd) defragment(ctx context.Context, threshold int64) error {
	backend := e.etcd.Server.Backend()
	size, used := backend.Size(), backend.SizeInUse()
	if waste := size - used; waste < threshold || waste < used {
		return nil
	}
	if err := e.etcd.Server.Defragment(); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Defragmented the embedded etcd", "bytesBefore", size, "bytesAfter", backend.Size())

	// etcd refuses writes from when its quota is hit until the alarm is cleared.
	for _, alarm := range e.etcd.Server.Alarms() {
		if alarm.Alarm != etcdserverpb.AlarmType_NOSPACE {
			continue
		}
		request := &etcdserverpb.AlarmRequest{Action: etcdserverpb.AlarmRequest_DEACTIVATE, MemberID: alarm.MemberID, Alarm: alarm.Alarm}
		if _, err := e.etcd.Server.Alarm(ctx, request); err != nil {
			return err
		}
	}
	return nil
}
