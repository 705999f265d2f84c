// Package worker runs the workers of a controller that retries by its queue's backoff.
package worker

import (
	"context"
	"sync"
	"time"

	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

// Queue has the names of the objects that need work.
type Queue = workqueue.TypedRateLimitingInterface[cache.ObjectName]

// NewQueue returns a queue whose backoff for each name doubles from first to last. Its metrics have the name.
func NewQueue(name string, first, last time.Duration) Queue {
	return workqueue.NewTypedRateLimitingQueueWithConfig(
		workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](first, last),
		workqueue.TypedRateLimitingQueueConfig[cache.ObjectName]{Name: name})
}

// Run waits for the caches, and then calls work for each name in the queue, with count
// workers. If work fails, the name is queued again after a backoff; work must log the error.
// When ctx ends, Run shuts the queue down and waits for the calls under way.
func Run(ctx context.Context, queue Queue, count int, work func(context.Context, cache.ObjectName) error, synced ...cache.InformerSynced) {
	var group sync.WaitGroup
	if cache.WaitForCacheSync(ctx.Done(), synced...) {
		for range count {
			group.Go(func() { serve(ctx, queue, work) })
		}
	}
	<-ctx.Done()
	queue.ShutDown()
	group.Wait()
}

func serve(ctx context.Context, queue Queue, work func(context.Context, cache.ObjectName) error) {
	for name, closed := queue.Get(); !closed && ctx.Err() == nil; name, closed = queue.Get() {
		if work(ctx, name) == nil {
			queue.Forget(name)
		} else {
			queue.AddRateLimited(name)
		}
		queue.Done(name)
	}
}
