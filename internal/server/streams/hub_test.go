package streams

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorilla/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/authentication/request/anonymous"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/peerendpoint"
)

var testPeer = cache.NewObjectName("default", "a")

// newStuckHub returns a hub none of whose confirmations succeeds.
func newStuckHub() *Hub {
	h := New(Config{
		Keys: lease.NewStreamKeys(nil, "/leases"), Changes: &lease.Changes{}, RegisterMetrics: func(...metrics.Registerable) {},
		Authenticator: anonymous.NewAuthenticator(nil), Authorizer: authorizerfactory.NewAlwaysAllowAuthorizer(),
		AfterRevoked: func(*tls.ConnectionState, func(error)) func() { return func() {} },
	})
	h.SetReplicas(nil, true, nil)
	return h
}

// pipeWriter is a response that can be upgraded to one end of a pipe.
type pipeWriter struct {
	http.ResponseWriter
	conn net.Conn
}

func (w pipeWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return w.conn, bufio.NewReadWriter(bufio.NewReader(w.conn), bufio.NewWriter(w.conn)), nil
}

// connect opens a stream of testPeer in memory.
func connect(t *testing.T, h *Hub) *websocket.Conn {
	t.Helper()
	client, server := net.Pipe()
	go func() {
		req, err := http.ReadRequest(bufio.NewReader(server))
		if err == nil {
			ctx := request.WithUser(req.Context(), &user.DefaultInfo{Name: user.Anonymous})
			req = req.WithContext(request.WithRequestInfo(ctx, &request.RequestInfo{}))
			err = h.open(pipeWriter{httptest.NewRecorder(), server}, req, testPeer)
		}
		if err != nil {
			t.Error(err)
		}
	}()
	dialer := websocket.Dialer{Subprotocols: []string{leasestream.Protocol}, NetDial: func(string, string) (net.Conn, error) { return client, nil }}
	conn, response, err := dialer.Dial("ws://in-memory/", nil)
	if err != nil {
		t.Fatal(err)
	}
	_ = response.Body.Close()
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// dial is connect on synctest's clock.
func dial(t *testing.T, h *Hub) *websocket.Conn {
	t.Helper()
	t.Cleanup(func() { time.Sleep(time.Minute) }) // The bubble must outlast the server's pauses.
	conn := connect(t, h)
	synctest.Wait()
	return conn
}

func wantClose(t *testing.T, conn *websocket.Conn, code int) {
	t.Helper()
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	if _, _, err := conn.ReadMessage(); !websocket.IsCloseError(err, code) {
		t.Errorf("got %v, want the close code %d", err, code)
	}
}

// addTimedStream adds a stream that has closed, and whose timer runs.
func addTimedStream(h *Hub) *stream {
	s := &stream{hub: h, caller: &caller{}, peer: cache.NewObjectName("default", "timed"), timer: timer{keys: h.Keys}}
	s.closed.Store(true)
	s.ended.Store(true)
	s.timer.start("timed", 2*time.Second, time.Now())
	h.add(s)
	return s
}

func TestWithoutEtcdTimersWaitButUnusedStreamsAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newStuckHub()
		timed := addTimedStream(h)
		go h.runTimers(t.Context(), func(context.Context) (int64, error) { return 0, errors.New("etcd is down") })
		wantClose(t, dial(t, h), websocket.ClosePolicyViolation)
		time.Sleep(time.Hour)
		if !timed.timer.running() || h.countPeers() != 1 {
			t.Errorf("the timer runs: %v, and the hub has %d peers", timed.timer.running(), h.countPeers())
		}
	})
}

func TestAStuckWatchDoesNotKeepPeersAliveForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newStuckHub()
		timed := addTimedStream(h)
		go h.runTimers(t.Context(), func(context.Context) (int64, error) { return 1, nil })
		if time.Sleep(30 * time.Second); !timed.timer.running() {
			t.Error("the peer had no time to move")
		}
		if time.Sleep(50 * time.Second); timed.timer.running() {
			t.Error("the timer still runs")
		}
	})
}

