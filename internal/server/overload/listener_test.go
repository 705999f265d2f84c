package overload

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/wait"
	genericapiserver "k8s.io/apiserver/pkg/server"
)

const waitTimeout = 30 * time.Second

var (
	agentTLS    = &tls.Config{ServerName: "server", NextProtos: []string{"http/1.1"}}
	kubectlTLS  = &tls.Config{ServerName: "server", NextProtos: []string{"h2", "http/1.1"}}
	loopbackTLS = &tls.Config{ServerName: genericapiserver.LoopbackClientServerNameOverride, NextProtos: []string{"h2", "http/1.1"}}
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	err := wait.PollUntilContextTimeout(t.Context(), time.Millisecond, waitTimeout, true, func(context.Context) (bool, error) { return done(), nil })
	if err != nil {
		t.Fatalf("waiting for %s: %v", what, err)
	}
}

// helloOf returns the ClientHello that crypto/tls sends.
func helloOf(t testing.TB, config *tls.Config) []byte {
	t.Helper()
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, config).Handshake() }()
	hello := make([]byte, 1<<16)
	n, err := server.Read(hello)
	must(t, err)
	return hello[:n]
}

// busyServer is a listener with no spare CPU, except when the test gives it some.
type busyServer struct {
	*listener
	t        *testing.T
	spare    chan struct{}
	accepted chan net.Conn
	names    map[string]string // by the client's address
}

func newBusyServer(t *testing.T, descriptors int, busyInterval time.Duration) *busyServer {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	s := &busyServer{t: t, spare: make(chan struct{}), accepted: make(chan net.Conn, 100), names: map[string]string{}}
	s.listener = newListener(inner, &Signal{}, descriptors, s.spare, busyInterval)
	t.Cleanup(func() { _ = s.Close() })
	go func() {
		for conn, err := s.Accept(); err == nil; conn, err = s.Accept() {
			s.accepted <- conn
		}
	}()
	return s
}

func (s *busyServer) dial(name string, send []byte) net.Conn {
	s.t.Helper()
	conn, err := net.Dial("tcp", s.Addr().String())
	must(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	s.names[conn.LocalAddr().String()] = name
	_, err = conn.Write(send)
	must(s.t, err)
	return conn
}

// queue returns once the client waits for its handshake.
func (s *busyServer) queue(name string, config *tls.Config) net.Conn {
	s.t.Helper()
	hello := helloOf(s.t, config)
	conn := s.dial(name, hello)
	await(s.t, name+" to be queued", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		newest := s.room.lanes[laneOf(hello)].Back()
		return newest != nil && newest.Value.(*arrival).conn.RemoteAddr().String() == conn.LocalAddr().String()
	})
	return conn
}

func (s *busyServer) awaitBacklog(want int) {
	s.t.Helper()
	await(s.t, "the backlog", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		count, _ := s.room.backlog(time.Now())
		return count == want
	})
}

func (s *busyServer) nextAccepted() net.Conn {
	s.t.Helper()
	select {
	case conn := <-s.accepted:
		s.t.Cleanup(func() { _ = conn.Close() })
		return conn
	case <-time.After(waitTimeout):
		s.t.Fatal("no connection was admitted")
		return nil
	}
}

func (s *busyServer) expectAdmitted(want ...string) {
	s.t.Helper()
	var got []string
	for range want {
		s.spare <- struct{}{}
		got = append(got, s.names[s.nextAccepted().RemoteAddr().String()])
	}
	if diff := cmp.Diff(want, got); diff != "" {
		s.t.Errorf("admitted (-want +got):\n%s", diff)
	}
}

func expectClosed(t *testing.T, conn net.Conn) {
	t.Helper()
	must(t, conn.SetReadDeadline(time.Now().Add(waitTimeout)))
	if _, err := conn.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the server did not close the connection: %v", err)
	}
}

func TestLanesTakeTurnsAndTheNewestGoesFirst(t *testing.T) {
	s := newBusyServer(t, 1000, time.Hour)
	s.queue("loopback", loopbackTLS)
	s.queue("probe", kubectlTLS)
	s.queue("kubectl", kubectlTLS)
	for _, name := range []string{"a", "b", "c"} {
		s.queue(name, agentTLS)
	}
	s.expectAdmitted("loopback", "kubectl", "c", "probe", "b", "a")
}

func TestAClientThatHasGoneGetsNoHandshake(t *testing.T) {
	s := newBusyServer(t, 1000, time.Hour)
	s.queue("patient", agentTLS)
	must(t, s.queue("gone", agentTLS).Close())
	s.awaitBacklog(1)
	s.expectAdmitted("patient")
}

