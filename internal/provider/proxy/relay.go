package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	bufferSize = 16 << 10

	// spliceSpan is how long one splice may last, and so how far the counts of bytes may lag.
	spliceSpan = time.Second

	// keepAliveAfter is when TCP keep-alives are turned on. Shorter connections save the system calls.
	keepAliveAfter = 15 * time.Second
)

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// relay copies both ways until both have ended, ctx ends, or neither side has
// sent anything for idleTimeout (if not zero). It closes backend.
func relay(ctx context.Context, client, backend *net.TCPConn, counts *totals, idleTimeout time.Duration) {
	defer backend.Close()

	// Close with a TCP reset, so that neither side takes a truncated stream for a whole one.
	cut := func() {
		_, _ = client.SetLinger(0), backend.SetLinger(0)
		_, _ = client.Close(), backend.Close()
	}
	defer context.AfterFunc(ctx, cut)()
	defer time.AfterFunc(keepAliveAfter, func() {
		config := net.KeepAliveConfig{Enable: true}
		_, _ = client.SetKeepAliveConfig(config), backend.SetKeepAliveConfig(config)
	}).Stop()

	var idle *idleTimer
	if idleTimeout > 0 {
		idle = newIdleTimer(idleTimeout, cut)
		defer idle.stop()
	}

	var (
		halfClosed atomic.Bool
		upstream   sync.WaitGroup
	)
	carry := func(to, from *net.TCPConn, copied *atomic.Uint64) {
		err := copyStream(to, from, copied, idle)
		if halfClosed.Swap(true) || errors.Is(err, net.ErrClosed) {
			return
		}
		_ = to.CloseWrite()
		if err != nil {
			// One side is gone. The other direction may still deliver what has
			// arrived, such as an early error response, but must not wait for more.
			_ = to.CloseRead()
		}
	}
	upstream.Go(func() { carry(backend, client, &counts.bytesSent) })
	carry(client, backend, &counts.bytesReceived)
	upstream.Wait()
}

// copyStream copies until from ends. It starts with a buffer and changes to
// splice(2) once that fills: splicing is faster for bulk, but needs a pipe, which
// short or quiet connections would only waste. With an idle timer it never splices,
// since the timer could not see the progress.
func copyStream(to, from *net.TCPConn, copied *atomic.Uint64, idle *idleTimer) error {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	for {
		n, err := from.Read(buffer[:])
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if idle != nil {
			idle.touch()
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return err
		}
		copied.Add(uint64(n))
		if n == bufferSize && idle == nil {
			if err := splice(to, from, copied); !errors.Is(err, os.ErrDeadlineExceeded) {
				return err
			}
		}
	}
}

// splice copies until from ends, or fails with os.ErrDeadlineExceeded after spliceSpan. The deadline
// is for reading only, and the pipe is emptied before each read, so no byte is lost in between.
func splice(to, from *net.TCPConn, copied *atomic.Uint64) error {
	// Setting a deadline fails only on a closed connection, which the next read reports.
	_ = from.SetReadDeadline(time.Now().Add(spliceSpan))
	n, err := to.ReadFrom(from)
	_ = from.SetReadDeadline(time.Time{})
	copied.Add(uint64(n))
	return err
}

// idleTimer calls a function once it has not been touched for its timeout.
type idleTimer struct {
	start time.Time
	// touched is the time of the last touch, since start.
	touched atomic.Int64

	mu    sync.Mutex
	timer *time.Timer
}

func newIdleTimer(timeout time.Duration, expired func()) *idleTimer {
	t := &idleTimer{start: time.Now()}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(timeout, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if left := time.Duration(t.touched.Load()) + timeout - time.Since(t.start); left <= 0 {
			expired()
		} else if t.timer != nil {
			t.timer.Reset(left)
		}
	})
	return t
}

func (t *idleTimer) touch() { t.touched.Store(int64(time.Since(t.start))) }

func (t *idleTimer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer.Stop()
	t.timer = nil
}
