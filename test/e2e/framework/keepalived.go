//go:build e2e

package framework

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// Keepalived is a running keepalived. Its VRRP is in a child process.
type Keepalived struct{ *Process }

// StartKeepalived runs keepalived for addresses of one family, with its default timers. As in the manual, a
// machine that returns takes nothing back.
func (m *Station) StartKeepalived(t testing.TB, addresses ...netip.Addr) Keepalived {
	t.Helper()
	var list strings.Builder
	for _, address := range addresses {
		fmt.Fprintln(&list, address)
	}
	config := WriteFile(t, "keepalived.conf", fmt.Sprintf(`
vrrp_instance edge {
    interface eth0
    virtual_router_id 51
    state BACKUP
    nopreempt
    virtual_ipaddress {
        %s
    }
}
`, &list))
	dir := filepath.Dir(config)
	return Keepalived{Start(t, Command{Name: "keepalived-" + m.Name, Path: Tool(t, "keepalived", ""), Host: m.Host, Args: []string{
		"--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file=" + config,
		"--pid=" + filepath.Join(dir, "main.pid"), "--vrrp_pid=" + filepath.Join(dir, "vrrp.pid"),
	}})}
}

// SignalAll signals both of its processes.
func (k Keepalived) SignalAll(t testing.TB, signal syscall.Signal) {
	t.Helper()
	Must(t, syscall.Kill(-k.PID(), signal))
}
