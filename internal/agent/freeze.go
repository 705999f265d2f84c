package agent

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

// freezeDetector tells a running service from a frozen one. A successful connect does not, because
// the kernel accepts connections for a frozen process too. So the detector closes its half of the
// connection without sending a byte. A running service reacts: it closes the other half, or has
// already sent a greeting. A frozen one does neither.
//
// A few services never react, so silence is a failure only if the service has reacted before.
type freezeDetector struct {
	mu sync.Mutex
	// confidence is 1 once the service is known to react, 0 at first, and -1 after it has been
	// silent.
	confidence int
	warnOnce   sync.Once
}

func (d *freezeDetector) exchange(ctx context.Context, conn *net.TCPConn) error {
	_, err := d.halfClose(ctx, conn)
	return err
}

// halfClose runs the test, and returns the start of the service's greeting, if it sent one.
func (d *freezeDetector) halfClose(ctx context.Context, conn *net.TCPConn) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// If silence is to pass, the read must end before the probe times out.
	if deadline, ok := ctx.Deadline(); ok && d.confidence <= 0 {
		if err := conn.SetReadDeadline(time.Now().Add(time.Until(deadline) / 2)); err != nil {
			return nil, err
		}
	}
	// This fails only if the service has reset the connection, which the read shows too.
	_ = conn.CloseWrite()
	greeting := make([]byte, 512)
	n, err := conn.Read(greeting)
	switch {
	case errors.Is(err, net.ErrClosed): // The prober closed it at its timeout.
		return nil, errors.New("the service accepts connections but does not serve them")
	case !errors.Is(err, os.ErrDeadlineExceeded):
		d.confidence = min(d.confidence+1, 1)
	default:
		// Even a service that never reacts closes its connections when it exits. So after silence,
		// only two reactions in a row show that it reacts.
		d.confidence = -1
		d.warnOnce.Do(func() {
			klog.FromContext(ctx).Info("The service has not reacted to a closed connection; until it does, only an http or grpc probe can tell that it is frozen")
		})
	}
	return greeting[:n], nil
}
