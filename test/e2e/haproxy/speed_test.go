//go:build e2e

package haproxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	// The two sides take many short turns, so that other work on the machine slows both alike.
	rounds    = 15
	turn      = 400 * time.Millisecond
	speedGoal = 0.8
)

// BenchmarkProxyAgainstHAProxy runs the same binding under peer-balancer with each
// provider, and reports the median ratio of the proxy's speed to HAProxy's.
//
//	go test -tags e2e -run '^$' -bench Proxy ./test/e2e/haproxy
func BenchmarkProxyAgainstHAProxy(b *testing.B) {
	for _, work := range []struct {
		name, unit string
		clients    int
		serve      func(net.Conn)
		drive      func(address string, until time.Time) (float64, error)
	}{
		{"throughput", "MB/s", 4, sendEndlessly, download},
		{"connections", "conn/s", 32, answerOnce, reconnect},
	} {
		b.Run(work.name, func(b *testing.B) {
			backend := serveBackend(b, "a", framework.Loopback, func(listener net.Listener) error {
				for {
					conn, err := listener.Accept()
					if err != nil {
						return err
					}
					go work.serve(conn)
				}
			})
			var addresses []string
			var edges []*edge
			for _, kind := range []string{"proxy", "haproxy"} {
				request, address := newRequest()
				request.Backends, addresses = append(request.Backends, backend), append(addresses, address)
				r := startRemoteEdge(b, kind)
				_, err := r.Ensure(b.Context(), request)
				framework.Must(b, err)
				edges = append(edges, r.edge)
			}
			// Or else connections in TIME_WAIT use up the ports.
			framework.Must(b, os.WriteFile("/proc/sys/net/ipv4/tcp_max_tw_buckets", []byte("1000"), 0o600))

			var ours, theirs, ratios []float64
			for round := range rounds {
				var rates [2]float64
				for i := range rates {
					side := (round + i) % 2
					rates[side] = measure(b, work.clients, func(until time.Time) (float64, error) { return work.drive(addresses[side], until) })
				}
				ours, theirs, ratios = append(ours, rates[0]), append(theirs, rates[1]), append(ratios, rates[0]/rates[1])
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(ours), "proxy-"+work.unit)
			b.ReportMetric(median(theirs), "haproxy-"+work.unit)
			b.ReportMetric(median(ratios), "ratio")
			// On a machine that is busy with other work, this is the steadier figure.
			b.ReportMetric(sum(ours)/cpuTicks(b, edges[0].PID())/(sum(theirs)/cpuTicks(b, edges[1].workers(b)[0])), "ratio-per-CPU")
			b.Logf("goal %v: %s", speedGoal, map[bool]string{true: "met", false: "missed"}[median(ratios) >= speedGoal])
		})
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func sum(values []float64) (total float64) {
	for _, value := range values {
		total += value
	}
	return total
}

// cpuTicks returns the user and system time that a process has used.
func cpuTicks(b *testing.B, pid int) float64 {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	framework.Must(b, err)
	var user, system float64
	_, err = fmt.Sscan(strings.Join(strings.Fields(string(stat))[13:], " "), &user, &system)
	framework.Must(b, err)
	return user + system
}

// measure returns the work that some clients do in a second.
func measure(b *testing.B, clients int, client func(until time.Time) (float64, error)) float64 {
	var total atomic.Int64
	var group errgroup.Group
	start := time.Now()
	for range clients {
		group.Go(func() error {
			done, err := client(start.Add(turn))
			total.Add(int64(done))
			return err
		})
	}
	framework.Must(b, group.Wait())
	return float64(total.Load()) / time.Since(start).Seconds()
}

func sendEndlessly(conn net.Conn) {
	defer conn.Close()
	for chunk := make([]byte, 256<<10); ; {
		if _, err := conn.Write(chunk); err != nil {
			return
		}
	}
}

func download(address string, until time.Time) (megabytes float64, err error) {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(until)
	for chunk := make([]byte, 256<<10); err == nil; {
		var n int
		n, err = conn.Read(chunk)
		megabytes += float64(n) / 1e6
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil
	}
	return megabytes, err
}

const messageSize = 100

func answerOnce(conn net.Conn) {
	defer conn.Close()
	message := make([]byte, messageSize)
	if _, err := io.ReadFull(conn, message); err == nil {
		_, _ = conn.Write(message)
	}
}

func reconnect(address string, until time.Time) (connections float64, err error) {
	dialer := net.Dialer{KeepAlive: -1, Timeout: framework.Timeout}
	for message := make([]byte, messageSize); time.Now().Before(until); connections++ {
		conn, err := dialer.Dial("tcp", address)
		if err != nil {
			return 0, err
		}
		_, _ = conn.Write(message)
		answer, err := io.ReadAll(conn)
		_ = conn.Close()
		if len(answer) != messageSize {
			return 0, errors.Join(fmt.Errorf("read %d bytes", len(answer)), err)
		}
	}
	return connections, nil
}
