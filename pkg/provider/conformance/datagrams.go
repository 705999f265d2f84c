package conformance

// This file has the backends and clients that the rules about UDP share.

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	udpPortName = "udp"
	// slowly is a datagram that a backend answers only after slowAnswer.
	slowly     = "slowly"
	slowAnswer = 700 * time.Millisecond
	// maxDatagram is the most that UDP carries over IPv4.
	maxDatagram = 65507
)

func (f *fixture) listenUDP(address netip.AddrPort) *net.UDPConn {
	f.Helper()
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(address))
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(func() { _ = conn.Close() })
	return conn
}

// withUDP gives a backend a UDP port. It answers each datagram with its name, the sender's address and the datagram.
func (f *fixture) withUDP(backend provider.Backend) provider.Backend {
	conn := f.listenUDP(netip.AddrPortFrom(backend.Addresses[0], 0))
	go func() {
		for buffer := make([]byte, maxDatagram); ; {
			n, from, err := conn.ReadFromUDPAddrPort(buffer)
			if err != nil {
				return
			}
			if string(buffer[:n]) == slowly {
				time.Sleep(slowAnswer)
			}
			_, _ = conn.WriteToUDPAddrPort(fmt.Appendf(nil, "%s %s %s", backend.Name, from, buffer[:n]), from)
		}
	}()
	port := v1alpha1.PeerPort{Name: udpPortName, Port: int32(conn.LocalAddr().(*net.UDPAddr).Port), Protocol: v1alpha1.ProtocolUDP}
	backend.Ports = append(slices.Clone(backend.Ports), port)
	return backend
}

func (f *fixture) udpBackend(name string) provider.Backend { return f.withUDP(f.backend(name)) }

// udpRequest describes a new balancer that has only a UDP port.
func (f *fixture) udpRequest(backends ...provider.Backend) provider.Request {
	request := f.request(backends...)
	request.Spec.Listeners = []provider.Listener{udpListener(request.Spec.Listeners[0].Port)}
	return request
}

func udpListener(port uint16) provider.Listener {
	return provider.Listener{Name: udpPortName, Port: port, Protocol: v1alpha1.ProtocolUDP}
}

// udpClient is one flow. Its socket is connected, so it takes answers only from the address that it sends to.
type udpClient struct{ *net.UDPConn }

// udpAnswer is a backend's answer, or the zero value if there was none.
type udpAnswer struct{ backend, seenAs, datagram string }

func (f *fixture) newFlow(from netip.Addr, to netip.AddrPort) udpClient {
	f.Helper()
	conn, err := net.DialUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(from, 0)), net.UDPAddrFromAddrPort(to))
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(func() { _ = conn.Close() })
	return udpClient{conn}
}

func (c udpClient) receive(timeout time.Duration) (a udpAnswer) {
	// A failure shows as no answer.
	_ = c.SetReadDeadline(time.Now().Add(timeout))
	buffer := make([]byte, maxDatagram)
	n, _ := c.Read(buffer)
	var rest string
	a.backend, rest, _ = strings.Cut(string(buffer[:n]), " ")
	a.seenAs, a.datagram, _ = strings.Cut(rest, " ")
	return a
}

func (c udpClient) ask(datagram string, timeout time.Duration) udpAnswer {
	_, _ = c.Write([]byte(datagram))
	return c.receive(timeout)
}

// expectAnswer sends one datagram, which must come back whole.
func (f *fixture) expectAnswer(c udpClient, datagram string) udpAnswer {
	f.Helper()
	a := c.ask(datagram, waitTimeout)
	if a.backend == "" || a.datagram != datagram {
		f.Fatalf("sent %d bytes, and %q answered with %d", len(datagram), a.backend, len(a.datagram))
	}
	return a
}

// expectUDPTargets waits until new flows go to exactly these backends. want must be sorted.
func (f *fixture) expectUDPTargets(request provider.Request, want ...string) {
	f.Helper()
	address := f.address(request)
	f.eventually(func() error {
		reached := map[string]bool{}
		for range 4 * len(want) {
			c := f.newFlow(source(0), address)
			reached[c.ask("ping", 5*knockTimeout).backend] = true
			_ = c.Close()
		}
		if got := slices.Sorted(maps.Keys(reached)); !slices.Equal(got, want) {
			return fmt.Errorf("new flows go to %q, want %q", got, want)
		}
		return nil
	})
}

// flowTo opens flows until one reaches this backend.
func (f *fixture) flowTo(request provider.Request, backend string) (c udpClient) {
	f.Helper()
	f.eventually(func() error {
		c = f.newFlow(source(0), f.address(request))
		if got := c.ask("ping", 5*knockTimeout).backend; got != backend {
			return fmt.Errorf("a new flow reached %q, want %s", got, backend)
		}
		return nil
	})
	return c
}

func (f *fixture) expectFlowOn(c udpClient, when, want string) {
	f.Helper()
	if got := f.expectAnswer(c, "ping").backend; got != want {
		f.Fatalf("%s, the flow goes to %s, want %s", when, got, want)
	}
}
