//go:build e2e

package address_test

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const rejectedMetric = "peer_balancer_heartbeats_rejected_total"

// The heartbeats here would each have an effect if they were believed.
func TestAddressIgnoresFalseHeartbeats(t *testing.T) {
	t.Parallel()
	w := startWebSite(t, framework.EdgeOptions{Hosts: 2})
	lost, target := w.Hosts[0], w.Hosts[1]
	w.Gather(t, target, w.addresses...)
	standingBy := recordHeartbeats(t, target)
	w.Gather(t, lost, w.addresses...)
	holding := recordHeartbeats(t, target)

	var sender net.Conn
	framework.Must(t, w.Visitor.Do(func() (err error) {
		sender, err = net.Dial("udp", framework.HostPort(target.Host.Address, framework.HeartbeatPort))
		return err
	}))
	defer sender.Close()

	t.Log("Replays that say a lost host holds the addresses do not keep them from the other.")
	var turn atomic.Int64
	replays := framework.StartLoad(t, 50, func(context.Context) (string, error) {
		_, err := sender.Write(holding[int(turn.Add(1))%len(holding)])
		return "", err
	})
	lost.PowerOff(t)
	w.awaitServed(t, target)
	replays.StopClean(t)

	t.Log("A drained host hands nothing over to a standby that is not there.")
	start, sessions := time.Now(), w.startSessions(t)
	w.SetDrain(t, target, true)
	w.AwaitCondition(t, target.Machine, v1alpha1.ConditionDrained, metav1.ConditionFalse, "")
	w.expectQuiet(t, start)
	// A batch fits into the socket's buffer, so each packet is counted.
	for batch := range slices.Chunk(slices.Concat(standingBy, falsify(standingBy[0])), 32) {
		want := target.Metric(t, rejectedMetric) + float64(len(batch))
		for _, packet := range batch {
			_, err := sender.Write(packet)
			framework.Must(t, err)
		}
		target.Await(t, "the heartbeats to be rejected", func() error {
			if got := target.Metric(t, rejectedMetric); got != want {
				return fmt.Errorf("the count is %v, want %v", got, want)
			}
			return nil
		})
	}
	w.expectQuiet(t, start)
	sessions.StopClean(t)

	t.Log("Real ones do have that effect.")
	lost.PowerOn(t)
	w.awaitServed(t, lost)
}

// recordHeartbeats returns the next few heartbeats that reach a host.
func recordHeartbeats(t *testing.T, h *framework.EdgeHost) (packets [][]byte) {
	t.Helper()
	const udpHeaderLength = 8
	// A raw socket gets a copy of each datagram.
	var raw net.PacketConn
	framework.Must(t, h.Host.Do(func() (err error) {
		raw, err = net.ListenPacket("ip4:udp", h.Host.Address)
		return err
	}))
	defer raw.Close()
	framework.Must(t, raw.SetDeadline(time.Now().Add(framework.Timeout)))
	for len(packets) < 5 {
		datagram := make([]byte, 1500)
		n, _, err := raw.ReadFrom(datagram)
		framework.Must(t, err)
		if binary.BigEndian.Uint16(datagram[2:]) == framework.HeartbeatPort {
			packets = append(packets, datagram[udpHeaderLength:n])
		}
	}
	return packets
}

// falsify returns a heartbeat cut at each length, with each byte changed, with that change signed by another
// key, and with bytes added.
func falsify(packet []byte) (packets [][]byte) {
	for i := range packet {
		changed := bytes.Clone(packet)
		changed[i] ^= 0x40
		content := bytes.Clone(changed[:len(changed)-sha256.Size])
		signer := hmac.New(sha256.New, nil)
		signer.Write(content)
		packets = append(packets, packet[:i], changed, signer.Sum(content))
	}
	return append(packets, append(bytes.Clone(packet), 0), append(bytes.Clone(packet), make([]byte, 60000)...))
}
