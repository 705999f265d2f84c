package remote

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// maxTextLength limits each text from a host, so that those of several hosts fit in one
// condition's message.
const maxTextLength = 512

// alertCertificateExpired is certificate_expired of RFC 8446.
const alertCertificateExpired tls.AlertError = 45

// client makes the protocol's calls to one host.
type client struct {
	url string
	// serverName is what the host's certificate must be for. Empty means the host in the URL.
	serverName   string
	credentials  *protocol.Credentials
	checkRevoked func(*x509.Certificate) error
	transport    *http.Transport

	// lifetime ends when the host is removed.
	lifetime    context.Context
	endLifetime context.CancelCauseFunc
	// connections maps each open *connection to the host's certificate on it.
	connections sync.Map
	// certificate is that of the newest connection.
	certificate atomic.Pointer[x509.Certificate]
}

func newClient(url, serverName string, credentials *protocol.Credentials, checkRevoked func(*x509.Certificate) error) *client {
	c := &client{url: url, serverName: serverName, credentials: credentials, checkRevoked: checkRevoked}
	c.lifetime, c.endLifetime = context.WithCancelCause(context.Background())
	// The transport has no Proxy: HTTPS_PROXY is meant for cloud APIs, and balancer hosts are
	// dialled directly.
	c.transport = &http.Transport{
		DialTLSContext:      c.dial,
		ForceAttemptHTTP2:   true,
		MaxIdleConnsPerHost: 64,
		IdleConnTimeout:     30 * time.Second,
		// Close a connection that stops answering. After a network partition, TCP's
		// retransmission backoff would otherwise stall it for minutes.
		HTTP2: &http.HTTP2Config{SendPingTimeout: pingPeriod + pingTimeout, PingTimeout: pingPeriod},
	}
	return c
}

// post makes one call. An error that the host itself reports is a *protocol.Error.
func post[Reply any](ctx context.Context, c *client, path string, message any) (Reply, error) {
	var none Reply
	body, err := json.Marshal(message)
	if err != nil {
		return none, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+path, bytes.NewReader(body))
	if err != nil {
		return none, err
	}
	request.Header.Set("Content-Type", "application/json")
	// A nil value is not sent, but lets net/http retry the request if the host has just closed
	// the idle connection.
	request.Header["Idempotency-Key"] = nil
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return none, c.transportError(ctx, err)
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(io.LimitReader(response.Body, protocol.MaxMessageBytes+1)); err != nil {
		return none, c.transportError(ctx, err)
	}
	return decodeReply[Reply](response.StatusCode, body)
}

// transportError returns an error whose text is stable. It leaves out the local port and the
// current time, which would change the binding's status at every failure.
func (c *client) transportError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if cause := c.certificateProblem(err); cause != nil {
		return cause
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Source != nil {
		return op.Err
	}
	return err
}

// certificateProblem says which side's certificate is expired or not yet valid, if that
// explains a failed connection. TLS errors do not say which.
func (c *client) certificateProblem(err error) error {
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok {
		if problem := pki.CheckDates(invalid.Cert, time.Now()); problem != nil {
			return fmt.Errorf("cannot verify the balancer host: %w", problem)
		}
	}
	if problem := pki.CheckDates(c.credentials.Certificate(), time.Now()); problem != nil {
		return fmt.Errorf("this server's client certificate is not valid: %w", problem)
	}
	// crypto/tls does not export the type of an alert that it receives.
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Err.Error() == alertCertificateExpired.Error() {
		return errors.New("the balancer host rejects this server's certificate as expired or not yet valid; check its clock, and the dates of its ca.crt")
	}
	return nil
}

// foreignReply is a failure whose body is not the protocol's.
type foreignReply struct {
	status  int
	excerpt string
}

func (r *foreignReply) Error() string {
	return fmt.Sprintf("HTTP status %d, and no reply in version 1 of the remote protocol: %s", r.status, r.excerpt)
}

func decodeReply[Reply any](status int, body []byte) (reply Reply, err error) {
	if len(body) > protocol.MaxMessageBytes {
		return reply, fmt.Errorf("its reply is larger than %d bytes", protocol.MaxMessageBytes)
	}
	body = bytes.TrimPrefix(body, []byte("\ufeff"))
	if status == http.StatusOK {
		if err := json.Unmarshal(body, &reply); err != nil {
			return reply, fmt.Errorf("its reply is malformed: %s", sanitize(err.Error()))
		}
		return reply, nil
	}
	var failure protocol.Error
	if json.Unmarshal(body, &failure) != nil || failure.Code == "" {
		return reply, &foreignReply{status: status, excerpt: fmt.Sprintf("%.100q", body)}
	}
	failure.Message = sanitize(cmp.Or(failure.Message, string(failure.Code)))
	return reply, &failure
}

// postForStatus is post for a reply that goes into a binding's status. It validates the
// ingress and sanitizes the texts.
func (c *client) postForStatus(ctx context.Context, path string, message any) (provider.Status, error) {
	status, err := post[provider.Status](ctx, c, path, message)
	if err != nil {
		return provider.Status{}, err
	}
	for _, ingress := range status.Ingress {
		if _, err := netip.ParseAddr(ingress.IP); err != nil && (ingress.IP != "" || ingress.Hostname == "") {
			return provider.Status{}, fmt.Errorf("its reply has an ingress with no hostname or a bad IP: %.64q", ingress.IP)
		}
	}
	status.Name, status.Degraded = sanitize(status.Name), sanitize(status.Degraded)
	for i := range status.Skipped {
		status.Skipped[i].Message = sanitize(status.Skipped[i].Message)
	}
	return status, nil
}

// sanitize truncates a text from a host and replaces unprintable characters, so that it is
// safe in a status field and on a terminal.
func sanitize(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, fmt.Sprintf("%.*s", maxTextLength, text))
}
