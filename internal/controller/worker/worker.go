// Package worker runs the workers of a controller that retries by its queue's backoff.
package worker

import (
	"context"
	"sync"

	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

// Queue holds the names of the objects that need work.
type Queue = workqueue.TypedRateLimitingInterface[cache.ObjectName]

// Run waits for the caches, and then gives each name in the queue to work, count at
// a time. A name for which that fails is queued again; logging is left to work.
// When ctx ends, Run shuts the queue down and waits for the calls under way.
func Run(ctx context.Context, queue Queue, count int, work func(context.Context, cache.ObjectName) error, synced ...cache.InformerSynced) {
	var group sync.WaitGroup
	if cache.WaitForCacheSync(ctx.Done(), synced...) {
		for range count {
			group.Go(func() {
				for next(ctx, queue, work) {
				}
			})
		}
	}
	<-ctx.Done()
	queue.ShutDown()
	group.Wait()
}

func next(ctx context.Context, queue Queue, work func(context.Context, cache.ObjectName) error) bool {
	name, closed := queue.Get()
	if closed || ctx.Err() != nil {
		return false
	}
	defer queue.Done(name)
	if work(ctx, name) == nil {
		queue.Forget(name)
	} else {
		queue.AddRateLimited(name)
	}
	return true
}
