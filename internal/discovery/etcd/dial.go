package etcd

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// dialer connects to etcd members. Its functions are nil unless the flags name files.
type dialer struct {
	rootCAs           func() *x509.CertPool
	clientCertificate func() *tls.Certificate
}

// dial uses plain gRPC. etcd's client would retry, and so hide what a check looks for.
//
// It makes the first connection itself and hands that to gRPC, because gRPC would log
// each failure to connect: twice a second for as long as a member is down.
func (d dialer) dial(ctx context.Context, t target) (*grpc.ClientConn, error) {
	host := t.host
	if t.address.IsValid() {
		host = t.address.String()
	}
	address := net.JoinHostPort(host, strconv.Itoa(int(t.port)))
	connect, transport := (&net.Dialer{}).DialContext, insecure.NewCredentials()
	if t.secure {
		config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: t.host, NextProtos: []string{"h2"}}
		if d.rootCAs != nil {
			config.RootCAs = d.rootCAs()
		}
		if d.clientCertificate != nil {
			config.Certificates = []tls.Certificate{*d.clientCertificate()}
		}
		connect, transport = (&tls.Dialer{Config: config}).DialContext, handshakeDone{credentials.NewTLS(config)}
	}
	conn, err := connect(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}

	// Once ctx has ended, the connection is either gRPC's or closed.
	unclaimed := context.AfterFunc(ctx, func() { _ = conn.Close() })
	return grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(transport),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			if unclaimed() {
				return conn, nil
			}
			return connect(ctx, "tcp", address)
		}))
}

// handshakeDone tells gRPC that the TLS handshake is already done. Requests must still say https,
// or etcd would not look at the client certificate.
type handshakeDone struct {
	credentials.TransportCredentials
}

func (handshakeDone) ClientHandshake(_ context.Context, _ string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return conn, credentials.TLSInfo{CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}}, nil
}
