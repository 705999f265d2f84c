package beat

import (
	"bytes"
	"errors"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
)

const (
	// queueLength heartbeats may wait to be sent to one host. Later ones are dropped.
	queueLength = 8
	// statusLasts keeps replies from making a host look alive after its caller has stopped sending.
	statusLasts = 250 * time.Millisecond
	// flushTimeout is how long the last heartbeats to a host may take.
	flushTimeout = 50 * time.Millisecond
)

// Peer is another host.
type Peer struct {
	Name    string
	Address netip.AddrPort
	Key     []byte
}

// Heartbeat is one that was accepted.
type Heartbeat struct {
	From   string
	Status rule.Status
}

// Exchange sends and receives a host's heartbeats. Any goroutine may call it.
type Exchange struct {
	listener net.PacketConn
	running  sync.WaitGroup

	mu    sync.Mutex
	name  string
	links map[string]*link
	// status is the last that was sent, at sentAt. Replies repeat it.
	status rule.Status
	sentAt time.Time
}

// link leads to one host. It has its own socket and goroutine, because datagrams
// to a dead machine wait for ARP in the send buffer, and would hold up those to the others.
type link struct {
	Peer
	*session
	socket *net.UDPConn
	queue  chan []byte
}

// Listen receives heartbeats at a UDP address until Close. It passes each to heard, which must
// not block, and calls rejected for each that is malformed, forged or replayed.
func Listen(address string, heard func(Heartbeat), rejected func()) (*Exchange, error) {
	listener, err := net.ListenPacket("udp", address)
	if err != nil {
		return nil, err
	}
	e := &Exchange{listener: listener, links: map[string]*link{}}
	e.running.Go(func() {
		buffer := make([]byte, math.MaxUint16)
		for {
			n, _, err := listener.ReadFrom(buffer)
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if heartbeat, err := e.receive(buffer[:n]); err == nil {
				heard(heartbeat)
			} else {
				rejected()
			}
		}
	})
	return e, nil
}

func (e *Exchange) receive(packet []byte) (Heartbeat, error) {
	var l *link
	m, err := unseal(packet, func(sender string) []byte {
		e.mu.Lock()
		defer e.mu.Unlock()
		if l = e.links[sender]; l == nil {
			return nil
		}
		return l.Key
	})
	if err != nil {
		return Heartbeat{}, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	now := time.Now()
	if err = l.accept(now, &m); errors.Is(err, errOutdated) && e.links[m.sender] == l && now.Sub(e.sentAt) < statusLasts {
		if reply, ok := l.reply(now, &m, e.name, e.status); ok {
			l.send(reply)
		}
	}
	return Heartbeat{From: m.sender, Status: m.status}, err
}

// SetPeers gives this host's name and the others. After an error, some of them are missing.
func (e *Exchange) SetPeers(name string, peers []Peer) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.name = name
	for _, l := range e.links {
		if !slices.ContainsFunc(peers, func(p Peer) bool { return p.Name == l.Name && p.Address == l.Address && bytes.Equal(p.Key, l.Key) }) {
			_ = l.socket.SetWriteDeadline(time.Now().Add(flushTimeout))
			close(l.queue)
			delete(e.links, l.Name)
		}
	}
	for _, peer := range peers {
		if e.links[peer.Name] != nil {
			continue
		}
		socket, err := net.ListenUDP("udp", nil)
		if err != nil {
			return err
		}
		l := &link{Peer: peer, session: newSession(time.Now()), socket: socket, queue: make(chan []byte, queueLength)}
		e.links[peer.Name] = l
		e.running.Go(func() {
			defer socket.Close()
			for packet := range l.queue {
				// A heartbeat that cannot be sent is like one that is lost: the other host reports the silence.
				_, _ = socket.WriteToUDPAddrPort(packet, l.Address)
			}
		})
	}
	return nil
}

// Send sends a heartbeat to each of the named hosts. It does not block.
func (e *Exchange) Send(status rule.Status, to []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.status, e.sentAt = status, time.Now()
	for _, name := range to {
		if l := e.links[name]; l != nil {
			l.send(l.next(time.Now(), e.name, status))
		}
	}
}

func (l *link) send(m message) {
	select {
	case l.queue <- m.seal(l.Key):
	default:
	}
}

// Close returns once the last heartbeats are sent.
func (e *Exchange) Close() {
	_ = e.SetPeers("", nil) // It opens nothing, and so cannot fail.
	_ = e.listener.Close()
	e.running.Wait()
}
