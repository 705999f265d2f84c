//go:build e2e

package machine

import (
	_ "embed"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/system/nodeprep"
)

//go:embed boot.sh
var bootScript string

var isInit = regexp.MustCompile(`(?m)^NSpid:.*\t1$`)

// PowerOn boots a machine that is off, and waits until systemd has started or given up on every unit. Only
// the disk is left of the last boot.
func (m *Machine) PowerOn(t testing.TB) {
	t.Helper()
	if m.cgroup != "" {
		t.Fatalf("%s is already on", m.Name)
	}
	m.cgroup = newCgroup(t)
	mac := fmt.Sprintf("02:00:00:00:02:%02x", netip.MustParseAddr(m.Address).As4()[3])
	nspawn := framework.Command{Name: m.Name + "-console", Path: "sh", Env: []string{"SYSTEMD_NSPAWN_API_VFS_WRITABLE=network"}}
	nspawn.Args = slices.Concat([]string{
		"-c", `echo $$ >"$0/cgroup.procs" && exec unshare --cgroup --mount --net "$@"`, m.cgroup,
		"sh", "-c", bootScript, "boot.sh", bridge, m.port(), mac, m.Address, Gateway,
		framework.Tool(t, "systemd-nspawn", ""), "--boot", "--directory=" + m.disk, "--machine=" + m.Name,
		"--keep-unit", "--register=no", "--link-journal=no", "--resolv-conf=off", "--timezone=off", "--console=read-only",
		"--network-namespace-path=/proc/self/ns/net", "--capability=CAP_NET_ADMIN",
	}, m.nspawnArgs, []string{"systemd.show_status=error"})
	if m.process == nil {
		m.process = framework.Start(t, nspawn)
	} else {
		m.process.Command = nspawn
		m.process.Start(t)
	}
	m.process.Await(t, m.Name+" to boot", func() error {
		state, err := m.Try("systemctl is-system-running --wait")
		if strings.TrimSpace(state) == "degraded" {
			return nil
		}
		return err
	})
}

// Reboot shuts the machine down cleanly and boots it again.
func (m *Machine) Reboot(t testing.TB) {
	t.Helper()
	m.Shutdown(t)
	m.PowerOn(t)
}

// Shutdown has systemd stop every unit, and waits until the machine is off.
func (m *Machine) Shutdown(t testing.TB) {
	t.Helper()
	// The shutdown may kill systemctl before it exits.
	_, _ = m.Try("systemctl poweroff")
	if code := m.process.Wait(t); code != 0 {
		t.Fatalf("systemd-nspawn for %s exited with %d", m.Name, code)
	}
	m.LosePower(t)
}

// LosePower ends all of the machine's processes at once, and no packet tells the others. Unlike in a real
// power cut, writes that were not synced are kept.
func (m *Machine) LosePower(t testing.TB) {
	t.Helper()
	if m.cgroup == "" {
		return
	}
	// The link goes first, or the kernel would close the machine's connections in good order. After a shutdown
	// it may be gone already.
	_, _ = framework.Run(framework.Command{Path: framework.Tool(t, "ip", ""), Args: []string{"link", "del", m.port()}}, "")
	framework.Must(t, os.WriteFile(filepath.Join(m.cgroup, "cgroup.kill"), []byte("1"), 0))
	if m.process != nil {
		m.process.Wait(t)
	}
	nodeprep.RemoveCgroup(t, m.cgroup)
	m.cgroup = ""
}

// port is the bridge's end of the machine's link.
func (m *Machine) port() string { return "m" + m.Address }

// initPID returns the process ID of the machine's systemd.
func (m *Machine) initPID() (string, error) {
	if m.cgroup == "" {
		return "", errors.New(m.Name + " is off")
	}
	procs, err := os.ReadFile(filepath.Join(m.cgroup, "payload", "init.scope", "cgroup.procs"))
	if err != nil {
		return "", err
	}
	// A child that systemd has just forked is in the same cgroup for a moment.
	for pid := range strings.FieldsSeq(string(procs)) {
		status, _ := os.ReadFile("/proc/" + pid + "/status")
		if isInit.Match(status) {
			return pid, nil
		}
	}
	return "", errors.New("systemd does not run on " + m.Name)
}
