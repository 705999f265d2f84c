package flap

import (
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// A peer flaps once it has fallen from Ready fallsToFlap times within window. It is steady
	// again once it has been Ready for a whole window.
	fallsToFlap = 4
	window      = 2 * time.Minute

	// The delay doubles with each further fall. maxDelay leaves 10 of the promised 30 seconds for
	// heartbeats to arrive and for the balancer to follow.
	firstDelay = 10 * time.Second
	maxDelay   = 20 * time.Second

	// markLifetime is how long a mark outlasts the latest fall. It is long because the leader does
	// not see a peer flap while it is held out, and ends so that a peer which is just down says so.
	markLifetime = 10 * time.Minute
)

// history is the recent falls of one peer. The zero value is that of a steady peer.
type history struct {
	// falls has the latest last, and at most fallsToFlap.
	falls []time.Time
	// delay is zero unless the peer flaps.
	delay time.Duration
}

// historyOf rebuilds a history from the mark of an earlier leader.
func historyOf(mark *v1alpha1.FlappingStatus, now time.Time) history {
	if mark == nil || !now.Before(mark.EndTime.Time) {
		return history{}
	}
	fell := mark.EndTime.Add(-markLifetime)
	if fell.After(now) {
		fell = now
	}
	return history{falls: []time.Time{fell}, delay: min(time.Duration(mark.DelaySeconds)*time.Second, maxDelay)}
}

func (h *history) flaps() bool { return h.delay > 0 }

func (h *history) addFall(at time.Time) {
	h.falls = slices.DeleteFunc(h.falls, func(fell time.Time) bool { return at.Sub(fell) > window })
	h.falls = append(h.falls[max(0, len(h.falls)-fallsToFlap+1):], at)
	if h.flaps() {
		h.delay = min(2*h.delay, maxDelay)
	} else if len(h.falls) == fallsToFlap {
		h.delay = firstDelay
	}
}

// mark returns the status.flapping that the history calls for, or nil. It returns the stored one
// while that will do, since each new one is a write.
func (h *history) mark(stored *v1alpha1.FlappingStatus, now time.Time) *v1alpha1.FlappingStatus {
	if !h.flaps() {
		return nil
	}
	end := h.falls[len(h.falls)-1].Add(markLifetime).Truncate(time.Second)
	seconds := int32(h.delay / time.Second)
	switch {
	case !now.Before(end):
		return nil
	case stored != nil && stored.DelaySeconds == seconds && now.Before(stored.EndTime.Time) && !stored.EndTime.After(end):
		return stored
	}
	return &v1alpha1.FlappingStatus{DelaySeconds: seconds, EndTime: metav1.NewTime(end)}
}
