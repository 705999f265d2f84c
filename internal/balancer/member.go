package balancer

// This file is what only a joined host does: it registers with the server, and holds a lease.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/ownaddress"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	controlPortName = "control"
	// rejoinPeriod is the pause after a refusal. Meanwhile --join-file may get a new token.
	rejoinPeriod = 30 * time.Second
	// routeTimeout allows for looking up one server's name.
	routeTimeout = 5 * time.Second
)

// addressChangedError asks for a new start, because a data plane's bind address is fixed. It carries
// the address, which a full disk may have kept out of the record.
type addressChangedError struct{ address netip.Addr }

func (e addressChangedError) Error() string {
	return "the machine's address is now " + e.address.String()
}

// member is a host that has joined or is about to.
type member struct {
	config config
	*certificates
	record  *record
	address ownaddress.Tracker
	// floating is nil until the data plane is open. Only a host that bootstraps joins after that.
	floating func() []netip.Addr
}

// knownAddress returns the host's address, or the zero address if only the route to a server can tell.
func (m *member) knownAddress() netip.Addr {
	return cmp.Or(m.config.listenIP, m.config.newAddress, m.record.Address)
}

// prepare returns the address for balancers, which is empty only if ctx has ended. It needs a server only if
// that address is unknown, or if there is nothing to serve yet, so that a bad token ends a first start.
func (m *member) prepare(ctx context.Context) (bindAddress string, err error) {
	m.record.Address = m.knownAddress()
	m.address = ownaddress.Tracker{
		Source: m.route, Floating: m.floating, Flag: "the IP in --listen",
		HowToMove: "remove host.json from the state directory and restart peer-balancer; " +
			"if this machine is a clone, empty that directory and join it under its own name",
	}
	if m.record.Address.IsValid() {
		m.address.Resume(m.record.Address)
	}
	unknown := m.config.bindAddress == "" && !m.record.Address.IsValid()
	identity, joined := m.identity()
	switch {
	case m.machine == nil && unknown:
		return "", usageError{errors.New("--bind-address is required, since this host cannot act as a joined one")}
	case joined && m.config.join.Given():
		klog.FromContext(ctx).Info("This host has joined already, so the token is used only if the host is revoked. A host serves one provider: to move it to another, "+
			"run `kubectl peering revoke --role balancer "+identity.Name+"`, and start it with a token made after that", "provider", identity.Provider)
	case m.machine != nil && !joined && (unknown || m.issued == nil && (m.config.bootstraps || !m.config.hasDataPlaneState())):
		if err := m.machine.Run(ctx, func(context.Context, pki.Machine) {}); err != nil {
			return "", usageError{err}
		}
	}
	if m.config.bindAddress != "" {
		return m.config.bindAddress, nil
	}
	if unknown {
		if m.record.Address = m.awaitAddress(ctx); !m.record.Address.IsValid() {
			return "", nil
		}
	}
	m.record.save(ctx)
	return m.record.Address.String(), nil
}

