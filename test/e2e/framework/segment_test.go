//go:build e2e

package framework_test

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestFrameworkSplitsAndHealsASegment(t *testing.T) {
	segment := framework.NewSegment(t)
	a, b, c := segment.NewStation(t, "a"), segment.NewStation(t, "b"), segment.NewStation(t, "c")
	for _, host := range []*framework.Host{nil, b.Host, c.Host} {
		framework.Must(t, host.Do(func() error {
			listener, err := net.Listen("tcp", ":80")
			if err == nil {
				t.Cleanup(func() { _ = listener.Close() })
			}
			return err
		}))
	}
	expect := func(reachable bool, addresses ...string) {
		t.Helper()
		for _, address := range addresses {
			dial := func() error {
				conn, err := a.Dial(framework.HostPort(address, 80), 200*time.Millisecond)
				if err == nil {
					err = conn.Close()
				}
				return err
			}
			if reachable {
				framework.Eventually(t, "a connection", dial)
			} else if dial() == nil {
				t.Errorf("a reaches %s", address)
			}
		}
	}
	expect(true, segment.Gateway, segment.Gateway6, b.Address, b.Address6, c.Address, c.Address6)

	heal := segment.Partition(t, a, b)
	expect(true, b.Address, b.Address6)
	expect(false, segment.Gateway, segment.Gateway6, c.Address, c.Address6)
	heal()

	b.Cut(t)
	expect(false, b.Address, b.Address6)
	b.Forget(t)
	_, err := b.Dial(framework.HostPort(segment.Gateway, 80), 200*time.Millisecond)
	if entry := b.IP(t, "neighbour show "+segment.Gateway); err == nil || strings.Contains(entry, "lladdr") {
		t.Errorf("a machine that is cut off finds the gateway: %s", entry)
	}
	b.Heal(t)
	allow := b.DropInput(t, "tcp dport 80")
	expect(false, b.Address, b.Address6)
	allow()
	plugIn := b.Unplug(t)
	expect(false, b.Address, b.Address6)
	plugIn()
	expect(true, segment.Gateway, b.Address, b.Address6, c.Address)
}

func TestFrameworkRecordsWhoHadAnAddress(t *testing.T) {
	segment, start := framework.NewSegment(t), time.Now()
	a, b := segment.NewStation(t, "a"), segment.NewStation(t, "b")
	moved, shared := segment.Spare4(0), segment.Spare6(0)
	a.IP(t, fmt.Sprint("address add ", moved, " dev eth0"))
	a.IP(t, fmt.Sprint("address replace ", moved, " dev eth0 valid_lft 100 preferred_lft 100"))
	a.IP(t, fmt.Sprint("address add ", shared, " dev lo nodad"))
	b.IP(t, fmt.Sprint("address add ", shared, " dev eth0 nodad"))
	framework.Eventually(t, "the record of IPv6, which the kernel sends later", func() error {
		if changes := segment.Changes(t, shared, start); !changes.Shared() || changes.SharedFor() == 0 {
			return fmt.Errorf("it is %v", changes)
		}
		return nil
	})
	a.Forget(t)
	b.IP(t, fmt.Sprint("address add ", moved, " dev eth0"))

	changes := segment.Changes(t, moved, start)
	var got []string
	for _, change := range changes {
		got = append(got, strings.Fields(change.String())[1])
	}
	if strings.Join(got, " ") != "+a -a +b" || changes.Shared() {
		t.Errorf("%s has the changes %+v", moved, changes)
	}
	if got := fmt.Sprint(segment.Holders(t, moved), segment.Holders(t, shared)); got != "[b] [b]" {
		t.Errorf("the holders are %s", got)
	}
}
