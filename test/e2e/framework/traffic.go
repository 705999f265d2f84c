//go:build e2e

package framework

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"
)

const (
	requestTimeout = 10 * time.Second
	// maxLoadDuration bounds a Load that a stuck test never stops. Reaching it counts as a failed request.
	maxLoadDuration = 30 * time.Minute
)

// Backend is an HTTP server in the test process that answers with its name.
type Backend struct {
	Name    string
	Address string
	Port    int

	server *http.Server
}

// StartBackend starts a backend on a free port of address.
func StartBackend(t testing.TB, name, address string) *Backend {
	t.Helper()
	requireIsolation(t)
	b := &Backend{Name: name, Address: address, Port: FreePort()}
	b.server = &http.Server{ReadHeaderTimeout: Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, name)
	})}
	listener, err := net.Listen("tcp", HostPort(address, b.Port))
	Must(t, err)
	go func() { _ = b.server.Serve(listener) }()
	t.Cleanup(b.Close)
	return b
}

// Close closes the listener and every connection.
func (b *Backend) Close() { _ = b.server.Close() }

// Dial returns nil if a TCP connection can be made.
func Dial(hostPort string) error {
	conn, err := net.DialTimeout("tcp", hostPort, time.Second)
	if err != nil {
		return err
	}
	return conn.Close()
}

// Get returns the body of a response, and an error unless its status is 200. With a nil client it uses a new
// connection, so that net/http cannot hide a failure by retrying.
func Get(client *http.Client, url string) (string, error) {
	if client == nil {
		client = &http.Client{Timeout: requestTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
	}
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("GET %s: %s: %s", url, response.Status, body)
	}
	return string(body), err
}

// Reaches checks that new connections to url go to all of these backends and no other.
func Reaches(url string, backends ...string) error {
	var got []string
	for range 4 * len(backends) {
		name, err := Get(nil, url)
		if err != nil {
			return err
		}
		got = append(got, name)
	}
	slices.Sort(got)
	if got = slices.Compact(got); !slices.Equal(got, slices.Sorted(slices.Values(backends))) {
		return fmt.Errorf("%s leads to %q, want %q", url, got, backends)
	}
	return nil
}

// LoadResult is the outcome of a Load.
type LoadResult struct {
	// Succeeded counts the requests that did not fail, and Answers counts them by answer.
	Succeeded int
	Answers   map[string]int
	Failures  []error
}

// Load makes requests at a steady rate, however slow the answers, and retries none.
type Load struct {
	stop    context.CancelFunc
	running sync.WaitGroup

	mu     sync.Mutex
	result LoadResult
}

// StartHTTPLoad gets url perSecond times a second, each time on a new connection.
func StartHTTPLoad(t testing.TB, perSecond int, url string) *Load {
	t.Helper()
	return StartLoad(t, perSecond, func(context.Context) (string, error) { return Get(nil, url) })
}

// StartLoad calls request perSecond times a second until Stop. Each call times out after ten seconds.
func StartLoad(t testing.TB, perSecond int, request func(context.Context) (answer string, err error)) *Load {
	t.Helper()
	requireIsolation(t)
	ctx, stop := context.WithTimeout(context.Background(), maxLoadDuration)
	l := &Load{stop: stop, result: LoadResult{Answers: map[string]int{}}}
	// The first goes at once, since the change under test may be over before the first tick.
	l.running.Go(func() { l.send(request) })
	l.running.Go(func() {
		ticker := time.NewTicker(time.Second / time.Duration(perSecond))
		defer ticker.Stop()
		for {
			select {
			case <-ctx.Done():
				if errors.Is(ctx.Err(), context.DeadlineExceeded) {
					l.send(func(context.Context) (string, error) {
						return "", fmt.Errorf("the load ran out after %v", maxLoadDuration)
					})
				}
				return
			case <-ticker.C:
				l.running.Go(func() { l.send(request) })
			}
		}
	})
	t.Cleanup(func() { l.Stop() })
	return l
}

func (l *Load) send(request func(context.Context) (string, error)) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	started := time.Now()
	answer, err := request(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.result.Failures = append(l.result.Failures, fmt.Errorf("sent at %s: %w", started.Format("15:04:05.000"), err))
		return
	}
	l.result.Succeeded++
	l.result.Answers[answer]++
}

// Stop ends the load, waits for the requests in flight and returns the outcome.
func (l *Load) Stop() LoadResult {
	l.stop()
	l.running.Wait()
	return l.result
}

// StopClean is Stop, and fails the test unless there were requests and none failed.
func (l *Load) StopClean(t testing.TB) LoadResult {
	t.Helper()
	result := l.Stop()
	if failed := len(result.Failures); failed > 0 || result.Succeeded == 0 {
		t.Errorf("%d requests succeeded and %d failed: %q", result.Succeeded, failed, result.Failures[:min(failed, 5)])
	}
	return result
}
