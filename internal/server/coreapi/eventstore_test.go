package coreapi

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestTheOldestEventsAreSurplus(t *testing.T) {
	now := time.Now()
	for _, test := range []struct{ stale, fresh, want int }{
		{0, 0, 0}, {0, maxEvents, 0}, {0, maxEvents + 7, 7}, {3, 0, 3}, {3, 5, 3}, {3, maxEvents + 7, 10}, {9, maxEvents - 2, 9},
	} {
		// Newest first. The fresh ones are at the end of their TTL, and left to etcd.
		var events []corev1.Event
		for i := test.stale + test.fresh - 1; i >= 0; i-- {
			age := eventLifetime + time.Minute
			if i < test.stale {
				age = eventLifetime + 3*time.Minute
			}
			events = append(events, corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%05d", i)}, LastTimestamp: metav1.NewTime(now.Add(-age))})
		}
		got := surplus(events, now)
		if len(got) != test.want {
			t.Errorf("%+v: got %d", test, len(got))
		}
		for i, event := range got {
			if event.Name != fmt.Sprintf("%05d", i) {
				t.Errorf("%+v: %s is not among the oldest", test, event.Name)
			}
		}
	}
}
