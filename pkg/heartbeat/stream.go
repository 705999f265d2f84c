package heartbeat

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/coder/websocket"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// stream is the client's end of a lease stream. One goroutine may send while another receives.
type stream interface {
	// send sends a heartbeat or, for nil, renews the last one.
	send(beat *v1alpha1.PeerLeaseSpec) error
	// receive returns the next answer. It has at most Skip if it repeats the last one with a lease.
	receive() (leasestream.Answer, error)
}

// dialStream opens a stream, which is closed when ctx ends.
type dialStream func(ctx context.Context) (stream, error)

// refusedError is an HTTP answer to the request for a stream.
type refusedError struct{ status int }

func (e refusedError) Error() string {
	return fmt.Sprintf("a lease stream was refused with HTTP status %d", e.status)
}

// restClientOf returns the REST client behind a generated client, or nil for any other.
func restClientOf(client Client) *rest.RESTClient {
	generated, ok := client.(interface{ GetClient() rest.Interface })
	if !ok {
		return nil
	}
	restClient, _ := generated.GetClient().(*rest.RESTClient)
	return restClient
}

// webSocketDialer dials with the address, credentials and proxy of client.
func webSocketDialer(client *rest.RESTClient, peer *v1alpha1.PeerEndpoint) dialStream {
	location := client.Get().Namespace(peer.Namespace).Resource("peerendpoints").Name(peer.Name).SubResource(leasestream.Subresource).URL()
	location.RawQuery = "" // rest.Config.Timeout is for the upgrade, and not for the stream
	address := location.String()
	return func(ctx context.Context) (stream, error) {
		//nolint:bodyclose // Dial closes it
		conn, response, err := websocket.Dial(ctx, address, &websocket.DialOptions{HTTPClient: client.Client, Subprotocols: []string{leasestream.Protocol}})
		if err != nil && response != nil {
			return nil, refusedError{response.StatusCode}
		}
		if request := (*url.Error)(nil); errors.As(err, &request) {
			return nil, request // the library's own words add nothing
		}
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { _ = conn.CloseNow() })
		if conn.Subprotocol() != leasestream.Protocol {
			return nil, refusedError{http.StatusSwitchingProtocols}
		}
		conn.SetReadLimit(leasestream.MaxMessageBytes)
		return &webSocket{conn: conn}, nil
	}
}

// webSocket passes no deadline to conn, since that would cost allocations for each renewal. A write
// cannot block, because only a few small messages are ever unanswered.
type webSocket struct {
	conn    *websocket.Conn
	scratch [2]byte
}

func (w *webSocket) send(beat *v1alpha1.PeerLeaseSpec) error {
	if beat == nil {
		return w.conn.Write(context.Background(), websocket.MessageBinary, nil)
	}
	message, err := json.Marshal(beat)
	if err != nil {
		return err
	}
	return w.conn.Write(context.Background(), websocket.MessageText, message)
}

func (w *webSocket) receive() (leasestream.Answer, error) {
	kind, reader, err := w.conn.Reader(context.Background())
	if err != nil {
		return leasestream.Answer{}, explainEnd(err)
	}
	if kind == websocket.MessageBinary {
		switch _, err := io.ReadFull(reader, w.scratch[:]); {
		case errors.Is(err, io.EOF):
			return leasestream.Answer{}, nil
		case errors.Is(err, io.ErrUnexpectedEOF):
			return leasestream.Answer{Skip: w.scratch[0]}, nil
		default:
			return leasestream.Answer{}, errors.Join(errors.New("the server sent a binary message of more than one byte"), err)
		}
	}
	message, err := io.ReadAll(reader)
	if err != nil {
		return leasestream.Answer{}, err
	}
	return leasestream.DecodeAnswer(message)
}

// explainEnd words the usual ends of a stream for the log, without the library's talk of frames.
func explainEnd(err error) error {
	var closed websocket.CloseError
	switch {
	case errors.As(err, &closed):
		return fmt.Errorf("the server closed it: %s", cmp.Or(closed.Reason, closed.Code.String()))
	case errors.Is(err, io.EOF):
		return errors.New("the connection was closed")
	default:
		return err
	}
}
