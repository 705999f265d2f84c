package server

import (
	"net/http"
	"time"
)

// workerIdleTime is how long a worker waits for another request before it ends.
// Workers take turns, so all those of a burst stay if each gets one in this time.
const workerIdleTime = 100 * time.Millisecond

// withWorkers serves requests on goroutines that are reused. The handler
// chain needs a deep stack. Each peer's connection would otherwise grow one of its
// own, at every heartbeat, and keep it until the next collections shrink it.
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
		// Only on the connection's goroutine does a panic end just this request.
		if cause := <-done; cause != nil {
			panic(cause)
		}
	})
}
