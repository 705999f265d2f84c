//go:build e2e

package address_test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestAddressBootstrapKeepsNetworkCapabilitiesFromHAProxy(t *testing.T) {
	t.Parallel()
	const (
		unit     = "-all,+net_bind_service,+net_admin,+net_raw"
		withheld = 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW
	)
	for name, setpriv := range map[string][]string{
		"root": nil,
		// With noroot, user 0 is like any other. A user namespace may have no other.
		"ambient": {"--securebits=+noroot", "--no-new-privs", "--bounding-set=" + unit, "--inh-caps=" + unit, "--ambient-caps=" + unit},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newBootstrapSite(t)
			backend := framework.StartBackend(t, "a", s.Gateway)
			s.writeManifest(t, s.webManifest("a", backend.Address, backend.Port))
			h, command := s.addHost(t)
			command.Path, command.Args = framework.Tool(t, "setpriv", ""), append(append(setpriv, command.Path), command.Args...)
			h.Process = framework.Start(t, command)
			// To announce takes the two, and to listen on EdgePort takes CAP_NET_BIND_SERVICE.
			s.AwaitServed(t, s.address)

			for _, pid := range append(h.HAProxy().Workers(t), h.HAProxy().Master()) {
				for _, set := range []string{"CapInh", "CapPrm", "CapEff", "CapAmb"} {
					if got := capabilities(t, pid, set); got&withheld != 0 {
						t.Errorf("HAProxy's process %d has %s %#x", pid, set, got)
					}
				}
			}
			if got := capabilities(t, h.PID(), "CapEff"); got&withheld != withheld {
				t.Errorf("peer-balancer has %#x", got)
			}
		})
	}
}

func capabilities(t *testing.T, pid int, set string) uint64 {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	framework.Must(t, err)
	_, rest, _ := strings.Cut(string(status), set+":\t")
	text, _, _ := strings.Cut(rest, "\n")
	mask, err := strconv.ParseUint(text, 16, 64)
	framework.Must(t, err)
	return mask
}
