//go:build e2e

package framework

import (
	"bufio"
	"errors"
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
	conn, err := net.DialTimeout("tcp", address, Timeout)
	Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	s := &Session{Conn: conn, reader: bufio.NewReader(conn)}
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
	if got, err := s.get(); got != backend {
		t.Fatalf("the open connection to %s was disturbed: got %q, %v", backend, got, err)
	}
}

// AwaitCut waits until the other end closes the connection.
func (s *Session) AwaitCut(t testing.TB) {
	t.Helper()
	_ = s.SetDeadline(time.Now().Add(sessionTimeout))
	if _, err := s.reader.ReadByte(); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the connection was not cut: %v", err)
	}
}
