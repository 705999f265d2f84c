//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	probePeriod = 4 * time.Millisecond
	// probeTimeout ends a probe before TCP would send its SYN again.
	probeTimeout = 900 * time.Millisecond
)

// prober is a client that makes a request on a new connection every probePeriod, however slow the answers.
type prober struct {
	stop    context.CancelFunc
	running sync.WaitGroup

	mu         sync.Mutex
	answeredAt time.Time
	longestGap time.Duration
	failures   int
}

// startProber probes framework.EdgePort of an IPv4 address from a machine, for a minute at most.
func startProber(t *testing.T, from *framework.Host, address netip.Addr) *prober {
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	p := &prober{stop: stop, answeredAt: time.Now()}
	t.Cleanup(func() { p.finish() })
	p.running.Go(func() {
		// One thread stays in the machine's namespace and only makes sockets, so that the client is cheap.
		err := from.Do(func() error {
			for tick := time.Tick(probePeriod); ctx.Err() == nil; <-tick {
				fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
				if err != nil {
					return err
				}
				p.running.Go(func() { p.note(probe(fd, address)) })
			}
			return nil
		})
		if err != nil {
			t.Error(err)
		}
	})
	return p
}

func probe(fd int, address netip.Addr) error {
	err := unix.Connect(fd, &unix.SockaddrInet4{Addr: address.As4(), Port: framework.EdgePort})
	conn := os.NewFile(uintptr(fd), "probe")
	defer conn.Close()
	if !errors.Is(err, unix.EINPROGRESS) && err != nil {
		return err
	}
	_ = conn.SetDeadline(time.Now().Add(probeTimeout))
	// The write waits for the connection.
	if _, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"); err != nil {
		return err
	}
	response, err := io.ReadAll(conn)
	return errors.Join(err, framework.HasText(string(response), "200 OK"))
}

func (p *prober) note(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		p.failures++
		return
	}
	now := time.Now()
	p.answeredAt, p.longestGap = now, max(p.longestGap, now.Sub(p.answeredAt))
}

// gap returns the longest time with no answer since the last call, which may be going on still.
func (p *prober) gap() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	longest := max(p.longestGap, time.Since(p.answeredAt))
	p.longestGap = 0
	return longest
}

func (p *prober) answeredSince(since time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.answeredAt.After(since)
}

// finish waits for the probes in flight, and returns how many have failed in all.
func (p *prober) finish() (failures int) {
	p.stop()
	p.running.Wait()
	return p.failures
}
