package conformance

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// closingMessage is what a backend sends once its client has finished sending.
const closingMessage = "bye\n"

func (f *fixture) listen(address string) net.Listener {
	f.Helper()
	listener, err := net.Listen("tcp", address)
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(func() { _ = listener.Close() })
	return listener
}

func addressOf(listener net.Listener) netip.AddrPort {
	return netip.MustParseAddrPort(listener.Addr().String())
}

// serve runs a backend, which sends its name and its client's address, then echoes.
func (f *fixture) serve(name string, listener net.Listener) provider.Backend {
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = fmt.Fprintln(conn, name, conn.RemoteAddr())
				_, _ = io.Copy(conn, bufio.NewReader(conn))
				_, _ = io.WriteString(conn, closingMessage)
			}()
		}
	}()
	return backendAt(name, addressOf(listener))
}

// address returns where clients reach the balancer's first listener.
func (f *fixture) address(request provider.Request) netip.AddrPort {
	f.Helper()
	status, err := f.get(request)
	if err != nil || len(status.Ingress) == 0 {
		f.Fatalf("Get = %+v, %v; want an ingress", status, err)
	}
	ip, err := netip.ParseAddr(status.Ingress[0].IP)
	if err != nil || !ip.IsLoopback() {
		f.Fatalf("the ingress is %+v, and the suite sends traffic only to loopback", status.Ingress[0])
	}
	return netip.AddrPortFrom(ip, request.Spec.Listeners[0].Port)
}

// client is a connection through a balancer that a backend has answered.
type client struct {
	conn   *net.TCPConn
	reader *bufio.Reader
	// backend is the name of the backend, and seenAs the address that it saw.
	backend, seenAs string
}

// source returns the nth of the addresses that clients may connect from.
func source(n int) netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 1, byte(n + 1)}) }

func dial(from netip.Addr, to netip.AddrPort) (*client, error) {
	dialer := net.Dialer{Timeout: waitTimeout}
	if from.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))
	}
	conn, err := dialer.Dial("tcp", to.String())
	if err != nil {
		return nil, err
	}
	c := &client{conn: conn.(*net.TCPConn), reader: bufio.NewReader(conn)}
	greeting, err := c.readLine(waitTimeout)
	if err != nil {
		c.close()
		return nil, fmt.Errorf("no backend answered: %w", err)
	}
	c.backend, c.seenAs, _ = strings.Cut(greeting, " ")
	return c, nil
}

// tryBackend opens and closes one connection, and returns the name of the backend that answered.
func tryBackend(from netip.Addr, to netip.AddrPort) (string, error) {
	c, err := dial(from, to)
	if err != nil {
		return "", err
	}
	c.close()
	return c.backend, nil
}

// connect opens a connection, which is closed when the test ends.
func (f *fixture) connect(from netip.Addr, to netip.AddrPort) *client {
	f.Helper()
	c, err := dial(from, to)
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(c.close)
	return c
}

// connectEach opens one connection to each of a balancer's Ready backends.
func (f *fixture) connectEach(request provider.Request) map[string]*client {
	f.Helper()
	clients := map[string]*client{}
	address := f.address(request)
	f.eventually(func() error {
		c, err := dial(netip.Addr{}, address)
		if err != nil {
			return err
		}
		f.Cleanup(c.close)
		if clients[c.backend] != nil {
			c.close()
		} else {
			clients[c.backend] = c
		}
		if len(clients) < len(request.Backends) {
			return fmt.Errorf("reached %d of %d backends", len(clients), len(request.Backends))
		}
		return nil
	})
	return clients
}

func (c *client) close() { _ = c.conn.Close() }

func (c *client) readLine(timeout time.Duration) (string, error) {
	if err := c.conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return "", err
	}
	line, err := c.reader.ReadString('\n')
	return strings.TrimSuffix(line, "\n"), err
}

func (f *fixture) expectOpen(c *client) {
	f.Helper()
	// A failed write shows in the read.
	_ = c.conn.SetDeadline(time.Now().Add(waitTimeout))
	_, _ = io.WriteString(c.conn, "ping\n")
	if line, err := c.readLine(waitTimeout); line != "ping" {
		f.Fatalf("the connection to %s was disturbed: read %q, %v", c.backend, line, err)
	}
}

func (f *fixture) expectClosed(c *client) {
	f.Helper()
	_ = c.conn.SetDeadline(time.Now().Add(waitTimeout))
	if _, err := io.Copy(io.Discard, c.reader); errors.Is(err, os.ErrDeadlineExceeded) {
		f.Fatalf("the connection to %s is still open after %s", c.backend, waitTimeout)
	}
}
