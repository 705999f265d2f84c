//go:build e2e

package framework

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"testing"
	"time"
)

const sessionTimeout = 30 * time.Second

// Session is one connection to a Backend, which a test keeps open.
type Session struct {
	net.Conn
	// Backend is the name of the backend that it reached.
	Backend string

	reader *bufio.Reader
}

// OpenSession connects, and makes one request.
func OpenSession(t testing.TB, address string) *Session {
	t.Helper()
	return OpenSessionFrom(t, "", address)
}

// OpenSessionFrom is OpenSession from a client IP, such as 127.0.0.9. With an empty one the kernel chooses.
func OpenSessionFrom(t testing.TB, client, address string) *Session {
	t.Helper()
	conn, err := dialerFrom(client).Dial("tcp", address)
	Must(t, err)
	return newSession(t, conn)
}

// OpenSession is the package's OpenSession from h.
func (h *Host) OpenSession(t testing.TB, address string) *Session {
	t.Helper()
	conn, err := h.Dial(address, Timeout)
	Must(t, err)
	return newSession(t, conn)
}

func newSession(t testing.TB, conn net.Conn) *Session {
	t.Helper()
	t.Cleanup(func() { _ = conn.Close() })
	s := &Session{Conn: conn, reader: bufio.NewReader(conn)}
	var err error
	s.Backend, err = s.get()
	Must(t, err)
	return s
}

func (s *Session) get() (string, error) {
	_ = s.SetDeadline(time.Now().Add(sessionTimeout))
	_, _ = io.WriteString(s, "GET / HTTP/1.1\r\nHost: test\r\n\r\n")
	response, err := http.ReadResponse(s.reader, nil)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	name, err := io.ReadAll(response.Body)
	return string(name), err
}

// Expect ends the test unless that backend answers another request.
func (s *Session) Expect(t testing.TB, backend string) {
	t.Helper()
	Must(t, s.answeredBy(backend))
}

// Check makes another request, and returns an error unless the session's backend answers it.
func (s *Session) Check() error { return s.answeredBy(s.Backend) }

func (s *Session) answeredBy(backend string) error {
	got, err := s.get()
	if err != nil {
		return fmt.Errorf("the open connection to %s was cut: %w", backend, err)
	}
	if got != backend {
		return fmt.Errorf("the open connection to %s was answered by %q", backend, got)
	}
	return nil
}

// AwaitCut waits until the other end closes the connection.
func (s *Session) AwaitCut(t testing.TB) {
	t.Helper()
	_ = s.SetDeadline(time.Now().Add(sessionTimeout))
	if _, err := s.reader.ReadByte(); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the connection was not cut: %v", err)
	}
}
