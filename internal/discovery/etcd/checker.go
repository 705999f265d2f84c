package etcd

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/peer-apiserver/peer-apiserver/internal/discovery"
)

var errLearner = errors.New("it is a learner, and serves no clients until it is promoted")

type checker struct {
	dialer     dialer
	member     discovery.Member
	connection *grpc.ClientConn
}

func (s *source) Checker(member discovery.Member) discovery.Checker {
	return &checker{dialer: s.dialer, member: member}
}

// Check passes if the member serves a linearizable read, which needs a quorum. It ignores etcd's
// alarms, because a cluster that is out of space must stay reachable for the deletes that free it.
func (c *checker) Check(ctx context.Context) (string, error) {
	if c.connection == nil {
		t, ok := targetOf(c.member)
		if !ok {
			return "", errors.New("it has no client URL")
		}
		connection, err := c.dialer.dial(ctx, t)
		if err != nil {
			return "", err
		}
		c.connection = connection
	}

	state, err := etcdserverpb.NewMaintenanceClient(c.connection).Status(ctx, &etcdserverpb.StatusRequest{})
	if err != nil && !isDenied(err) {
		return "", c.closeAfter(err)
	}
	if answered := nameFor(state.GetHeader().GetMemberId()); err == nil && answered != c.member.Name {
		return "", fmt.Errorf("another member, %s, answers at its address", answered)
	}
	if state.GetIsLearner() {
		return state.GetVersion(), errLearner
	}
	_, err = etcdserverpb.NewKVClient(c.connection).Range(ctx, &etcdserverpb.RangeRequest{Key: []byte("health"), CountOnly: true})
	if err != nil && !isDenied(err) {
		return state.GetVersion(), c.closeAfter(err)
	}
	return state.GetVersion(), nil
}

// isDenied reports whether etcd's authorization refused the request, which shows that the member
// works.
func isDenied(err error) bool {
	err = rpctypes.Error(err)
	return errors.Is(err, rpctypes.ErrPermissionDenied) || errors.Is(err, rpctypes.ErrUserEmpty)
}

// closeAfter closes the connection after a failure, so that gRPC's reconnect backoff does not delay
// the next check. It returns err without gRPC's prefix.
func (c *checker) closeAfter(err error) error {
	c.Close()
	return errors.New(status.Convert(err).Message())
}

func (c *checker) Close() {
	if c.connection != nil {
		_ = c.connection.Close()
		c.connection = nil
	}
}
