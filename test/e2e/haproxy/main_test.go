//go:build e2e

// Package haproxy tests the haproxy and remote providers and peer-balancer with a real HAProxy.
package haproxy

import (
	"flag"
	"fmt"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run than there are cores.
	_ = flag.Set("test.parallel", "4")
	framework.Main(m)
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
