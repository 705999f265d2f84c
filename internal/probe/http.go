package probe

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	userAgent = "peer-probe"

	// maxAnswerBytes bounds an HTTP header or a gRPC answer.
	maxAnswerBytes = 64 << 10

	// These bound the reading of what is thrown away: an HTTP body, or the rest of a TCP reply.
	maxBodyBytes = 1 << 20
	maxBodyTime  = time.Second
)

type httpCheck struct {
	request []byte
	target  Target
	// tls is nil for plain HTTP.
	tls *tls.Config
}

func newHTTPCheck(action *v1alpha1.HTTPGetAction, address netip.AddrPort, target Target) (*httpCheck, error) {
	location, err := url.ParseRequestURI("/" + strings.TrimPrefix(action.Path, "/"))
	if err != nil {
		return nil, fmt.Errorf("httpGet.path: %w", err)
	}
	request := &http.Request{Method: http.MethodGet, URL: location, Header: http.Header{}, Close: true}
	for _, header := range action.HTTPHeaders {
		request.Header.Add(header.Name, header.Value)
	}
	request.Host = cmp.Or(request.Header.Get("Host"), address.String())
	for name, value := range map[string]string{"User-Agent": userAgent, "Accept": "*/*"} {
		if request.Header.Values(name) == nil {
			request.Header.Set(name, value)
		}
	}
	var wire bytes.Buffer
	if err := request.Write(&wire); err != nil {
		return nil, fmt.Errorf("httpGet: %w", err)
	}

	check := &httpCheck{request: wire.Bytes(), target: target}
	if action.Scheme != v1alpha1.URISchemeHTTPS {
		return check, nil
	}
	check.tls = &tls.Config{
		ServerName:         cmp.Or(action.ServerName, address.Addr().String()),
		InsecureSkipVerify: len(action.CABundle) == 0,
	}
	if len(action.CABundle) > 0 {
		check.tls.RootCAs = x509.NewCertPool()
		if !check.tls.RootCAs.AppendCertsFromPEM(bytes.TrimPrefix(action.CABundle, []byte("\ufeff"))) {
			return nil, errors.New("httpGet.caBundle holds no PEM certificate")
		}
	}
	return check, nil
}

// currentTLS adds the target's CAs and certificate, which may differ at each check.
func (c *httpCheck) currentTLS() *tls.Config {
	config := c.tls.Clone()
	if c.target.RootCAs != nil {
		config.RootCAs, config.InsecureSkipVerify = c.target.RootCAs(), false
	}
	if c.target.ClientCertificate != nil {
		// Unlike Certificates, this sends the certificate even if the server does not list its CA.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.target.ClientCertificate(), nil }
	}
	return config
}

func (c *httpCheck) exchange(ctx context.Context, tcp *net.TCPConn) error {
	var conn net.Conn = tcp
	if c.tls != nil {
		secure := tls.Client(conn, c.currentTLS())
		if err := secure.HandshakeContext(ctx); err != nil {
			return describeHandshake(err, secure.ConnectionState())
		}
		conn = secure
	}
	defer conn.Close()

	// A server that refuses our certificate may be gone already, and its answer
	// says more than the failed write would.
	_, _ = conn.Write(c.request)

	limited := &io.LimitedReader{R: conn, N: maxAnswerBytes}
	reader := bufio.NewReader(limited)
	for {
		response, err := http.ReadResponse(reader, nil) //nolint:bodyclose // The connection is closed instead.
		if err != nil {
			return describe(err, "no HTTP answer")
		}
		if response.StatusCode < http.StatusOK {
			continue
		}
		limited.N = maxBodyBytes
		discardBody(ctx, conn, response.Body)
		if response.StatusCode >= http.StatusBadRequest {
			return fmt.Errorf("HTTP status %d", response.StatusCode)
		}
		return nil
	}
}

// discardBody lets the server finish its answer, or it would log a broken pipe at
// every check. The status alone decides the check, so errors are ignored, and the
// reading stops well before the check would time out.
func discardBody(ctx context.Context, conn net.Conn, body io.Reader) {
	wait := maxBodyTime
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)/2)
	}
	if conn.SetReadDeadline(time.Now().Add(wait)) == nil {
		_, _ = io.Copy(io.Discard, body)
	}
}
