// Package proxy is a TCP and UDP load balancer inside the calling process. It is a driver of
// package hostlb: it listens, picks a backend, relays, and runs health checks.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// descriptorsPerConnection is two sockets and two splice pipes, one descriptor for
	// a UDP flow, and one to spare for the process that embeds the proxy.
	descriptorsPerConnection = 8
	// maxFlows leaves other programs nearly half of the ports that Linux gives to clients by default.
	maxFlows = 1 << 14
	// tickPeriod is how often a parked balancer tries to listen.
	tickPeriod = time.Second
	// udpDir is the subdirectory in which the UDP ports of balancers are stored.
	udpDir = "udp"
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
type Provider struct{ *WithUDP }

// New returns a provider that serves the stored balancers, if any.
func New(config Config) (*Provider, error) {
	capacity, err := connectionCapacity()
	if err != nil {
		return nil, err
	}
	return newWithLimit(config, capacity)
}

// connectionCapacity returns how many connections the limit on open files allows.
func connectionCapacity() (int64, error) {
	var descriptors unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors); err != nil {
		return 0, fmt.Errorf("read the limit on open files: %w", err)
	}
	return int64(min(descriptors.Cur, math.MaxInt32) / descriptorsPerConnection), nil
}

func newWithLimit(config Config, capacity int64) (*Provider, error) {
	tcp, err := startEngine(config, tcpTransport{newLimit(capacity)})
	if err != nil {
		return nil, err
	}
	both, err := addUDP(tcp, config, capacity)
	if err != nil {
		return nil, errors.Join(err, tcp.Close())
	}
	return &Provider{both}, nil
}

func startEngine(config Config, transport transport) (*hostlb.Engine[*hostlb.Balancer], error) {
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
	d := &driver{host: host, state: state, transport: transport, running: map[string]*balancer{}}
	d.Tick(ctx)
	return hostlb.Start(ctx, state, d, tickPeriod), nil
}

// Ensure works even if ctx has ended. If it gave up while the engine applied the change, the change
// would not be saved, and a replica that has stopped leading could miss the balancer and go on listening.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	return p.Split.Ensure(context.WithoutCancel(ctx), request)
}

// Delete works even if ctx has ended, as it has when a replica stops leading.
func (p *Provider) Delete(ctx context.Context, unwanted provider.Balancer) error {
	return p.Split.Delete(context.WithoutCancel(ctx), unwanted)
}

// WithUDP is a TCP data plane, this package's or HAProxy, with this package's UDP relay beside it.
type WithUDP struct {
	*hostlb.Split
	flows *flowTable
}

// AddUDP starts a UDP relay beside a TCP data plane. If it succeeds, the result owns both.
// The relay stores its balancers in a subdirectory of config.Store's, if that is set.
func AddUDP(tcp hostlb.EnginePlane, config Config) (*WithUDP, error) {
	capacity, err := connectionCapacity()
	if err != nil {
		return nil, err
	}
	return addUDP(tcp, config, capacity)
}

func addUDP(tcp hostlb.EnginePlane, config Config, capacity int64) (*WithUDP, error) {
	if store := config.Store; store != nil {
		// The relay needs a tracker of its own: HAProxy's saves may be retried only by HAProxy's engine.
		config.Store = &hostlb.Store{Dir: filepath.Join(store.Dir, udpDir), Files: &statefile.Tracker{}, Validate: store.Validate}
	}
	flows := newFlowTable(int(min(capacity, maxFlows)))
	udp, err := startEngine(config, udpTransport{flows})
	if err != nil {
		return nil, err
	}
	return &WithUDP{hostlb.NewSplit(tcp, udp), flows}, nil
}

// Flows counts the UDP flows of all balancers.
func (p *WithUDP) Flows() FlowCounts { return p.flows.counts() }