func TestAStreamThatAwaitsAnAnswerIsToldOfAShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newStuckHub()
		conn := dial(t, h)
		h.each(func(s *stream) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.beat, s.accepted = &peering.PeerLeaseSpec{}, &acceptance{final: true}
			s.timer.start("a", time.Minute, time.Now())
		})
		_ = conn.WriteMessage(websocket.BinaryMessage, nil)
		synctest.Wait()
		h.stop()
		wantClose(t, conn, websocket.CloseGoingAway)
	})
}

// expiredPeer is the storage of a peer that has expired, behind a connection to etcd that recovers late.
type expiredPeer struct{ Heartbeats }

func (expiredPeer) Get(ctx context.Context, _ string, _ *metav1.GetOptions) (runtime.Object, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func (expiredPeer) CreateOnStream(ctx context.Context, _ string, _ peering.PeerLeaseSpec, leases peerendpoint.Leases) (*peering.PeerLease, *peering.LeaseRecord, error) {
	return nil, nil, apierrors.NewServiceUnavailable(fmt.Sprint(leases.Grant(ctx, "uid", "record", 2*time.Second)))
}

func TestARenewalThatWaitedOutAnOutageBringsNoPeerBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, etcdIsBack := newStuckHub(), time.Now().Add(6*time.Second)
		h.Peers, h.Heartbeats = expiredPeer{}, expiredPeer{}
		h.confirmations.confirm = func(context.Context) error {
			if time.Now().Before(etcdIsBack) {
				return errors.New("cut off")
			}
			return nil
		}
		go h.confirmations.run(t.Context())
		conn := dial(t, h)
		h.each(func(s *stream) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.beat, s.accepted = &peering.PeerLeaseSpec{}, &acceptance{final: true}
			s.timer.start("uid", 2*time.Second, time.Now())
			s.changedAt.Store(1)
		})
		_ = conn.WriteMessage(websocket.BinaryMessage, nil)
		wantClose(t, conn, websocket.CloseGoingAway)
	})
}

func TestStreamsThatOpenAtOnceAreLimitedToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newStuckHub()
		// These stand for streams that were added before any of them had been closed to make room.
		var all []*stream
		for range 2 * maxStreamsPerPeer {
			dial(t, h)
			all = append(all, h.byPeer[testPeer]...)
			clear(h.byPeer)
		}
		h.byPeer[testPeer] = all
		dial(t, h)
		var open int
		h.each(func(s *stream) {
			if !s.closed.Load() {
				open++
			}
		})
		if open != maxStreamsPerPeer {
			t.Errorf("%d streams are open", open)
		}
	})
}

func TestFramesThatGetNoAnswerAreReadSlowly(t *testing.T) {
	// A client's frames are masked, here with zeros.
	const mask = "\x80\x00\x00\x00\x00"
	for name, test := range map[string]struct {
		first, repeated string
		most            int
	}{
		"pings":           {repeated: "\x89" + mask, most: 200},
		"pongs":           {repeated: "\x8a" + mask, most: 35_000},
		"empty fragments": {first: "\x01" + mask, repeated: "\x00" + mask, most: 35_000},
	} {
		synctest.Test(t, func(t *testing.T) {
			conn := dial(t, newStuckHub()).NetConn()
			go func() { _, _ = io.Copy(io.Discard, conn) }()
			_ = conn.SetWriteDeadline(time.Now().Add(5 * time.Second))
			sent, _ := io.WriteString(conn, test.first+strings.Repeat(test.repeated, 100_000))
			if frames := sent / len(test.repeated); frames < test.most/4 || frames > test.most {
				t.Errorf("%s: %d were read in 5 s, want nearly %d", name, frames, test.most)
			}
		})
	}
}
