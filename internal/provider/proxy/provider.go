// Package proxy is a TCP load balancer inside the calling process. It is a driver of
// package hostlb: it listens, picks a backend, relays, and runs health checks.
package proxy

import (
	"context"
	"fmt"
	"math"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// descriptorsPerConnection is two sockets and two splice pipes, with a quarter to
	// spare for the process that embeds the proxy.
	descriptorsPerConnection = 8
	// tickPeriod is how often a parked balancer tries to listen.
	tickPeriod = time.Second
)

// Config is the provider's entry in a provider configuration.
type Config struct {
	// BindAddress is where a balancer listens unless it asks for addresses. Empty means 127.0.0.1.
	BindAddress string `json:"bindAddress,omitempty"`

	// AllowedAddresses are the other addresses that a balancer may ask for.
	AllowedAddresses []netip.Prefix `json:"-"`

	// Store, if set, keeps the balancers across restarts.
	Store *hostlb.Store `json:"-"`
}

// Validate returns all that is wrong with the configuration.
func (c Config) Validate(path *field.Path) field.ErrorList {
	return hostlb.ValidateBindAddress(c.BindAddress, path.Child("bindAddress"))
}

// Provider runs balancers until it is closed, which cuts their connections.
type Provider struct {
	*hostlb.Engine[*hostlb.Balancer]
}

// New returns a provider that serves the stored balancers, if any.
func New(config Config) (*Provider, error) {
	var descriptors unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors); err != nil {
		return nil, fmt.Errorf("read the limit on open files: %w", err)
	}
	return newWithLimit(config, int64(min(descriptors.Cur, math.MaxInt32)/descriptorsPerConnection))
}

func newWithLimit(config Config, maxConnections int64) (*Provider, error) {
	host, err := hostlb.NewHost(config.BindAddress, config.AllowedAddresses)
	if err != nil {
		return nil, err
	}
	ctx := context.Background()
	state := hostlb.NewState(host, &statefile.Tracker{}, func(b hostlb.Balancer) (*hostlb.Balancer, error) { return &b, nil })
	if config.Store != nil {
		if err := state.Restore(ctx, config.Store); err != nil {
			return nil, err
		}
	}
	d := &driver{host: host, state: state, limit: newLimit(maxConnections), running: map[string]*balancer{}}
	d.Tick(ctx)
	return &Provider{hostlb.Start(ctx, state, d, tickPeriod)}, nil
}

// Answers implements hostlb.Provider. The proxy runs whenever its caller does.
func (*Provider) Answers() error { return nil }

// Ensure works even if ctx has ended. If it gave up while the engine applied the change, the change
// would not be saved, and a replica that has stopped leading could miss the balancer and go on listening.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	return p.Engine.Ensure(context.WithoutCancel(ctx), request)
}

// Delete works even if ctx has ended, as it has when a replica stops leading.
func (p *Provider) Delete(ctx context.Context, unwanted provider.Balancer) error {
	return p.Engine.Delete(context.WithoutCancel(ctx), unwanted)
}
