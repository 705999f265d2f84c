//go:build e2e

package framework

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Stream is a lease stream that sends only what the test asks for. It never retries or reconnects.
type Stream struct {
	conn *websocket.Conn
	// answers is closed when the connection ends, and end then says why.
	answers chan leasestream.Answer
	end     error
}

// unreadAnswers is how many answers a Stream keeps for a test that has not read them yet.
const unreadAnswers = 1024

// OpenStream opens a peer's lease stream with the client's certificate or token. If the server refuses, the
// error is an API status.
func (c *Client) OpenStream(ctx context.Context, namespace, name string) (*Stream, error) {
	tlsConfig, err := rest.TLSConfigFor(c.Config)
	if err != nil {
		return nil, err
	}
	header := http.Header{}
	if c.Config.BearerToken != "" {
		header.Set("Authorization", "Bearer "+c.Config.BearerToken)
	}
	url := fmt.Sprintf("wss://%s/apis/%s/namespaces/%s/peerendpoints/%s/%s",
		strings.TrimPrefix(c.Config.Host, "https://"), v1alpha1.SchemeGroupVersion, namespace, name, leasestream.Subresource)
	dialer := websocket.Dialer{TLSClientConfig: tlsConfig, Subprotocols: []string{leasestream.Protocol}, HandshakeTimeout: Timeout}
	conn, response, err := dialer.DialContext(ctx, url, header)
	if response != nil {
		defer func() { _ = response.Body.Close() }()
	}
	if errors.Is(err, websocket.ErrBadHandshake) {
		refusal := &apierrors.StatusError{}
		if json.NewDecoder(response.Body).Decode(&refusal.ErrStatus) != nil {
			refusal.ErrStatus.Message = response.Status
		}
		refusal.ErrStatus.Code = int32(response.StatusCode)
		return nil, refusal
	} else if err != nil {
		return nil, err
	}
	s := &Stream{conn: conn, answers: make(chan leasestream.Answer, unreadAnswers)}
	go func() {
		s.end = s.receive()
		close(s.answers)
	}()
	return s, nil
}

// receive reads in the background, because a WebSocket is of no use after a read has timed out.
func (s *Stream) receive() error {
	var last leasestream.Answer
	for {
		kind, message, err := s.conn.ReadMessage()
		if err != nil {
			return err
		}
		answer := last
		if kind == websocket.TextMessage {
			if answer, err = leasestream.DecodeAnswer(message); err != nil {
				return err
			}
		} else if len(message) > 1 || last.Lease == nil {
			return fmt.Errorf("the server sent the binary message %q after %+v", message, last)
		}
		if answer.Lease != nil {
			last = answer
		}
		s.answers <- answer
	}
}

// Send sends a heartbeat, and does not wait for its answer.
func (s *Stream) Send(beat v1alpha1.PeerLeaseSpec) error { return s.conn.WriteJSON(beat) }

// SendRenewal renews the last heartbeat, and does not wait for the answer.
func (s *Stream) SendRenewal() error { return s.conn.WriteMessage(websocket.BinaryMessage, nil) }

// Read returns the next answer. A refusal is an API status, and the end of the connection is a
// *websocket.CloseError or a network error. If ctx ends first, the stream stays usable.
func (s *Stream) Read(ctx context.Context) (*v1alpha1.PeerLease, error) {
	select {
	case answer, open := <-s.answers:
		switch {
		case !open:
			return nil, s.end
		case answer.Error != nil:
			return nil, &apierrors.StatusError{ErrStatus: *answer.Error}
		default:
			return answer.Lease, nil
		}
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Heartbeat is Send and then Read.
func (s *Stream) Heartbeat(ctx context.Context, beat v1alpha1.PeerLeaseSpec) (*v1alpha1.PeerLease, error) {
	// If the write fails, so does the read, and it has the server's reason.
	_ = s.Send(beat)
	return s.Read(ctx)
}

// Renew is SendRenewal and then Read.
func (s *Stream) Renew(ctx context.Context) (*v1alpha1.PeerLease, error) {
	_ = s.SendRenewal()
	return s.Read(ctx)
}

// RenewUntilEnd renews at that interval until a renewal fails, and returns its error.
func (s *Stream) RenewUntilEnd(ctx context.Context, interval time.Duration) error {
	for {
		if _, err := s.Renew(ctx); err != nil {
			return err
		}
		time.Sleep(interval)
	}
}

// Close drops the connection, as a process that dies would. It releases nothing.
func (s *Stream) Close() { _ = s.conn.NetConn().Close() }

// Streams returns how many lease streams are open at the replica.
func (s *Server) Streams(t testing.TB) int {
	t.Helper()
	return int(s.Metric(t, "peer_apiserver_lease_streams"))
}
