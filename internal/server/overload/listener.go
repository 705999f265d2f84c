package overload

import (
	"context"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// maxWaitingConnections take about 10 KiB each.
	maxWaitingConnections = 16384
	// maxHandshakeWait runs from when a connection is accepted.
	maxHandshakeWait = time.Minute
	// busyHandshakeInterval is the time between handshakes on each core when no CPU is spare. It gives them about 4%.
	busyHandshakeInterval = 50 * time.Millisecond
	behindPollInterval    = 2 * time.Millisecond
	// keepAlivePeriod is what k8s.io/apiserver sets on a connection that is not wrapped.
	keepAlivePeriod = 3 * time.Minute
)

// listener admits TLS handshakes as CPU is spare. A handshake costs as much as ten plain renewals. If all ran at
// once, renewals would time out, their clients would dial again, and the server would never catch up.
type listener struct {
	net.Listener
	signal      *Signal
	descriptors int
	// spare delivers each time there is CPU for another handshake. Without it, one is admitted every busyInterval.
	spare        <-chan struct{}
	busyInterval time.Duration

	start    sync.Once
	ctx      context.Context
	close    context.CancelFunc
	arrived  chan struct{}
	admitted chan net.Conn
	failed   chan error
	open     atomic.Int64 // connections that were admitted and are not closed

	mu   sync.Mutex
	room waitingRoom
}

// AdmitHandshakes wraps the listener of a TLS server, and raises signal while connections are kept waiting.
// No CPU counts as spare while behind is true.
func AdmitHandshakes(inner net.Listener, signal *Signal, behind func() bool) (net.Listener, error) {
	var descriptors syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &descriptors); err != nil {
		return nil, err
	}
	probe, err := newCPUProbe()
	if err != nil {
		return nil, err
	}
	spare := make(chan struct{})
	l := newListener(inner, signal, int(min(descriptors.Cur, 1<<30)), spare, busyHandshakeInterval/time.Duration(runtime.GOMAXPROCS(0)))
	go func() {
		defer probe.close()
		for probe.wait() == nil {
			for behind() && l.ctx.Err() == nil {
				time.Sleep(behindPollInterval)
			}
			select {
			case spare <- struct{}{}:
			case <-l.ctx.Done():
				return
			}
		}
	}()
	return l, nil
}

func newListener(inner net.Listener, signal *Signal, descriptors int, spare <-chan struct{}, busyInterval time.Duration) *listener {
	l := &listener{
		Listener: inner, signal: signal, descriptors: descriptors, spare: spare, busyInterval: busyInterval,
		arrived: make(chan struct{}, 1), admitted: make(chan net.Conn), failed: make(chan error),
	}
	l.ctx, l.close = context.WithCancel(context.Background())
	// Peers reconnect while the server is still starting, and would overflow the kernel's backlog.
	// Their wait counts as overload, like any other.
	go l.acceptAll()
	return l
}

// Accept returns the next connection that is admitted.
func (l *listener) Accept() (net.Conn, error) {
	l.start.Do(func() { go l.admitInTurn() })
	select {
	case conn := <-l.admitted:
		return conn, nil
	case err := <-l.failed:
		return nil, err
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

// Close also closes the connections that are waiting.
func (l *listener) Close() error {
	l.close()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropSurplus()
	return l.Listener.Close()
}

// acceptAll moves connections to the waiting room at once, because the kernel's backlog is short and
// would serve the oldest first.
func (l *listener) acceptAll() {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			// net/http decides whether to go on, and after what pause.
			select {
			case l.failed <- err:
				continue
			case <-l.ctx.Done():
				return
			}
		}
		_ = conn.SetReadDeadline(time.Now().Add(maxHandshakeWait))
		a := &arrival{conn: conn, decided: make(chan struct{})}
		l.mu.Lock()
		l.room.add(a, laneSilent, time.Now())
		l.dropSurplus()
		l.mu.Unlock()
		go l.attend(a)
	}
}

// dropSurplus leaves a quarter of the free descriptors to etcd and the providers. The caller holds mu.
func (l *listener) dropSurplus() {
	limit := min(max((l.descriptors-int(l.open.Load()))*3/4, 1), maxWaitingConnections)
	if l.ctx.Err() != nil {
		limit = 0
	}
	for a := l.room.surplus(limit); a != nil; a = l.room.surplus(limit) {
		l.decide(a, handshakeRefused)
	}
}

// decide ends a connection's wait, unless that has ended already. The caller holds mu.
func (l *listener) decide(a *arrival, result string) {
	if !l.room.remove(a) {
		return
	}
	// A connection that ends before its ClientHello, such as a TCP health check, asked for no handshake.
	if a.lane != laneSilent {
		handshakesWaiting.Dec()
		handshakes.WithLabelValues(result).Inc()
	}
	a.admitted = result == handshakeAdmitted
	_ = a.conn.SetReadDeadline(time.Unix(1, 0)) // Interrupts attend.
	close(a.decided)
}

// attend sees one connection through its wait, and then hands it to Accept or closes it.
func (l *listener) attend(a *arrival) {
	received, err := readHello(a.conn)
	if err == nil {
		l.enqueue(a, laneOf(received))
		// Reading on shows at once when the client gives up.
		var more [1]byte
		if _, err = a.conn.Read(more[:]); err == nil {
			received = append(received, more[0])
			select {
			case <-a.decided:
			case <-time.After(maxHandshakeWait):
			}
		}
	}
	l.mu.Lock()
	l.decide(a, handshakeAbandoned)
	l.mu.Unlock()
	if !a.admitted {
		_ = a.conn.Close()
		return
	}

	_ = a.conn.SetReadDeadline(time.Time{})
	if tcp, ok := a.conn.(*net.TCPConn); ok {
		_ = tcp.SetKeepAlivePeriod(keepAlivePeriod)
	}
	l.open.Add(1)
	conn := &admittedConn{Conn: a.conn, unread: received, listener: l}
	select {
	case l.admitted <- conn:
	case <-l.ctx.Done():
		_ = conn.Close()
	}
}

func (l *listener) enqueue(a *arrival, to lane) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.room.remove(a) {
		return
	}
	l.room.add(a, to, time.Now())
	handshakesWaiting.Inc()
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

func (l *listener) admitInTurn() {
	for {
		select {
		case <-l.arrived:
		case <-l.ctx.Done():
			return
		}
		for l.hasBacklog() {
			select {
			case <-l.spare:
			case <-time.After(l.busyInterval):
			case <-l.ctx.Done():
				return
			}
			l.mu.Lock()
			if a := l.room.next(); a != nil {
				l.decide(a, handshakeAdmitted)
			}
			l.mu.Unlock()
		}
	}
}

// hasBacklog reports whether a connection waits for its handshake, and raises the signal if one has waited long.
func (l *listener) hasBacklog() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	count, longest := l.room.backlog(time.Now())
	l.signal.handshakes.Store(int64(count))
	if longest > longWait {
		l.signal.Raise()
	}
	return count > 0
}

// admittedConn first returns the bytes that were read from it while it waited.
type admittedConn struct {
	net.Conn
	unread   []byte
	listener *listener
	closed   atomic.Bool
}

func (c *admittedConn) Read(p []byte) (int, error) {
	if c.unread == nil {
		return c.Conn.Read(p)
	}
	n := copy(p, c.unread)
	if c.unread = c.unread[n:]; len(c.unread) == 0 {
		c.unread = nil
	}
	return n, nil
}

func (c *admittedConn) Close() error {
	if !c.closed.Swap(true) {
		c.listener.open.Add(-1)
	}
	return c.Conn.Close()
}
