package events

import (
	"sync"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"
)

const (
	// After its burst, a kind may store one Event every refillPeriod, and a topic one every topicRefillPeriod.
	refillPeriod      = time.Second
	topicRefillPeriod = 10 * time.Second
	// topicsPerBurst is how many topics it takes to use up the burst of their kind.
	topicsPerBurst = 4
	// maxTopics is more than can store an Event in the time that a topic's limit takes to refill.
	maxTopics = 4096
)

// topic is one reason of one object. Each has a limit, so that an object that flaps leaves
// room for the others, and a binding whose many backends all fail can still say that it is not Ready.
type topic struct {
	object types.UID
	reason string
}

// queue has the Events of one kind that wait to be stored, and counts those that its limits keep out.
type queue struct {
	kind    string
	waiting chan *corev1.Event
	// firstDrop gets a value when dropped turns from zero.
	firstDrop chan struct{}

	mu      sync.Mutex
	overall *rate.Limiter
	// byTopic has a *rate.Limiter for each topic.
	byTopic     *lru.Cache
	dropped     int
	lastDropped corev1.ObjectReference
}

func newQueue(kind string, burst int) *queue {
	return &queue{
		kind: kind, waiting: make(chan *corev1.Event, burst), firstDrop: make(chan struct{}, 1),
		overall: rate.NewLimiter(rate.Every(refillPeriod), burst), byTopic: lru.New(maxTopics),
	}
}

// offer queues an Event, or counts it as dropped.
func (q *queue) offer(event *corev1.Event) {
	if !q.allow(event) {
		q.drop(event)
		return
	}
	select {
	case q.waiting <- event:
	default:
		q.drop(event)
	}
}

// allow charges an Event to both limits, or to neither.
func (q *queue) allow(event *corev1.Event) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.overall.Tokens() < 1 {
		return false
	}
	key := topic{event.InvolvedObject.UID, event.Reason}
	own, known := q.byTopic.Get(key)
	if !known {
		own = rate.NewLimiter(rate.Every(topicRefillPeriod), q.overall.Burst()/topicsPerBurst)
		q.byTopic.Add(key, own)
	}
	return own.(*rate.Limiter).Allow() && q.overall.Allow()
}

func (q *queue) drop(event *corev1.Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.lastDropped = event.InvolvedObject
	if q.dropped++; q.dropped == 1 {
		select {
		case q.firstDrop <- struct{}{}:
		default:
		}
	}
}

// takeDropped returns how many Events were dropped since the last call, and whose the last was.
func (q *queue) takeDropped() (count int, last corev1.ObjectReference) {
	q.mu.Lock()
	defer q.mu.Unlock()
	count, q.dropped = q.dropped, 0
	return count, q.lastDropped
}