func TestSilentAndSlowClientsHoldUpNobody(t *testing.T) {
	s := newBusyServer(t, 1000, time.Hour)
	hello := helloOf(t, agentTLS)
	s.queue("prompt", agentTLS)
	s.dial("silent", nil)
	slow := s.dial("slow", hello[:100])
	s.expectAdmitted("prompt")

	time.Sleep(2 * longWait)
	if s.hasBacklog() {
		t.Error("clients that have not sent a ClientHello count as waiting for the server")
	}
	_, err := slow.Write(hello[100:])
	must(t, err)
	s.expectAdmitted("slow")
}

func TestAFullRoomDropsTheOldestOfTheLongestLane(t *testing.T) {
	s := newBusyServer(t, 4, time.Hour) // Three may wait.
	s.queue("kubectl", kubectlTLS)
	oldest := s.queue("a", agentTLS)
	s.queue("b", agentTLS)
	s.queue("c", agentTLS)
	expectClosed(t, oldest)
	s.expectAdmitted("kubectl", "c", "b")
}

func TestAWaitRaisesTheSignalAndEndsWithTheListener(t *testing.T) {
	s := newBusyServer(t, 1000, 2*longWait)
	var clients []net.Conn
	for range 20 {
		clients = append(clients, s.queue("agent", agentTLS))
	}
	// Some are admitted even with no CPU to spare.
	s.nextAccepted()
	await(t, "the signal", func() bool { return s.signal.flag.lastSet.Load() != nil })
	must(t, s.Close())
	expectClosed(t, clients[len(clients)/2])
}

func TestAnAdmittedConnectionLosesNoBytes(t *testing.T) {
	hello := helloOf(t, agentTLS)
	for name, sent := range map[string][]byte{
		"a ClientHello":      hello,
		"with more after it": append(bytes.Clone(hello), "early data"...),
		"a long record":      append([]byte{handshakeRecord, 3, 1, 0x20, 0}, strings.Repeat("0123", 0x800)...),
		"not TLS":            []byte("GET / HTTP/1.1\r\n\r\n"),
	} {
		t.Run(name, func(t *testing.T) {
			s := newBusyServer(t, 1000, time.Millisecond)
			s.dial(name, sent)
			got := make([]byte, len(sent))
			_, err := io.ReadFull(s.nextAccepted(), got)
			must(t, err)
			if !bytes.Equal(got, sent) {
				t.Errorf("got %q, want %q", got, sent)
			}
		})
	}
}

func TestManyClientsAtOnceAreAllServed(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	admitting, err := AdmitHandshakes(server.Listener, &Signal{}, func() bool { return false })
	must(t, err)
	// Only the real probe may admit them.
	admitting.(*listener).busyInterval = time.Hour
	server.Listener = admitting
	server.StartTLS()
	defer server.Close()
	var clients sync.WaitGroup
	for range 100 {
		clients.Go(func() {
			client := http.Client{Transport: server.Client().Transport.(*http.Transport).Clone(), Timeout: waitTimeout}
			response, err := client.Get(server.URL)
			if err != nil {
				t.Error(err)
				return
			}
			_ = response.Body.Close()
		})
	}
	clients.Wait()
	server.CloseClientConnections()
	await(t, "the descriptors to be counted as free", func() bool { return admitting.(*listener).open.Load() == 0 })
}

func FuzzReadHello(f *testing.F) {
	f.Add(helloOf(f, agentTLS))
	f.Add([]byte{handshakeRecord, 3, 1, 0xff, 0xff})
	f.Add([]byte("GET /"))
	f.Fuzz(func(t *testing.T, sent []byte) {
		rest := bytes.NewBuffer(bytes.Clone(sent))
		hello, err := readHello(rest)
		if len(hello) > maxHelloBytes {
			t.Fatalf("kept %d bytes", len(hello))
		}
		if err == nil && !bytes.Equal(append(hello, rest.Bytes()...), sent) {
			t.Errorf("read %q and left %q of %q", hello, rest, sent)
		}
	})
}

func TestConnectionsLeaveTheKernelsBacklogBeforeTheServerAcceptsAny(t *testing.T) {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	s := &busyServer{listener: newListener(inner, &Signal{}, 1000, nil, time.Millisecond), t: t, names: map[string]string{}}
	defer s.Close()
	early := s.queue("early", agentTLS)
	conn, err := s.Accept()
	must(t, err)
	defer conn.Close()
	if conn.RemoteAddr().String() != early.LocalAddr().String() {
		t.Errorf("accepted %v, want %v", conn.RemoteAddr(), early.LocalAddr())
	}
}
