package balancer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// retryPeriod is the pause between tries to listen, which may fail while the machine is still booting.
	retryPeriod = time.Second
	// connectionLifetime limits the reuse of a connection, so that replaced certificates take effect.
	connectionLifetime = time.Minute
)

func run(ctx context.Context, c config) error {
	if err := os.MkdirAll(c.stateDir, 0o700); err != nil {
		return fmt.Errorf("--state-dir: %w", err)
	}
	lock := flock.New(filepath.Join(c.stateDir, "lock"))
	if locked, err := lock.TryLock(); err != nil {
		return fmt.Errorf("--state-dir: %w", err)
	} else if !locked {
		return fmt.Errorf("--state-dir: another peer-balancer is using %s", c.stateDir)
	}
	defer lock.Close()

	credentials, err := protocol.LoadCredentials(filepath.Join(c.certDir, "ca.crt"), filepath.Join(c.certDir, "tls.crt"), filepath.Join(c.certDir, "tls.key"))
	if err != nil {
		return fmt.Errorf("--cert-dir: %w; `peer-apiserver issue balancer` makes these files", err)
	}
	files := &statefile.Tracker{}
	if err := files.FindDamaged(c.stateDir); err != nil {
		return fmt.Errorf("--state-dir: %w", err)
	}
	fence, err := openFence(ctx, filepath.Join(c.stateDir, "term"), files)
	if err != nil {
		return err
	}
	plane, err := openDataPlane(c, files)
	if err != nil {
		return err
	}
	defer plane.Close()

	h := newHandler(plane, fence)
	ctx, stop := context.WithCancel(ctx)
	var background sync.WaitGroup
	background.Go(func() { plane.Watch(ctx, func(provider.Ref) { h.newEpoch() }) })
	background.Go(func() { plane.WatchBackends(ctx, h.changes.add) })
	background.Go(func() { logVerdicts(ctx, plane, h.changes) })
	if c.metricsAddress != "" {
		background.Go(func() {
			if listener := listen(ctx, c.metricsAddress, "metrics"); listener != nil {
				serveMonitoring(ctx, listener, plane, credentials)
			}
		})
	}
	defer background.Wait()
	defer stop()

	listener := listen(ctx, c.listen, "the server")
	if listener == nil {
		return nil
	}
	klog.FromContext(ctx).Info("Serving", "address", listener.Addr(), "provider", c.provider, "version", version.String())
	return serve(ctx, listener, credentials, h.routes())
}

func openDataPlane(c config, files *statefile.Tracker) (hostlb.Provider, error) {
	dir := filepath.Join(c.stateDir, c.provider)
	if c.provider == providerHAProxy {
		return haproxy.New(haproxy.Config{BindAddress: c.bindAddress, AllowedAddresses: c.allowed, StateDir: dir, Binary: c.haproxyBinary, Files: files})
	}
	store := &hostlb.Store{Dir: dir, Files: files, Validate: validateStored}
	return proxy.New(proxy.Config{BindAddress: c.bindAddress, AllowedAddresses: c.allowed, Store: store})
}

// listen keeps trying until ctx ends, and then returns nil. To exit instead would take
// the stored balancers down, although they do not need this address.
func listen(ctx context.Context, address, purpose string) (listener net.Listener) {
	var last string
	_ = wait.PollUntilContextCancel(ctx, retryPeriod, true, func(ctx context.Context) (done bool, err error) {
		if listener, err = net.Listen("tcp", address); err != nil && err.Error() != last {
			last = err.Error()
			klog.FromContext(ctx).Error(err, "Cannot listen for "+purpose+"; serving the stored balancers, and will keep trying")
		}
		return err == nil, nil
	})
	return listener
}

type openedKey struct{}

func serve(ctx context.Context, listener net.Listener, credentials *protocol.Credentials, handler http.Handler) error {
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if time.Since(r.Context().Value(openedKey{}).(time.Time)) > connectionLifetime {
				w.Header().Set("Connection", "close")
			}
			handler.ServeHTTP(w, r)
		}),
		ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, openedKey{}, time.Now())
		},
		TLSConfig: &tls.Config{
			MinVersion:         tls.VersionTLS12,
			GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return credentials.Config(), nil },
		},
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		IdleTimeout:       connectionLifetime,
		ErrorLog:          klog.NewStandardLogger("INFO"),
	}
	// Calls in flight need not finish: after a restart the epoch is new, so the server sends every balancer again.
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
