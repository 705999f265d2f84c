package proxy

import (
	"cmp"
	"context"
	"net/netip"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// driver implements hostlb.Driver for one protocol.
type driver struct {
	host      hostlb.Host
	state     *hostlb.State[*hostlb.Balancer]
	transport transport
	// running has the balancers that are not parked, by ID.
	running map[string]*balancer
}

func (d *driver) Apply(_ context.Context, batch []*hostlb.Change[*hostlb.Balancer]) {
	for _, c := range batch {
		if !d.state.Admit(c) {
			continue
		}
		var err error
		if !c.Deletes() {
			err = d.serve(c.Next)
		} else if b := d.running[c.ID]; b != nil {
			b.close()
			delete(d.running, c.ID)
		}
		if err == nil {
			d.state.Commit(c)
		}
		c.Finish(err)
	}
}

// serve starts or updates a balancer, or fails and leaves it as it was.
func (d *driver) serve(desired *hostlb.Balancer) error {
	b := d.running[desired.ID]
	if b == nil {
		ref := desired.Ref
		b = newBalancer(klog.Background().WithValues("binding", klog.KRef(ref.Namespace, ref.Name)), d.transport, func() { d.state.VerdictChanged(ref) })
	}
	err := b.apply(desired)
	if err == nil {
		d.running[desired.ID] = b
	}
	return err
}

// Tick starts the stored balancers that are not running yet, and parks those that cannot listen.
func (d *driver) Tick(ctx context.Context) bool {
	d.state.Report(d.transport.trouble(time.Now()))
	for id, b := range d.state.All() {
		if d.running[id] != nil {
			continue
		}
		// The allowed addresses may have changed since the balancer was stored.
		err := cmp.Or(d.host.Check(b.Spec), d.Check(b.Spec))
		if err == nil {
			err = d.serve(b)
		}
		_ = d.state.Park(ctx, id, err) // It fails only if building a snapshot does, which the proxy's cannot.
	}
	return true
}

func (d *driver) Sweep(desired *hostlb.Balancer, drains []hostlb.Drain) ([]hostlb.Server, error) {
	if b := d.running[desired.ID]; b != nil {
		return b.pool.sweep(drains), nil
	}
	return nil, nil
}

func (d *driver) Close() error {
	for _, b := range d.running {
		b.close()
	}
	return nil
}

// Check refuses a health check that could not run against any backend.
func (*driver) Check(spec provider.Spec) error {
	if spec.HealthCheck != nil {
		if _, err := (check{spec: spec.HealthCheck, port: 1}).prober(netip.IPv6Loopback()); err != nil {
			return provider.Unsupported("spec.healthCheck: %v", err)
		}
	}
	return nil
}