// joinWhileServing is prepare for a host whose balancers run already. Nothing ends it but success or
// ctx: it waits for the token's file, and after a refusal for a new token in that file.
func (m *member) joinWhileServing(ctx context.Context) (bindAddress string) {
	var last string
	for ctx.Err() == nil {
		var err error
		pause := retryPeriod
		if m.machine == nil {
			m.machine, err = openMachine(ctx, m.config)
		}
		if err == nil {
			if bindAddress, err = m.prepare(ctx); err == nil {
				return bindAddress
			}
			pause = rejoinPeriod
		}
		if err.Error() != last {
			last = err.Error()
			klog.FromContext(ctx).Info("Cannot join yet; serving the balancers of --bootstrap, and will keep trying", "reason", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
	return ""
}

// awaitAddress returns the address that the host has now, or the zero address once ctx has ended.
func (m *member) awaitAddress(ctx context.Context) (address netip.Addr) {
	if m.config.listenIP.IsValid() {
		return m.config.listenIP
	}
	var last string
	_ = wait.PollUntilContextCancel(ctx, retryPeriod, true, func(ctx context.Context) (bool, error) {
		if ctx.Err() != nil {
			return false, nil
		}
		current, err := m.address.Refresh(ctx)
		if err == nil {
			address = current
		} else if err.Error() != last {
			last = err.Error()
			klog.FromContext(ctx).Error(err, "Cannot tell this host's address; will keep trying", "lastAddress", m.record.Address)
		}
		return err == nil, nil
	})
	return address
}

// route returns the two ends of the route to the first server that has one.
func (m *member) route(ctx context.Context) (source, destination netip.Addr, err error) {
	var errs []error
	for _, server := range m.machine.Transport().URLs() {
		attempt, cancel := context.WithTimeout(ctx, routeTimeout)
		source, destination, err = ownaddress.Route(attempt, server.Hostname())
		cancel()
		if err == nil {
			return source, destination, nil
		}
		errs = append(errs, err)
	}
	return source, destination, fmt.Errorf("finding the route to the server: %w", errors.Join(errs...))
}

// run keeps the host registered until ctx ends. port is where it answers the server. A refusal is only
// logged, since the balancers do not need the server. It calls restart if they must move to a new address.
func (m *member) run(ctx context.Context, h *handler, port int, restart func(cause error)) {
	var last string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		err := m.machine.Run(ctx, func(ctx context.Context, identity pki.Machine) {
			m.takeOver(ctx, h, identity)
			m.register(ctx, h.plane, identity, port, restart)
		})
		if apierrors.ReasonForError(err) == join.ReasonRevoked {
			// Its balancers no longer follow their peers, and the other hosts no longer hear it.
			h.addresses.setOrders(ctx, protocol.Announce{})
		}
		if err != nil && err.Error() != last {
			last = err.Error()
			klog.FromContext(ctx).Error(err, "The server refuses this host, which goes on serving its stored balancers. "+
				"To retire it, stop peer-balancer and HAProxy, and remove the state directory", "stateDir", m.config.stateDir)
		}
	}, rejoinPeriod)
}

// takeOver deals with what the host has on disk from another installation or provider than it has now joined.
func (m *member) takeOver(ctx context.Context, h *handler, identity pki.Machine) {
	installation, before := m.machine.Certificate().Leaf.AuthorityKeyId, m.record.Installation
	if before == nil && m.issued != nil {
		before = m.issued.Certificate().AuthorityKeyId
	}
	switch {
	case !bytes.Equal(installation, before):
		// The terms of two installations cannot be compared. The balancers stay, for a rebuilt installation to adopt.
		h.fence.forgetTerm(ctx)
	case m.record.Provider != "" && m.record.Provider != identity.Provider && m.issued == nil:
		// Beside --cert-dir the balancers would stay, since they may be those of the file's provider.
		klog.FromContext(ctx).Info("Removing the balancers of the provider that this host has left", "provider", m.record.Provider)
		if removeBalancers(ctx, h.plane); ctx.Err() != nil {
			return
		}
	}
	m.record.Provider, m.record.Installation = identity.Provider, installation
	m.record.save(ctx)
}

// removeBalancers deletes them all at once, so that they share HAProxy's reloads. Those that
// are still the --bootstrap file's belong to no provider, and stay.
func removeBalancers(ctx context.Context, plane hostlb.Provider) {
	refs, _ := plane.List(ctx) // An engine lists from memory.
	var deletions wait.Group
	for _, ref := range refs {
		if !protocol.IsBootstrapID(ref.ID) {
			deletions.Start(func() { logChange(ctx, "Delete", ref, plane.Delete(ctx, provider.Balancer{Ref: ref})) })
		}
	}
	deletions.Wait()
}

// register holds the host's lease until ctx ends. It does not drain the host at the end: under HAProxy
// the balancers go on, and the bindings should not change for a restart.
func (m *member) register(ctx context.Context, plane hostlb.Provider, identity pki.Machine, port int, restart func(cause error)) {
	logger := klog.FromContext(ctx)
	// follow returns false if the lease should not be held with the address that the host has now.
	follow := func(ctx context.Context) bool {
		address := m.awaitAddress(ctx)
		if !address.IsValid() || address == m.record.Address {
			return address.IsValid()
		}
		logger.Info("This host has a new address", "address", address)
		m.record.Address = address
		m.record.save(ctx)
		m.machine.Transport().CloseIdleConnections()
		if m.config.bindAddress == "" {
			restart(addressChangedError{address})
			return false
		}
		return true
	}
	if !follow(ctx) {
		return
	}
	registered := m.record.Address
	beat, err := m.newHeartbeat(identity, port)
	if err != nil {
		logger.Error(err, "Cannot register this host")
		return
	}
	report := func(ctx context.Context) {
		if problem := dataPlaneProblem(ctx, plane); problem == "" {
			beat.SetReady(true)
		} else if ctx.Err() == nil {
			beat.SetNotReady(problem)
		}
	}
	report(ctx)

	var watchers wait.Group
	defer watchers.Wait()
	watchers.Start(func() { wait.UntilWithContext(ctx, report, retryPeriod) })
	watchers.Start(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			if follow(ctx) && m.record.Address != registered {
				registered = m.record.Address
				if err := beat.SetAddresses(registered.String()); err != nil {
					logger.Error(err, "Cannot register the new address")
				}
			}
		}, retryPeriod)
	})
	if err := beat.Run(ctx); err != nil {
		logger.Error(err, "Could not release this host's lease")
	}
}

func (m *member) newHeartbeat(identity pki.Machine, port int) (*heartbeat.Heartbeat, error) {
	client, err := m.machine.Transport().Client(identity.Namespace)
	if err != nil {
		return nil, err
	}
	return heartbeat.New(heartbeat.Config{Client: client, YieldToClone: true, Peer: &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: identity.Namespace, Name: identity.Name,
			Labels: map[string]string{v1alpha1.LabelRole: v1alpha1.RoleBalancer, v1alpha1.LabelProvider: identity.Provider},
		},
		Spec: v1alpha1.PeerEndpointSpec{
			Addresses: []string{m.record.Address.String()},
			Ports:     []v1alpha1.PeerPort{{Name: controlPortName, Port: int32(port), Protocol: v1alpha1.ProtocolTCP}},
			Version:   version.String(),
		},
	}})
}

// dataPlaneProblem says why the host cannot run balancers, or returns "". It asks about no balancer, so
// that it costs the same however many there are.
func dataPlaneProblem(ctx context.Context, plane hostlb.Provider) string {
	if plane.Trouble().Failing {
		return "HAProxy cannot be started or brought up to date; peer-balancer's log says why"
	}
	ctx, cancel := context.WithTimeout(ctx, observeTimeout)
	defer cancel()
	if _, err := plane.Connected(ctx, provider.Ref{}); err != nil {
		return "the data plane does not answer"
	}
	return ""
}
