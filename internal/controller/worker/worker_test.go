package worker

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

var name = cache.NewObjectName("n", "a")

func newQueue() Queue {
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[cache.ObjectName]())
	queue.Add(name)
	return queue
}

func TestAFailureIsRetriedUntilItSucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		queue, calls := newQueue(), 0
		Run(ctx, queue, 2, func(context.Context, cache.ObjectName) error {
			if calls++; calls < 3 {
				return errors.New("not yet")
			}
			return nil
		})
		if calls != 3 || queue.NumRequeues(name) != 0 {
			t.Errorf("got %d calls and %d remembered failures, want 3 and 0", calls, queue.NumRequeues(name))
		}
	})
}

func TestACacheThatNeverSyncsGetsNoWorkAndLeavesNoQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		queue := newQueue()
		Run(ctx, queue, 1, func(context.Context, cache.ObjectName) error {
			t.Error("worked from an incomplete cache")
			return nil
		}, func() bool { return false })
		if !queue.ShuttingDown() {
			t.Error("the queue still runs")
		}
	})
}
