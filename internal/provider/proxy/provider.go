// Package proxy is a TCP load balancer inside the calling process.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"sync"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// descriptorsPerConnection is two sockets and two splice pipes, with a quarter to
// spare for the process that embeds the proxy.
const descriptorsPerConnection = 8

// Config is the provider's entry in a provider configuration.
type Config struct {
	// BindAddress is where a balancer listens unless it asks for addresses. Empty means 127.0.0.1.
	BindAddress string `json:"bindAddress,omitempty"`

	// AllowedAddresses holds the other addresses that a balancer may ask for.
	AllowedAddresses []netip.Prefix `json:"-"`
}

// Validate returns all that is wrong with the configuration.
func (c Config) Validate(path *field.Path) field.ErrorList {
	return hostlb.ValidateBindAddress(c.BindAddress, path.Child("bindAddress"))
}

// Provider runs balancers until it is closed.
type Provider struct {
	host hostlb.Host
	// slots bounds the connections of all balancers together.
	slots *semaphore.Weighted

	mu sync.Mutex
	// balancers is nil once the provider is closed.
	balancers map[string]*balancer
}

var (
	_ provider.Provider           = (*Provider)(nil)
	_ provider.Lister             = (*Provider)(nil)
	_ provider.ConnectionReporter = (*Provider)(nil)
)

// New returns a provider with no balancers.
func New(config Config) (*Provider, error) {
	host, err := hostlb.NewHost(config.BindAddress, config.AllowedAddresses)
	if err != nil {
		return nil, err
	}
	var descriptors unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors); err != nil {
		return nil, fmt.Errorf("read the limit on open files: %w", err)
	}
	return &Provider{
		host:      host,
		slots:     semaphore.NewWeighted(int64(min(descriptors.Cur, math.MaxInt32) / descriptorsPerConnection)),
		balancers: map[string]*balancer{},
	}, nil
}

// Check implements provider.Provider.
func (p *Provider) Check(_ context.Context, spec provider.Spec) error {
	if err := p.host.Check(spec); err != nil {
		return err
	}
	return checkHealthCheck(spec.HealthCheck)
}

// Get implements provider.Provider.
func (p *Provider) Get(_ context.Context, wanted provider.Balancer) (provider.Status, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b, ok := p.balancers[wanted.ID]
	if !ok {
		return provider.Status{}, provider.ErrNotFound
	}
	return provider.Status{Ingress: hostlb.Ingress(p.host.Addresses(b.desired.Spec))}, nil
}

// Ensure implements provider.Provider.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	if err := p.Check(ctx, request.Spec); err != nil {
		return provider.Status{}, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.balancers == nil {
		return provider.Status{}, errors.New("the proxy has stopped")
	}

	b, exists := p.balancers[request.ID]
	if !exists {
		// Not the call's logger: the balancer outlives the call and its values.
		b = newBalancer(klog.Background().WithValues("binding", klog.KRef(request.Namespace, request.Name)), p.host, p.slots)
	} else if request.PreserveBackends {
		request.Backends = b.desired.Backends
	}
	skipped, err := b.apply(request.Balancer)
	if err != nil {
		return provider.Status{}, err
	}
	p.balancers[request.ID] = b
	return provider.Status{Ingress: hostlb.Ingress(p.host.Addresses(request.Spec)), Skipped: skipped}, nil
}

// Delete implements provider.Provider. It cuts the balancer's connections.
func (p *Provider) Delete(_ context.Context, unwanted provider.Balancer) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b, ok := p.balancers[unwanted.ID]; ok {
		b.close()
		delete(p.balancers, unwanted.ID)
	}
	return nil
}

// List implements provider.Lister.
func (p *Provider) List(context.Context) ([]provider.Ref, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	refs := make([]provider.Ref, 0, len(p.balancers))
	for _, b := range p.balancers {
		refs = append(refs, b.desired.Ref)
	}
	return refs, nil
}

// Connected implements provider.ConnectionReporter.
func (p *Provider) Connected(_ context.Context, ref provider.Ref) ([]string, error) {
	p.mu.Lock()
	b, ok := p.balancers[ref.ID]
	p.mu.Unlock()
	if !ok {
		return nil, nil
	}
	return b.pool.connected(), nil
}

// Close stops every balancer and cuts its connections.
func (p *Provider) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range p.balancers {
		b.close()
	}
	p.balancers = nil
	return nil
}
