// Package dns publishes a binding as A, AAAA and SRV records in the user's own zone, by
// dynamic updates (RFC 2136) that are signed with a TSIG key (RFC 8945).
//
// The provider remembers nothing about the zone. Every call reads the balancer's marker, a TXT
// record that lists the names it owns, and then sends at most one update that changes anything.
// That update's prerequisites are that the marker is unchanged and that each new name is unused,
// so a race with another writer fails the update and never overwrites a record.
package dns

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/miekg/dns"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// maxAttempts bounds how often one call starts again after a failed prerequisite.
	maxAttempts = 6
	// attemptPause grows with each attempt, so that answers which lag behind updates can catch up.
	attemptPause = 10 * time.Millisecond
)

// Provider keeps the records of each balancer in one zone.
type Provider struct {
	server, zone, keyFile string
	ttl                   uint32
	failed                failedCalls
}

var (
	_ provider.Provider = (*Provider)(nil)
	_ provider.Watcher  = (*Provider)(nil)
)

// New checks the configuration and the key file. It does not contact the server, whose outage must not prevent startup.
func New(config Config) (*Provider, error) {
	if errs := config.Validate(field.NewPath("dns")); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	server, err := serverAddress(config.Server)
	if err != nil {
		return nil, err
	}
	if _, err := readKey(config.TSIGKeyFile); err != nil {
		return nil, err
	}
	return &Provider{server: server, zone: dns.CanonicalName(config.Zone), keyFile: config.TSIGKeyFile, ttl: uint32(config.TTL().Seconds())}, nil
}

// Check refuses the settings that need a data plane, which DNS is not.
func (p *Provider) Check(_ context.Context, spec provider.Spec) error {
	_, err := parseSettings(spec)
	return err
}

// Get finds a balancer by its marker.
func (p *Provider) Get(ctx context.Context, balancer provider.Balancer) (provider.Status, error) {
	d, err := domainOf(balancer.Ref, p.zone)
	if err != nil {
		// Ensure refuses this name, so there is no such balancer.
		return provider.Status{}, provider.ErrNotFound
	}
	var have ownership
	err = p.withConnection(ctx, balancer.Ref, func(c *connection) (err error) {
		have, err = c.readOwnership(ctx, d, balancer.ID)
		return err
	})
	switch {
	case err != nil:
		return provider.Status{}, err
	case !have.exists():
		return provider.Status{}, provider.ErrNotFound
	}
	return statusOf(d, publication{}), nil
}

// Ensure makes the balancer's records match the request, all at once.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	s, err := parseSettings(request.Spec)
	if err != nil {
		return provider.Status{}, err
	}
	d, err := domainOf(request.Ref, p.zone)
	if err != nil {
		return provider.Status{}, err
	}
	var published publication
	err = p.withConnection(ctx, request.Ref, func(c *connection) (err error) {
		w := writer{connection: c, publisher: publisher{domain: d, ttl: p.ttl, settings: s}, request: request, taken: map[relativeName]string{}}
		published, err = w.run(ctx)
		return err
	})
	if err != nil {
		return provider.Status{}, err
	}
	return statusOf(d, published), nil
}

// Delete removes the marker and the records of every name that it lists, all at once.
func (p *Provider) Delete(ctx context.Context, balancer provider.Balancer) error {
	d, err := domainOf(balancer.Ref, p.zone)
	if err != nil {
		// Ensure refuses this name, so there is nothing to delete.
		return nil
	}
	return p.withConnection(ctx, balancer.Ref, func(c *connection) error {
		for attempt := range maxAttempts {
			pause(ctx, attempt)
			have, err := c.readOwnership(ctx, d, balancer.ID)
			if err != nil {
				return err
			}
			if !have.exists() {
				// A server that refuses every update cannot confirm the read, and must not keep a binding that was never published.
				if current, err := c.isCurrent(ctx, d, balancer.ID, have); current || errors.Is(err, errUpdateRefused) {
					return nil
				} else if err != nil {
					return err
				}
				continue
			}
			u := deleteUpdate(d, have)
			if done, err := c.send(ctx, u.prerequisites(), u.changes); done || err != nil {
				return err
			}
		}
		return keepsChanging(d)
	})
}

// withConnection runs one call, and notes its result for Watch.
func (p *Provider) withConnection(ctx context.Context, ref provider.Ref, call func(*connection) error) error {
	c, err := p.connect(ctx)
	if err == nil {
		defer c.Close()
		err = call(c)
	}
	if err != nil {
		p.failed.add(ref)
	}
	return err
}

func pause(ctx context.Context, attempt int) {
	select {
	case <-time.After(time.Duration(attempt) * attemptPause):
	case <-ctx.Done():
	}
}

func keepsChanging(d domain) error {
	return fmt.Errorf("the records under %s changed between each read and update; check that no other installation has the same cluster name, "+
		"and that the DNS server answers queries from the view that it updates", withoutDot(d.name))
}

func statusOf(d domain, published publication) provider.Status {
	name := withoutDot(d.name)
	return provider.Status{Name: name, Ingress: []v1alpha1.Ingress{{Hostname: name}}, Skipped: published.skipped, Degraded: published.degraded}
}
