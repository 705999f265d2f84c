package heartbeat

import (
	"net/http"
	"time"
)

// workerIdleTime is how long a worker waits for another request before it ends.
// It is short because idle workers get requests in turn: with a long wait, a trickle
// of requests would keep alive every worker that a burst had started.
const workerIdleTime = 100 * time.Millisecond

// withWorkers serves requests on goroutines that are reused. The handler
// chain needs a deep stack. Each peer's connection would otherwise grow one of its
// own, at every heartbeat, and keep it until garbage collection shrinks it.
func withWorkers(handler http.Handler) http.Handler {
	idle := make(chan func())
	work := func(job func()) {
		for timer := time.NewTimer(workerIdleTime); ; timer.Reset(workerIdleTime) {
			job()
			select {
			case job = <-idle:
			case <-timer.C:
				return
			}
		}
	}
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		done := make(chan any, 1)
		job := func() {
			defer func() { done <- recover() }()
			handler.ServeHTTP(w, req)
		}
		select {
		case idle <- job:
		default:
			go work(job)
		}
		// Panic again here, where net/http recovers. On the worker it would end the process.
		if cause := <-done; cause != nil {
			panic(cause)
		}
	})
}
