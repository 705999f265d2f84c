package streams

import (
	"bufio"
	"net"
	"net/http"
	"time"

	"github.com/gorilla/websocket"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
)

// The WebSocket library handles pings, pongs and empty fragments itself, as fast as they come. Without
// these limits, one client could keep a core busy with them.
const (
	maxBytesPerSecond = 2 * leasestream.MaxMessageBytes
	pingPause         = 50 * time.Millisecond
)

// pacedUpgrade gives the upgrader a pacedConn.
type pacedUpgrade struct{ http.ResponseWriter }

func (w pacedUpgrade) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	return &pacedConn{Conn: conn, since: time.Now()}, buffers, nil
}

// pacedConn reads at most about maxBytesPerSecond.
type pacedConn struct {
	net.Conn
	read  int
	since time.Time
}

func (c *pacedConn) Read(buffer []byte) (int, error) {
	if c.read >= maxBytesPerSecond {
		time.Sleep(time.Second - time.Since(c.since))
		c.read, c.since = 0, time.Now()
	}
	n, err := c.Conn.Read(buffer)
	c.read += n
	return n, err
}

// pacePings is a tighter limit for pings, since each costs a write.
func pacePings(conn *websocket.Conn) {
	pong := conn.PingHandler()
	conn.SetPingHandler(func(message string) error {
		defer time.Sleep(pingPause)
		return pong(message)
	})
}
