//go:build e2e

package framework

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// HAProxy is the path of a provider's state directory. Its methods inspect the HAProxy that runs there,
// through the PID file and the sockets in it.
type HAProxy string

// HAProxyIn returns the HAProxy of a state directory, and kills it when the test ends. Cleanups run in reverse
// order, so call this before starting the provider, which would otherwise restart HAProxy.
func HAProxyIn(t testing.TB, dir string) HAProxy {
	h := HAProxy(dir)
	t.Cleanup(func() { _ = h.Signal(syscall.SIGKILL) })
	return h
}

// File returns the path of a file in the state directory.
func (h HAProxy) File(name string) string { return filepath.Join(string(h), name) }

// Master returns the process ID of the latest master, or 0 if there has been none.
func (h HAProxy) Master() int {
	content, _ := os.ReadFile(h.File("haproxy.pid"))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(content)))
	return pid
}

// Signal signals the master and its workers, which are a process group.
func (h HAProxy) Signal(signal syscall.Signal) error {
	pid := h.Master()
	if pid <= 1 {
		return fmt.Errorf("no HAProxy has run in %s", h)
	}
	return syscall.Kill(-pid, signal)
}

// ask retries until the reply contains expected, because the master does not answer during a reload.
func (h HAProxy) ask(t testing.TB, socket, command, expected string) (reply string) {
	t.Helper()
	Eventually(t, "HAProxy to answer "+command, func() error {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: h.File(socket)})
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		_ = conn.SetDeadline(time.Now().Add(requestTimeout))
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

// Ask returns the current worker's reply to a command.
func (h HAProxy) Ask(t testing.TB, command string) string {
	t.Helper()
	return h.ask(t, "runtime.sock", command, "")
}

// Reloads returns how often the master has reloaded.
func (h HAProxy) Reloads(t testing.TB) int {
	t.Helper()
	n, err := strconv.Atoi(regexp.MustCompile(`master +(\d+)`).FindStringSubmatch(h.ask(t, "master.sock", "show proc", " master "))[1])
	Must(t, err)
	return n
}

// Workers returns the process IDs of the workers, the current one first.
func (h HAProxy) Workers(t testing.TB) (pids []int) {
	t.Helper()
	for _, match := range regexp.MustCompile(`(?m)^(\d+) +worker`).FindAllStringSubmatch(h.ask(t, "master.sock", "show proc", " master "), -1) {
		pid, _ := strconv.Atoi(match[1])
		pids = append(pids, pid)
	}
	return pids
}

// Servers returns the current worker's servers whose weight is above 0, as "proxy/name address:port weight".
func (h HAProxy) Servers(t testing.TB) (servers []string) {
	t.Helper()
	for line := range strings.Lines(h.ask(t, "runtime.sock", "show servers state", "1\n")) {
		if f := strings.Fields(line); len(f) > 18 && f[0] != "#" && f[7] != "0" {
			servers = append(servers, fmt.Sprintf("%s/%s %s:%s %s", f[1], f[3], f[4], f[18], f[7]))
		}
	}
	slices.Sort(servers)
	return servers
}
