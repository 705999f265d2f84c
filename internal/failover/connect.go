package failover

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"
)

// connectDelay is how long a request waits for a connection to one server before it also tries the
// next.
const connectDelay = 300 * time.Millisecond

// sendToFirstConnected connects to the current server, and to further ones while it has no
// connection. The request goes to the first that completes a handshake, so a write is not repeated
// because the server is slow to carry it out.
func (t *Transport) sendToFirstConnected(request *http.Request) (server int, _ *http.Response, _ error) {
	type result struct {
		attempt  int
		response *http.Response
		err      error
	}
	const none = -1
	var winner atomic.Int64
	winner.Store(none)
	servers := len(t.URLs())
	first, count := t.Current(), servers
	results := make(chan result, count)
	var cancels []context.CancelFunc
	defer func() {
		for attempt, cancel := range cancels {
			// The winner's context must last until its response has been read.
			if int64(attempt) != winner.Load() {
				cancel()
			}
		}
	}()

	if request.Body != nil && request.GetBody == nil {
		count = 1 // the body can be read only once
	}
	start := func() {
		attempt := len(cancels)
		if attempt == count || winner.Load() != none {
			return
		}
		ctx, cancel := context.WithCancel(request.Context())
		cancels = append(cancels, cancel)
		go func() {
			response, err := t.sendCopy(ctx, request, (first+attempt)%servers, func() {
				if !winner.CompareAndSwap(none, int64(attempt)) && winner.Load() != int64(attempt) {
					cancel()
				}
			})
			if err == nil && winner.Load() != int64(attempt) {
				_ = response.Body.Close()
			}
			results <- result{attempt, response, err}
		}()
	}

	ticker := time.NewTicker(connectDelay)
	defer ticker.Stop()
	start()
	for failed := 0; ; {
		select {
		case <-ticker.C:
		case r := <-results:
			if failed++; int64(r.attempt) == winner.Load() || failed == count {
				return (first + r.attempt) % servers, r.response, r.err
			}
		}
		start()
	}
}

// sendCopy is send with a body of its own, if the request can provide one.
func (t *Transport) sendCopy(ctx context.Context, request *http.Request, server int, connected func()) (*http.Response, error) {
	if request.GetBody != nil {
		body, err := request.GetBody()
		if err != nil {
			return nil, err
		}
		request = request.WithContext(ctx)
		request.Body = body
	}
	return t.send(ctx, request, server, connected)
}
