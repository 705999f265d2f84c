// Package remote runs each balancer on one or more balancer hosts, through the protocol of
// docs/remote-protocol.md. In this package, "host" always means a balancer host.
//
// An Ensure succeeds once any host has applied it. The other hosts finish in the background,
// and Watch requests another Ensure when one of their results changes.
package remote

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Provider sends every balancer to every host.
type Provider struct {
	// name is that of the LBProvider, and empty for a provider of the file.
	name         string
	credentials  *protocol.Credentials
	checkRevoked func(*x509.Certificate) error
	deriveKey    func(purpose string) ([]byte, error)
	// period and grace are given to each new host.
	period, grace time.Duration

	healthWatcher, addressWatcher atomic.Pointer[func()]

	// mu is taken before that of a host.
	mu sync.Mutex
	// hosts is replaced, never changed. Before hostsKnown is set, that it is empty means nothing.
	hosts      []*balancerHost
	hostsKnown bool
	mode       v1alpha1.AnnounceMode
	// surplus names the joined hosts for which there is no room.
	surplus []string
	// version counts the changes of the hosts. hostsChanged is closed at the next.
	version      int
	hostsChanged chan struct{}
	balancers    map[string]knownBalancer
}

// sequence numbers the calls of all remote providers in the process. They share it because two
// providers may use the same host, which refuses a call with a lower number than the last.
var sequence atomic.Int64

var (
	_ provider.Provider           = (*Provider)(nil)
	_ provider.Lister             = (*Provider)(nil)
	_ provider.ConnectionReporter = (*Provider)(nil)
	_ provider.BackendReporter    = (*Provider)(nil)
	_ provider.Watcher            = (*Provider)(nil)
)

// New reads the TLS files. It contacts no host.
func New(config Config) (*Provider, error) {
	if errs := config.Validate(nil); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	p, err := newProvider(config)
	if err != nil {
		return nil, err
	}
	for _, url := range config.URLs {
		url = strings.TrimRight(url, "/")
		p.hosts = append(p.hosts, p.newHost(url, url, ""))
	}
	p.hostsKnown = true
	return p, nil
}

func newProvider(config Config) (*Provider, error) {
	if config.CAFile == "" || config.CertFile == "" {
		return nil, errors.New("caFile and certFile are required")
	}
	credentials, err := protocol.LoadCredentials(config.CAFile, config.CertFile, cmp.Or(config.KeyFile, config.CertFile))
	if err != nil {
		return nil, err
	}
	p := &Provider{
		credentials: credentials, checkRevoked: config.CheckRevoked, period: pingPeriod, grace: defaultGrace,
		hostsChanged: make(chan struct{}), balancers: map[string]knownBalancer{},
	}
	if p.checkRevoked == nil {
		p.checkRevoked = func(*x509.Certificate) error { return nil }
	}
	// Start from the clock, so that a process that restarts within a term continues above its
	// earlier numbers.
	sequence.CompareAndSwap(0, time.Now().UnixMicro())
	return p, nil
}

// Check accepts every spec. Only the hosts know what they can do, and they say so in Ensure.
func (p *Provider) Check(context.Context, provider.Spec) error { return nil }

func (p *Provider) stamp(ctx context.Context) protocol.Stamp {
	return protocol.Stamp{Term: fencing.TermFrom(ctx), Sequence: sequence.Add(1)}
}

// Ensure succeeds if any host accepts the request, unless arbitrate refuses it first.
// Status.Degraded names the hosts that failed.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	if err := ctx.Err(); err != nil {
		return provider.Status{}, err
	}
	p.remember(request)
	hosts, err := p.currentHosts()
	if err != nil {
		return provider.Status{}, err
	}
	if err := p.arbitrate(ctx, hosts, request); err != nil {
		return provider.Status{}, err
	}
	message := protocol.Ensure{Stamp: p.stamp(ctx), Request: request}
	fallbackStamp := p.stamp(ctx)
	var accepted bool
	decided := make(chan struct{})
	defer close(decided)

	var calls []*pendingReply[provider.Status]
	for _, h := range hosts {
		calls = append(calls, h.submit(request.Ref, &change{
			send: func(ctx context.Context) (provider.Status, error) {
				return p.ensureOn(ctx, h, message)
			},
			// If this host refuses a spec that another host accepts, send it the new backends
			// with the spec that it already has, so that they do not go stale.
			after: func(ctx context.Context, err error) (backendsCurrent bool) {
				refusal, ok := errors.AsType[*protocol.Error](err)
				if !ok || refusal.AcceptedSpec == nil {
					return true
				}
				if <-decided; !accepted {
					return false
				}
				fallback := protocol.Ensure{Stamp: fallbackStamp, Request: request, Fallback: true}
				fallback.Spec, fallback.Previous = *refusal.AcceptedSpec, nil
				if fallback.Spec.BackupSelector == nil {
					fallback.Backends = withoutIdleStandbys(request.Backends)
				}
				// A failure needs no retry here, because Watch retries a host that refused.
				_, err = p.ensureOn(ctx, h, fallback)
				return err == nil
			},
		}))
	}
	successes, failed := gather(ctx, calls)
	if accepted = len(successes) > 0; !accepted {
		return provider.Status{}, failed.combined()
	}
	return p.publish(request.ID, hosts), nil
}

