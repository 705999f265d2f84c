//go:build e2e

package address_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// announcingPeriod is longer than a new holder repeats its announcement. If a partition heals just as one goes
// out, no rule could keep it from the other holder's clients.
const announcingPeriod = 4 * time.Second

// heartbeatPackets is an nftables expression.
var heartbeatPackets = fmt.Sprint("udp dport ", framework.HeartbeatPort)

func TestAddressStaysWithItsClientsWhenAPartitionHeals(t *testing.T) {
	t.Parallel()
	for dataPlane, hosts := range map[string]int{"haproxy": 2, "proxy": 3} {
		t.Run(dataPlane, func(t *testing.T) {
			t.Parallel()
			w := startWebSite(t, framework.EdgeOptions{Hosts: hosts, DataPlane: dataPlane})
			first, second := w.Hosts[0], w.Hosts[1]
			w.Gather(t, first, w.addresses...)
			// Each host wins once, so the order of a hash cannot be the reason.
			step(t, "the others are cut off", func(t *testing.T) { w.splitAndHeal(t, first) })
			step(t, "the holder is cut off", func(t *testing.T) {
				// The old holder is left with connections too, which are dead.
				for _, address := range w.addresses {
					w.Visitor.OpenSession(t, framework.AtEdgePort(address))
				}
				w.splitAndHeal(t, second)
			})
		})
	}
}

// splitAndHeal leaves one host with the client, and cuts the others off until they have the addresses too.
func (w *webSite) splitAndHeal(t *testing.T, withClient *framework.EdgeHost) {
	var away []*framework.Station
	for _, h := range w.Others(withClient) {
		away = append(away, h.Station)
	}
	heal := w.Partition(t, away...)
	for _, address := range w.addresses {
		framework.Eventually(t, "a holder on each side", func() error {
			if holders := w.Holders(t, address); len(holders) != 2 || !slices.Contains(holders, withClient.Name) {
				return fmt.Errorf("%s is on %q", address, holders)
			}
			return w.Serves(address)
		})
	}
	sessions := w.startSessions(t)
	time.Sleep(announcingPeriod)

	healed := time.Now()
	heal()
	for _, address := range w.addresses {
		if holder := w.AwaitHolder(t, address); holder != withClient {
			t.Fatalf("%s had the clients of %s, and %s kept it: %v", withClient.Name, address, holder.Name, w.Changes(t, address, healed))
		}
	}
	w.expectQuiet(t, time.Now())
	sessions.StopClean(t)
	framework.Must(t, w.changesSince(t, healed, func(changes framework.AddressChanges) bool { return len(changes) != 1 }))
	w.awaitHoldersInStatus(t)
}

func TestAddressHasOneHolderWithHeartbeatsFiltered(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 3})
	holder := w.Hosts[0]
	w.Gather(t, holder, w.addresses...)
	start := time.Now()
	var undo []func()
	for _, h := range w.Hosts {
		undo = append(undo, h.Station.DropInput(t, heartbeatPackets))
	}
	w.awaitDegraded(t, v1alpha1.ReasonHostsUnheard, "UDP")
	w.expectQuiet(t, start)

	step(t, "the holder is killed", func(t *testing.T) {
		holder.Kill(t)
		w.awaitServed(t, w.Others(holder)...)
		moved := time.Now()
		holder.Start(t)
		w.expectQuiet(t, moved)
		w.expectNeverShared(t, start)
	})
	step(t, "a partition heals", func(t *testing.T) { w.splitAndHeal(t, holder) })

	settled := time.Now()
	for _, allow := range undo {
		allow()
	}
	w.AwaitHealthy(t)
	w.expectQuiet(t, settled)
}
