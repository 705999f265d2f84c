package cloud

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	cloudprovider "k8s.io/cloud-provider"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// startWait is how long the server's start waits to learn whether the cloud has
// load balancers.
const startWait = 3 * time.Second

var errNoBalancers = errors.New("it does not support load balancers")

// connection is a cloud that is ready for calls.
type connection struct {
	cloudprovider.Interface
	balancers cloudprovider.LoadBalancer
	guard     Guard
}

// session sets a cloud up in the background, where it can hang or fail without
// holding up the server.
type session struct {
	config Config
	host   *host
	resync func(provider.Ref)

	// use is closed by the first call. Initialize may start a cloud's own
	// controllers, so it waits for that: only a leader makes calls.
	use     chan struct{}
	useOnce sync.Once

	// tried is closed once the first attempt to build the cloud has ended, and
	// settled once there is a connection or a failure to report.
	tried, settled chan struct{}
	connection     atomic.Pointer[connection]
	failure        atomic.Pointer[error]
}

func openSession(ctx context.Context, config Config, host *host, resync func(provider.Ref)) (*session, error) {
	if _, err := readConfigFile(config.ConfigFile); err != nil {
		return nil, fmt.Errorf("cloud provider %q: %w", config.Name, err)
	}
	s := &session{config: config, host: host, resync: resync, use: make(chan struct{}), tried: make(chan struct{}), settled: make(chan struct{})}
	go s.run(ctx)
	select {
	case <-s.tried:
		if failure := s.failure.Load(); failure != nil && errors.Is(*failure, errNoBalancers) {
			return nil, *failure
		}
	case <-time.After(startWait):
	}
	return s, nil
}

func (s *session) run(ctx context.Context) {
	tried := sync.OnceFunc(func() { close(s.tried) })
	settled := sync.OnceFunc(func() { close(s.settled) })
	backoff := wait.Backoff{Duration: time.Second, Factor: 2, Jitter: 0.1, Steps: 6, Cap: time.Minute}
	// Until fails only when the provider is closed.
	_ = backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		defer tried()
		defer settled()
		connection, err := s.connect(ctx, tried)
		if err != nil {
			err = fmt.Errorf("cloud provider %q cannot be used: %w", s.config.Name, err)
			s.failure.Store(&err)
			if ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Failed to set up a cloud provider")
			}
			return false, nil
		}
		s.connection.Store(connection)
		return true, nil
	})
}

func (s *session) connect(ctx context.Context, built func()) (_ *connection, err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("panic: %v", r)
		}
	}()
	// Read anew at each attempt, so that mending the file needs no restart.
	file, err := readConfigFile(s.config.ConfigFile)
	if err != nil {
		return nil, err
	}
	cloud, err := cloudprovider.GetCloudProvider(s.config.Name, file)
	if err != nil {
		return nil, err
	}
	if _, ok := cloud.LoadBalancer(); !ok {
		return nil, errNoBalancers
	}
	guard, err := s.newGuard(ctx)
	if err != nil {
		return nil, err
	}
	s.failure.Store(nil)
	built()

	select {
	case <-s.use:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	cloud.Initialize(s.host, ctx.Done())
	if user, ok := cloud.(cloudprovider.InformerUser); ok && s.host.present {
		user.SetInformers(s.host.informers)
		s.host.informers.Start(ctx.Done())
	}
	// Some clouds copy what Initialize gave them into each LoadBalancer that they return.
	balancers, ok := cloud.LoadBalancer()
	if !ok {
		return nil, errNoBalancers
	}
	return &connection{Interface: cloud, balancers: balancers, guard: guard}, nil
}

func (s *session) newGuard(ctx context.Context) (Guard, error) {
	factory := guardFactories[s.config.Name]
	if factory == nil {
		return noGuard{}, nil
	}
	file, err := readConfigFile(s.config.ConfigFile)
	if err != nil {
		return nil, err
	}
	return factory(ctx, file, s.resync)
}

func (s *session) get(ctx context.Context) (*connection, error) {
	s.useOnce.Do(func() { close(s.use) })
	select {
	case <-s.settled:
	case <-ctx.Done():
	}
	if connection := s.connection.Load(); connection != nil {
		return connection, nil
	}
	if failure := s.failure.Load(); failure != nil {
		return nil, *failure
	}
	return nil, &provider.RetryError{After: time.Second, Message: fmt.Sprintf("cloud provider %q is starting", s.config.Name)}
}

// readConfigFile returns a nil reader for no file, which is how clouds tell.
func readConfigFile(path string) (io.Reader, error) {
	if path == "" {
		return nil, nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read its configuration: %w", err)
	}
	return bytes.NewReader(bytes.TrimPrefix(data, []byte("\ufeff"))), nil
}
