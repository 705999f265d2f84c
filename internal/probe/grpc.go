package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

type grpcCheck struct {
	address netip.AddrPort
	service string
}

func (c grpcCheck) exchange(ctx context.Context, conn *net.TCPConn) error {
	client, err := grpc.NewClient("passthrough:///"+c.address.String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return conn, nil }),
		grpc.WithUserAgent(userAgent),
		grpc.WithMaxHeaderListSize(maxAnswerBytes),
	)
	if err != nil {
		return err
	}
	defer client.Close()

	answer, err := healthpb.NewHealthClient(client).Check(ctx,
		&healthpb.HealthCheckRequest{Service: c.service}, grpc.MaxCallRecvMsgSize(maxAnswerBytes))
	switch code := status.Code(err); {
	case code == codes.Unimplemented:
		return errors.New("the server has no gRPC health service")
	case code == codes.NotFound:
		return fmt.Errorf("the gRPC health service does not know %q", c.service)
	case err != nil:
		return fmt.Errorf("gRPC code %s", code)
	case answer.GetStatus() != healthpb.HealthCheckResponse_SERVING:
		return fmt.Errorf("gRPC health is %s", answer.GetStatus())
	}
	return nil
}
