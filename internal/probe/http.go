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

	"github.com/peer-apiserver/peer-apiserver/internal/bom"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	userAgent = "peer-probe"

	// maxAnswerBytes bounds what a target can make us read.
	maxAnswerBytes = 64 << 10
)

type httpCheck struct {
	request []byte
	tls     *tls.Config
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

	check := &httpCheck{request: wire.Bytes()}
	if action.Scheme != v1alpha1.URISchemeHTTPS {
		return check, nil
	}
	check.tls = &tls.Config{
		ServerName:           cmp.Or(action.ServerName, address.Addr().String()),
		InsecureSkipVerify:   len(action.CABundle) == 0,
		GetClientCertificate: target.ClientCertificate,
	}
	if len(action.CABundle) > 0 {
		check.tls.RootCAs = x509.NewCertPool()
		if !check.tls.RootCAs.AppendCertsFromPEM(bom.Trim(action.CABundle)) {
			return nil, errors.New("httpGet.caBundle holds no PEM certificate")
		}
	}
	return check, nil
}

func (c *httpCheck) exchange(ctx context.Context, tcp *net.TCPConn) error {
	var conn net.Conn = tcp
	if c.tls != nil {
		secure := tls.Client(conn, c.tls)
		if err := secure.HandshakeContext(ctx); err != nil {
			return describe(err, "the TLS handshake failed")
		}
		conn = secure
	}
	defer conn.Close()

	// A server that refuses our certificate may be gone already, and its answer
	// says more than the failed write would.
	_, _ = conn.Write(c.request)

	reader := bufio.NewReader(io.LimitReader(conn, maxAnswerBytes))
	for {
		response, err := http.ReadResponse(reader, nil) //nolint:bodyclose // Closing it would read it; the connection is closed instead.
		if err != nil {
			return describe(err, "no HTTP answer")
		}
		switch code := response.StatusCode; {
		case code >= http.StatusBadRequest:
			return fmt.Errorf("HTTP status %d", code)
		case code >= http.StatusOK:
			return nil
		}
	}
}
