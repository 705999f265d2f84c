//go:build e2e

// Package haproxy tests the haproxy and remote providers and peer-balancer with a real HAProxy.
package haproxy

import (
	"bufio"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run than there are cores.
	_ = flag.Set("test.parallel", "4")
	framework.Main(m)
}

// instance looks at an HAProxy from outside, through the state directory that it names.
type instance string

// newInstance kills the HAProxy of a directory when the test ends. Call it before
// starting whatever would start HAProxy again.
func newInstance(t testing.TB, dir string) instance {
	h := instance(dir)
	t.Cleanup(h.kill)
	return h
}

func (h instance) path(name string) string { return filepath.Join(string(h), name) }

func (h instance) master() int {
	content, _ := os.ReadFile(h.path("haproxy.pid"))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(content)))
	return pid
}

// kill ends the master and its workers, which are a process group.
func (h instance) kill() {
	if pid := h.master(); pid > 1 {
		_ = syscall.Kill(-pid, syscall.SIGKILL)
	}
}

// ask waits out a reload, during which the master does not answer.
func (h instance) ask(t testing.TB, socket, command, expected string) (reply string) {
	t.Helper()
	framework.Eventually(t, "HAProxy to answer "+command, func() error {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: h.path(socket)})
		if err != nil {
			return err
		}
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
		_, _ = fmt.Fprintln(conn, command)
		_ = conn.CloseWrite()
		content, err := io.ReadAll(conn)
		if reply = string(content); err == nil && !strings.Contains(reply, expected) {
			err = fmt.Errorf("it said %q", reply)
		}
		return err
	})
	return reply
}

func (h instance) command(t testing.TB, command string) string {
	t.Helper()
	return h.ask(t, "runtime.sock", command, "")
}

func (h instance) reloads(t testing.TB) int {
	t.Helper()
	n, err := strconv.Atoi(regexp.MustCompile(`master +(\d+)`).FindStringSubmatch(h.ask(t, "master.sock", "show proc", " master "))[1])
	framework.Must(t, err)
	return n
}

// workers returns the process IDs of the workers, the current one first.
func (h instance) workers(t testing.TB) (pids []int) {
	t.Helper()
	for _, match := range regexp.MustCompile(`(?m)^(\d+) +worker`).FindAllStringSubmatch(h.ask(t, "master.sock", "show proc", " master "), -1) {
		pid, _ := strconv.Atoi(match[1])
		pids = append(pids, pid)
	}
	return pids
}

// servers returns each server of the running worker that has a weight, as "proxy/name address:port weight".
func (h instance) servers(t testing.TB) (servers []string) {
	t.Helper()
	for line := range strings.Lines(h.ask(t, "runtime.sock", "show servers state", "1\n")) {
		if f := strings.Fields(line); len(f) > 18 && f[0] != "#" && f[7] != "0" {
			servers = append(servers, fmt.Sprintf("%s/%s %s:%s %s", f[1], f[3], f[4], f[18], f[7]))
		}
	}
	slices.Sort(servers)
	return servers
}

// session is one HTTP connection that a test keeps open.
type session struct {
	net.Conn
	reader *bufio.Reader
}

func openSession(t testing.TB, address string) *session {
	t.Helper()
	conn, err := net.DialTimeout("tcp", address, framework.Timeout)
	framework.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	s := &session{Conn: conn, reader: bufio.NewReader(conn)}
	_, err = s.get()
	framework.Must(t, err)
	return s
}

// get returns the name of the backend.
func (s *session) get() (string, error) {
	_ = s.SetDeadline(time.Now().Add(30 * time.Second))
	_, _ = io.WriteString(s, "GET / HTTP/1.1\r\nHost: test\r\n\r\n")
	response, err := http.ReadResponse(s.reader, nil)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	name, err := io.ReadAll(response.Body)
	return string(name), err
}

func (s *session) expect(t testing.TB, backend string) {
	t.Helper()
	if got, err := s.get(); got != backend {
		t.Fatalf("the open connection to %s was disturbed: got %q, %v", backend, got, err)
	}
}

func (s *session) awaitCut(t testing.TB) {
	t.Helper()
	_ = s.SetDeadline(time.Now().Add(30 * time.Second))
	if _, err := s.reader.ReadByte(); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("the connection was not cut: %v", err)
	}
}

// reaches checks that new connections go to exactly these backends, given in order.
func reaches(address string, want ...string) error {
	var got []string
	for range 4 * len(want) {
		name, err := framework.Get(nil, "http://"+address)
		if err != nil {
			return err
		}
		got = append(got, name)
	}
	slices.Sort(got)
	if got = slices.Compact(got); !slices.Equal(got, want) {
		return fmt.Errorf("%s leads to %q, want %q", address, got, want)
	}
	return nil
}

func awaitReaches(t testing.TB, address string, want ...string) {
	t.Helper()
	framework.Within(t, 30*time.Second, "traffic to follow", func() error { return reaches(address, want...) })
}

func loopback(port int) string { return framework.HostPort(framework.Loopback, port) }

func occupy(t testing.TB, port int) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", loopback(port))
	framework.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}
