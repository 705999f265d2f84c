package server

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// WaitReady returns once the server's own /readyz passes.
func (s *Server) WaitReady(ctx context.Context) error {
	return wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		return s.loopback.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error() == nil, nil
	})
}
