package etcd

import (
	"context"
	"crypto/tls"
	"net"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// dial uses plain gRPC. etcd's client would retry, and so hide what a check looks for.
//
// It connects before gRPC does, which would log each failure: twice a second for
// as long as a member is down.
func (o *Options) dial(ctx context.Context, t target) (*grpc.ClientConn, error) {
	host := t.host
	if t.address.IsValid() {
		host = t.address.String()
	}
	address := net.JoinHostPort(host, strconv.Itoa(int(t.port)))
	connect, transport := (&net.Dialer{}).DialContext, insecure.NewCredentials()
	if t.secure {
		config, err := o.tlsConfig(t.host)
		if err != nil {
			return nil, err
		}
		config.NextProtos = []string{"h2"}
		connect, transport = (&tls.Dialer{Config: config}).DialContext, secured{credentials.NewTLS(config)}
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

// secured tells gRPC of a handshake that is over. Requests must still say https,
// or etcd would not look at the client certificate.
type secured struct {
	credentials.TransportCredentials
}

func (secured) ClientHandshake(_ context.Context, _ string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return conn, credentials.TLSInfo{CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}}, nil
}
