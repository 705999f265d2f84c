package probe

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// maxReplyBytes is how much of a reply is searched for the expected text.
const maxReplyBytes = 4 << 10

// errWrongReply means that the target did answer, even if the check went on waiting until its timeout.
var errWrongReply = errors.New("the reply does not contain")

// tcpCheck is a tcpSocket check that sends or expects something.
type tcpCheck struct {
	send, expect []byte
}

func hasExchange(action *v1alpha1.TCPSocketAction) bool {
	return action != nil && (action.Send != "" || action.SendHex != "" || action.Expect != "")
}

func newTCPCheck(action *v1alpha1.TCPSocketAction, target Target) (*tcpCheck, error) {
	if !target.AllowSendExpect {
		return nil, errors.New("tcpSocket.send, sendHex and expect work only in a binding's healthCheck")
	}
	if action.Send != "" && action.SendHex != "" {
		return nil, errors.New("tcpSocket has both send and sendHex")
	}
	decoded, err := hex.DecodeString(action.SendHex)
	if err != nil {
		return nil, fmt.Errorf("tcpSocket.sendHex: %w", err)
	}
	return &tcpCheck{send: append(decoded, action.Send...), expect: []byte(action.Expect)}, nil
}

func (c *tcpCheck) exchange(_ context.Context, conn *net.TCPConn) error {
	if len(c.send) > 0 {
		if _, err := conn.Write(c.send); err != nil {
			return describe(err, "cannot send")
		}
	}
	defer awaitClose(conn)
	return findInReply(conn, c.expect)
}

// findInReply reads until it has seen text, which must end within maxReplyBytes.
func findInReply(from io.Reader, text []byte) error {
	reply := make([]byte, 0, maxReplyBytes)
	var err error
	for !bytes.Contains(reply, text) {
		switch {
		case len(reply) == maxReplyBytes:
			return fmt.Errorf("%w %q in its first %d bytes", errWrongReply, text, maxReplyBytes)
		case err != nil && len(reply) > 0:
			return fmt.Errorf("%w %q", errWrongReply, text)
		case err != nil:
			return describe(err, "no reply")
		}
		var n int
		n, err = from.Read(reply[len(reply):maxReplyBytes])
		reply = reply[:len(reply)+n]
	}
	return nil
}

// awaitClose lets the server finish and close first. Closing with data unread would reset the
// connection, which MariaDB counts against the client's host until it blocks that host.
func awaitClose(conn *net.TCPConn) {
	_ = conn.CloseWrite()
	_ = conn.SetReadDeadline(time.Now().Add(maxBodyTime))
	_, _ = io.CopyN(io.Discard, conn, maxBodyBytes)
}
