//go:build e2e

package haproxy

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestHAProxyWithNoFreeCommandSlotIsReloaded(t *testing.T) {
	t.Parallel()
	l := startLocal(t)
	request, address := newRequest()
	l.ensure(t, request, startBackend(t, "a"))
	session, master, reloads := framework.OpenSession(t, address), l.Master(), l.Reloads(t)
	session.Expect(t, "a")

	// The master takes ten connections at once, and has no timeout for them.
	for range 10 {
		conn, err := net.Dial("unix", l.File("master.sock"))
		framework.Must(t, err)
		defer conn.Close()
	}
	framework.Eventually(t, "a reload", func() error {
		if l.Reloads(t) == reloads {
			return errors.New("there has been none")
		}
		return nil
	})
	session.Expect(t, "a")
	if l.Master() != master {
		t.Error("HAProxy was restarted")
	}
	l.ensure(t, request, startBackend(t, "b"))
	awaitReaches(t, address, "b")
}

func TestHAProxyWithAStuckMasterIsRestarted(t *testing.T) {
	t.Parallel()
	l := startLocal(t)
	request, address := newRequest()
	l.ensure(t, request, startBackend(t, "a"))
	master := l.Master()
	framework.Must(t, syscall.Kill(master, syscall.SIGSTOP))
	framework.Eventually(t, "a new master", func() error {
		if pid := l.Master(); pid == master || pid == 0 {
			return errors.New("there is none")
		}
		return nil
	})
	awaitReaches(t, address, "a")
	l.ensure(t, request, startBackend(t, "b"))
	awaitReaches(t, address, "b")
}
