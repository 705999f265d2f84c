//go:build e2e

package address_test

import (
	"flag"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var busyTime = flag.Duration("busy", 3*time.Second, "how long TestAddressStaysPutOnBusyCores keeps the cores busy, at most 25m")

// It is not parallel, and so runs before the others.
func TestAddressStaysPutOnBusyCores(t *testing.T) {
	if *busyTime <= 0 || *busyTime > 25*time.Minute {
		t.Fatal("-busy must be above 0 and at most 25m")
	}
	sites := []*webSite{
		startWebSite(t, framework.EdgeOptions{Hosts: 2, DataPlane: "haproxy"}),
		startWebSite(t, framework.EdgeOptions{Hosts: 3, DataPlane: "proxy"}),
	}
	framework.Exclusive(t)
	start := time.Now()
	var loads []*framework.Load
	for _, w := range sites {
		loads = append(loads, w.startSessions(t), w.startClients(t))
	}

	var spinners []*framework.Process
	for range 2 * runtime.NumCPU() {
		limit := fmt.Sprint((*busyTime + time.Minute).Seconds())
		spinners = append(spinners, framework.Start(t, framework.Command{Path: "timeout", Args: []string{limit, "sh", "-c", "while :; do :; done"}}))
	}
	time.Sleep(*busyTime)
	for _, spinner := range spinners {
		// This fails if it has ended early.
		spinner.Stop(t)
	}

	for _, w := range sites {
		w.expectNoMove(t, start)
	}
	for _, load := range loads {
		load.StopClean(t)
	}
}
