package proxy

import (
	"container/list"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// A flow counts as a session once it has been in use for this long, and has carried this many datagrams.
// Time alone would not do, because clients that send one query from each port soon use their ports again.
const (
	lastingAfter     = time.Second
	lastingDatagrams = 16
)

// FlowCounts describes the UDP flows of all balancers together.
type FlowCounts struct {
	Open, Limit int
	// Expired flows were idle for their timeout. Evicted ones made room for a new flow at the limit.
	Expired, Evicted uint64
}

// FlowCounter is a provider that relays UDP in this process.
type FlowCounter interface{ Flows() FlowCounts }

// flowTable bounds the flows of all balancers, and knows which have been idle longest.
//
// Each listener has one queue of brief flows and one of lasting flows, and the longest queue of all gives up
// a flow for a new one. So a flood of queries evicts its own flows before any session or other balancer's query.
type flowTable struct {
	mu        sync.Mutex
	current   FlowCounts
	listeners sets.Set[*udpListener]
}

func newFlowTable(limit int) *flowTable {
	return &flowTable{current: FlowCounts{Limit: limit}, listeners: sets.New[*udpListener]()}
}

func (t *flowTable) counts() FlowCounts {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.current
}

func (t *flowTable) addListener(l *udpListener) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.listeners.Insert(l)
}

// removeListener closes the listener's flows. It must open no more.
func (t *flowTable) removeListener(l *udpListener) {
	var flows []*flow
	t.mu.Lock()
	t.listeners.Delete(l)
	for _, queue := range []*list.List{&l.brief, &l.lasting} {
		for queue.Len() > 0 {
			flows = append(flows, t.removeOldest(queue))
		}
	}
	t.mu.Unlock()
	for _, f := range flows {
		f.close()
	}
}

// use returns the flow that takes a client's datagrams, or nil, and marks it active.
func (t *flowTable) use(l *udpListener, key flowKey) *flow {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := l.flows[key]
	if f == nil || f.lifetime.Err() != nil {
		return nil
	}
	f.markActive(time.Now())
	return f
}

// touch marks a flow active, unless it is closed.
func (t *flowTable) touch(f *flow) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.queue != nil {
		f.markActive(time.Now())
	}
}

// markActive needs flowTable.mu.
func (f *flow) markActive(now time.Time) {
	f.active, f.datagrams = now, f.datagrams+1
	if f.queue == &f.listener.brief && f.datagrams >= lastingDatagrams && now.Sub(f.opened) >= lastingAfter {
		f.queue.Remove(f.place)
		f.queue = &f.listener.lasting
		f.place = f.queue.PushBack(f)
	} else {
		f.queue.MoveToBack(f.place)
	}
}

// add takes a new flow, and at the limit closes another.
func (t *flowTable) add(f *flow) {
	var evicted *flow
	t.mu.Lock()
	if t.current.Open >= t.current.Limit {
		evicted = t.removeOldest(t.longestQueue())
		t.current.Evicted++
	}
	l, now := f.listener, time.Now()
	f.opened, f.active, f.queue, f.place = now, now, &l.brief, l.brief.PushBack(f)
	l.flows[f.key] = f
	t.current.Open++
	t.mu.Unlock()
	if evicted != nil {
		evicted.close()
	}
}

func (t *flowTable) longestQueue() (longest *list.List) {
	for l := range t.listeners {
		for _, queue := range []*list.List{&l.brief, &l.lasting} {
			if longest == nil || queue.Len() > longest.Len() {
				longest = queue
			}
		}
	}
	return longest
}

// expireIfIdle removes a flow that has been idle for the timeout. For any other it returns when that could next be so.
func (t *flowTable) expireIfIdle(f *flow, timeout time.Duration) (deadline time.Time, expired bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if deadline = f.active.Add(timeout); time.Now().Before(deadline) {
		return deadline, false
	}
	if t.unlink(f) {
		t.current.Expired++
	}
	return deadline, true
}

func (t *flowTable) remove(f *flow) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unlink(f)
}

func (t *flowTable) removeOldest(queue *list.List) *flow {
	f := queue.Front().Value.(*flow)
	t.unlink(f)
	return f
}

// unlink reports whether the flow was still in the table.
func (t *flowTable) unlink(f *flow) bool {
	if f.queue == nil {
		return false
	}
	f.queue.Remove(f.place)
	f.queue = nil
	t.current.Open--
	if f.listener.flows[f.key] == f {
		delete(f.listener.flows, f.key)
	}
	return true
}
