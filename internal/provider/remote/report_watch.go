package remote

// This file tells the watcher whenever a host's report may have changed.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// minPollInterval lets a burst of changes share a reply, and limits the cost of a host that never holds a poll.
	minPollInterval = 50 * time.Millisecond
	// lateAnswerLifetime is how long a late answer may stand in for the next one.
	lateAnswerLifetime = time.Second
	maxCursorLength    = 256
)

var errBadCursor = fmt.Errorf("its reply to %s has no cursor of 1 to %d bytes", protocol.PathChanges, maxCursorLength)

// reportState is what a host's changeQueue remembers of the reports of its balancer.
type reportState struct {
	// awaitsChange means that the host has no report to give until it applies a change.
	awaitsChange bool
	// late is the last answer that came after the grace period.
	late hostAnswer
	// failures counts failed reports in a row. retrying means that a timer will ask for the next.
	failures int
	retrying bool
}

// WatchBackends keeps one long poll open to each host.
func (p *Provider) WatchBackends(ctx context.Context, changed func(provider.Ref)) {
	p.followHosts(ctx, func(ctx context.Context, h *balancerHost) { h.watchBackends(ctx, changed) }, func() { p.notifyAll(changed) })
}

func (h *balancerHost) watchBackends(ctx context.Context, changed func(provider.Ref)) {
	h.setReportWatcher(changed)
	defer h.setReportWatcher(nil)
	var cursor string
	for {
		started := time.Now()
		reply, err := h.pollChanges(ctx, cursor)
		if ctx.Err() != nil {
			return
		}
		h.recordPoll(reply, err)
		// A failure empties the cursor, so the next poll is answered at once if the host is back.
		cursor = reply.Cursor
		interval := minPollInterval
		if errors.Is(err, errNoReports) {
			interval = h.period
		} else if err != nil {
			interval = h.period / 4
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Until(started.Add(interval))):
		}
	}
}

func (h *balancerHost) pollChanges(ctx context.Context, cursor string) (protocol.ChangesReply, error) {
	reply, err := postUntil[protocol.ChangesReply](ctx, h, protocol.PathChanges, protocol.Changes{Cursor: cursor})
	switch {
	case lacksCall(err) || errors.Is(err, provider.ErrNotFound):
		return protocol.ChangesReply{}, errNoReports
	case err != nil:
		return protocol.ChangesReply{}, err
	case reply.Cursor == "" || len(reply.Cursor) > maxCursorLength:
		return protocol.ChangesReply{}, errBadCursor
	}
	return reply, nil
}

func (h *balancerHost) setReportWatcher(changed func(provider.Ref)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.reportWatcher, h.pollErr = changed, nil
}

// reportChanged tells the watcher, if there is one. The caller holds h.mu.
func (h *balancerHost) reportChanged(q *changeQueue) {
	if h.reportWatcher != nil {
		h.reportWatcher(q.ref)
	}
}

// recordPoll passes on the changes of this provider's balancers. Another provider may have more on the same host.
func (h *balancerHost) recordPoll(reply protocol.ChangesReply, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	all := reply.All || fmt.Sprint(err) != fmt.Sprint(h.pollErr)
	h.pollErr = err
	if all {
		for _, q := range h.queues {
			h.reportChanged(q)
		}
		return
	}
	for _, id := range reply.IDs {
		if q := h.queues[id]; q != nil {
			h.reportChanged(q)
		}
	}
}

// readyToReport returns the number of the last change that the host has applied to a balancer,
// or why its report could not be trusted.
func (h *balancerHost) readyToReport(id string) (applied int, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	q := h.queues[id]
	switch {
	case h.reachable.Err() != nil:
		return 0, context.Cause(h.reachable)
	case h.pollErr != nil:
		// Nothing would tell when the report goes out of date.
		return 0, h.pollErr
	case q == nil:
		return 0, nil
	case q.applied >= q.promised:
		return q.applied, nil
	case q.result.err != nil:
		// Only the text: a code such as NotFound would be misread as the answer to the report.
		return 0, fmt.Errorf("%w: %s", errBehind, q.result.err.Error())
	}
	return 0, errBehind
}

// recordReport arranges for the watcher to ask again after a failure, since no poll tells when that is over.
// applied is what readyToReport returned before the call.
func (h *balancerHost) recordReport(id string, applied int, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	q := h.queues[id]
	switch {
	case q == nil || lacksCall(err):
	case err == nil:
		q.reports.failures = 0
	case errors.Is(err, provider.ErrNotFound) && q.applied == applied:
		q.reports.awaitsChange = true
	case !q.reports.retrying:
		q.reports.retrying = true
		time.AfterFunc(h.period<<min(q.reports.failures, maxRetryDoublings), func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			if q.reports.retrying = false; h.queues[id] == q {
				h.reportChanged(q)
			}
		})
		q.reports.failures++
	}
}

// recordLateAnswer keeps an answer that ReportBackends did not wait for. That of a failed call is zero.
func (h *balancerHost) recordLateAnswer(id string, answer hostAnswer, differs bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if q := h.queues[id]; q != nil {
		if q.reports.late = answer; differs {
			h.reportChanged(q)
		}
	}
}

func (h *balancerHost) recentLateAnswer(id string) (hostAnswer, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if q := h.queues[id]; q != nil && q.reports.late.applied >= q.promised && time.Since(q.reports.late.arrived) < lateAnswerLifetime {
		return q.reports.late, nil
	}
	return hostAnswer{}, errNoAnswerYet
}
