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

// startupWait is how long server startup waits to learn whether the cloud supports load
// balancers.
const startupWait = 3 * time.Second

var errNoBalancers = errors.New("it does not support load balancers")

// connection is a cloud that is ready for calls.
type connection struct {
	cloudprovider.Interface
	balancers cloudprovider.LoadBalancer
	guard     Guard
}

// connector sets up a cloud in the background, so that a setup that hangs or fails does not
// block the server.
type connector struct {
	config      Config
	hostCluster *hostCluster
	resync      func(provider.Ref)

	// firstCall is closed by the first call to the cloud. Initialize waits for it, because
	// Initialize may start the cloud's own controllers. Those must run only on the leader, and
	// only the leader makes calls.
	firstCall     chan struct{}
	firstCallOnce sync.Once

	// built is closed once the first attempt to build the cloud has ended, before Initialize.
	// attempted is closed once there is a connection or a failure to report.
	built, attempted chan struct{}
	connection       atomic.Pointer[connection]
	failure          atomic.Pointer[error]
}

func startConnector(ctx context.Context, config Config, hostCluster *hostCluster, resync func(provider.Ref)) (*connector, error) {
	if _, err := readConfigFile(config.ConfigFile); err != nil {
		return nil, fmt.Errorf("cloud provider %q: %w", config.Name, err)
	}
	c := &connector{config: config, hostCluster: hostCluster, resync: resync, firstCall: make(chan struct{}), built: make(chan struct{}), attempted: make(chan struct{})}
	go c.run(ctx)
	select {
	case <-c.built:
		if failure := c.failure.Load(); failure != nil && errors.Is(*failure, errNoBalancers) {
			return nil, *failure
		}
	case <-time.After(startupWait):
	}
	return c, nil
}

func (c *connector) run(ctx context.Context) {
	built := sync.OnceFunc(func() { close(c.built) })
	attempted := sync.OnceFunc(func() { close(c.attempted) })
	backoff := wait.Backoff{Duration: time.Second, Factor: 2, Jitter: 0.1, Steps: 6, Cap: time.Minute}
	// Until fails only when the provider is closed.
	_ = backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		defer built()
		defer attempted()
		connection, err := c.connect(ctx, built)
		if err != nil {
			err = fmt.Errorf("cloud provider %q cannot be used: %w", c.config.Name, err)
			c.failure.Store(&err)
			if ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Failed to set up a cloud provider")
			}
			return false, nil
		}
		c.connection.Store(connection)
		return true, nil
	})
}

func (c *connector) connect(ctx context.Context, built func()) (_ *connection, err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("panic: %v", r)
		}
	}()
	// Read the file at each attempt, so that fixing it needs no restart.
	file, err := readConfigFile(c.config.ConfigFile)
	if err != nil {
		return nil, err
	}
	cloud, err := cloudprovider.GetCloudProvider(c.config.Name, file)
	if err != nil {
		return nil, err
	}
	if _, ok := cloud.LoadBalancer(); !ok {
		return nil, errNoBalancers
	}
	guard, err := c.newGuard(ctx)
	if err != nil {
		return nil, err
	}
	c.failure.Store(nil)
	built()

	select {
	case <-c.firstCall:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	cloud.Initialize(c.hostCluster, ctx.Done())
	if user, ok := cloud.(cloudprovider.InformerUser); ok && c.hostCluster.exists {
		user.SetInformers(c.hostCluster.informers)
		c.hostCluster.informers.Start(ctx.Done())
	}
	// Some clouds copy what Initialize gave them into each LoadBalancer that they return.
	balancers, ok := cloud.LoadBalancer()
	if !ok {
		return nil, errNoBalancers
	}
	return &connection{Interface: cloud, balancers: balancers, guard: guard}, nil
}

func (c *connector) newGuard(ctx context.Context) (Guard, error) {
	factory := guardFactories[c.config.Name]
	if factory == nil {
		return noGuard{}, nil
	}
	file, err := readConfigFile(c.config.ConfigFile)
	if err != nil {
		return nil, err
	}
	return factory(ctx, file, c.resync)
}

// get returns the connection, after waiting for the first attempt to set it up.
func (c *connector) get(ctx context.Context) (*connection, error) {
	c.firstCallOnce.Do(func() { close(c.firstCall) })
	select {
	case <-c.attempted:
	case <-ctx.Done():
	}
	if connection := c.connection.Load(); connection != nil {
		return connection, nil
	}
	if failure := c.failure.Load(); failure != nil {
		return nil, *failure
	}
	return nil, &provider.RetryError{After: time.Second, Message: fmt.Sprintf("cloud provider %q is starting", c.config.Name)}
}

// readConfigFile returns a nil reader for an empty path. Clouds take nil to mean that there is
// no configuration file.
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