func (p *Provider) ensureOn(ctx context.Context, h *balancerHost, message protocol.Ensure) (provider.Status, error) {
	status, err := h.postForStatus(ctx, protocol.PathEnsure, message)
	if err == nil {
		p.recordBalancer(h, message.Ref, message.Spec.Addresses)
	}
	return status, err
}

// Delete succeeds only once every host has confirmed. Until then the binding keeps its
// finalizer, so a new leader also retries the deletion.
func (p *Provider) Delete(ctx context.Context, balancer provider.Balancer) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	hosts, err := p.currentHosts()
	if unlessNoHosts(err) != nil {
		return err
	} else if len(hosts) == 0 {
		p.forget(balancer.ID)
		return nil
	}
	balancer.Backends = nil
	message := protocol.Delete{Stamp: p.stamp(ctx), Balancer: balancer}
	var calls []*pendingReply[provider.Status]
	for _, h := range hosts {
		calls = append(calls, h.submit(balancer.Ref, &change{deletes: true, send: func(ctx context.Context) (provider.Status, error) {
			_, err := post[struct{}](ctx, h.client, protocol.PathDelete, message)
			if err != nil && !errors.Is(err, provider.ErrNotFound) {
				return provider.Status{}, err
			}
			p.recordBalancer(h, balancer.Ref, nil)
			return provider.Status{}, nil
		}}))
	}
	if _, failed := gather(ctx, calls); len(failed) > 0 {
		return &provider.RetryError{After: pingPeriod, Message: "waiting until every host has deleted the balancer: " + failed.Error()}
	}
	p.forget(balancer.ID)
	return nil
}

// Get merges the balancer's status from the reachable hosts. If none of them has the balancer
// and another host is unreachable, it returns a RetryError instead of ErrNotFound: that host
// may have backends that an adopting binding must preserve.
func (p *Provider) Get(ctx context.Context, balancer provider.Balancer) (provider.Status, error) {
	hosts, err := p.hostsInService()
	if err != nil {
		return provider.Status{}, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	calls := lookUp(ctx, hosts, balancer)
	// Every answer counts here, so a slow host gets longer than gather would give it.
	awaitAll(ctx, calls, pingPeriod)
	answers, failed := gather(ctx, calls)
	if len(answers) == 0 {
		return provider.Status{}, failed
	}
	var status provider.Status
	err = provider.ErrNotFound
	if len(failed) > 0 {
		err = &provider.RetryError{After: pingPeriod, Message: "waiting until a peer is Ready, or every host has said whether it has this balancer already: " + failed.Error()}
	}
	for _, answer := range answers {
		if answer != nil {
			mergeStatus(&status, *answer)
			err = nil
		}
	}
	return status, err
}

// lookUp asks each host for a balancer's status. The reply is nil from a host that does not
// have it.
func lookUp(ctx context.Context, hosts []*balancerHost, balancer provider.Balancer) []*pendingReply[*provider.Status] {
	balancer.Backends = nil
	return callEach(ctx, hosts, func(ctx context.Context, h *balancerHost) (*provider.Status, error) {
		status, err := h.postForStatus(ctx, protocol.PathGet, balancer)
		if errors.Is(err, provider.ErrNotFound) {
			return nil, nil
		}
		return &status, err
	})
}

// Connected fails unless every host answers, because an unreachable host may have open
// connections. One that is drained and down is taken to have none.
func (p *Provider) Connected(ctx context.Context, ref provider.Ref) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	hosts, err := p.hostsInService()
	if err != nil {
		return nil, unlessNoHosts(err)
	}
	perHost, err := callAll(ctx, hosts, func(ctx context.Context, h *balancerHost) ([]string, error) {
		// A host that has not applied the latest change may still open connections to a
		// draining backend.
		if err := h.awaitLatestChange(ctx, ref.ID); err != nil {
			return nil, err
		}
		reply, err := post[protocol.ConnectedReply](ctx, h.client, protocol.PathConnected, ref)
		return reply.Backends, err
	})
	names := slices.Concat(perHost...)
	slices.Sort(names)
	return slices.Compact(names), err
}
