package events

import (
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	reasonDropped = "EventsDropped"

	// writePause spreads a burst out. It comes just when etcd is busy with what the Events are about.
	writePause   = 20 * time.Millisecond
	writeTimeout = 10 * time.Second
	retryPause   = 2 * time.Second
	// retryFor is the age at which an Event gets no further try.
	retryFor = 5 * time.Minute
	// dropReportDelay gathers the drops of one burst into one report.
	dropReportDelay = 10 * time.Second
)

// Run stores Events until ctx ends.
func (r *Recorder) Run(ctx context.Context) error {
	queues := []*queue{r.peers, r.bindings}
	var running sync.WaitGroup
	for _, q := range queues {
		running.Go(func() { r.storeQueued(ctx, q) })
		running.Go(func() { r.reportDrops(ctx, q) })
	}
	running.Wait()
	for _, q := range queues {
		dropped, _ := q.takeDropped()
		r.logDropped(q, dropped+len(q.waiting))
	}
	return nil
}

func (r *Recorder) storeQueued(ctx context.Context, q *queue) {
	for sleep(ctx, writePause) {
		select {
		case <-ctx.Done():
		case event := <-q.waiting:
			for !r.store(ctx, event) {
				if time.Since(event.LastTimestamp.Time) > retryFor || !sleep(ctx, retryPause) {
					q.drop(event)
					break
				}
			}
		}
	}
}

// reportDrops says how many Events were dropped, in the log and in an Event on the last object that lost one.
func (r *Recorder) reportDrops(ctx context.Context, q *queue) {
	for {
		select {
		case <-ctx.Done():
		case <-q.firstDrop:
		}
		if !sleep(ctx, dropReportDelay) {
			return
		}
		dropped, last := q.takeDropped()
		r.logDropped(q, dropped)
		r.store(ctx, r.newEvent(last, corev1.EventTypeWarning, reasonDropped,
			fmt.Sprintf("%d Events of %ss were not stored, the last of them about this one. The leader's log has them all.", dropped, q.kind)))
	}
}

func (r *Recorder) logDropped(q *queue, count int) {
	if count > 0 {
		r.logger.Info("Some events were logged but not stored", "kind", q.kind, "dropped", count)
	}
}

// store makes one attempt. It returns false if another might succeed.
func (r *Recorder) store(ctx context.Context, event *corev1.Event) (settled bool) {
	attempt, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	switch err := r.sink(attempt, event); {
	case err == nil, apierrors.IsAlreadyExists(err): // An attempt that timed out may have succeeded.
		return true
	case apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause): // Its Events are being deleted too.
		return true
	case ctx.Err() != nil:
		return false
	default:
		if _, logged := r.loggedFailures.LoadOrStore(apierrors.ReasonForError(err), true); !logged {
			r.logger.Error(err, "Cannot store an Event; events are still logged, and this error is not repeated", "namespace", event.Namespace)
		}
		// NotFound is about the namespace.
		return apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)
	}
}

// sleep returns false if ctx has ended.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return ctx.Err() == nil
}
