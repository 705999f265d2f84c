// Package heartbeat makes a Go program a peer. It registers a PeerEndpoint, holds its lease, and
// reports whether the program wants traffic.
//
// A program calls [New], and keeps [Heartbeat.Run] running while it serves. To stop without failing
// a request, it calls [Heartbeat.Drain], closes its listeners, and then cancels Run's context.
//
// [WatchPeers] lets a program find the other live peers.
package heartbeat

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// ErrSuperseded means that another process has taken the lease over. Do not react by starting a new
// Heartbeat: that would take the lease back, and the two processes would displace each other for
// ever.
var ErrSuperseded = errors.New("superseded by another holder of the lease")

// Registration says how much of the PeerEndpoint a Heartbeat writes. No kind of
// registration changes spec.drain.
type Registration int

const (
	// Apply creates the object, or sets the given fields by server-side apply. If another field
	// manager has set a field to a different value, that value is kept and the conflict is logged.
	// If that leaves spec.ports without one of the given ports, the lease is not acquired.
	Apply Registration = iota
	// Replace creates the object, or overwrites its whole spec in one write,
	// whoever made it. Labels and annotations that others added are kept.
	Replace
	// LeaseOnly never writes the object, and waits for it if it is absent. It suits
	// an object that is declared in Git.
	LeaseOnly
)

// Config describes a peer to New.
type Config struct {
	// Client is for the namespace of Peer.
	Client Client
	// Peer gives the namespace, name, labels, annotations and spec to register. If spec.lease is
	// unset, the server's default applies. LeaseOnly needs only the namespace and name.
	Peer *v1alpha1.PeerEndpoint
	// Registration is Apply unless set.
	Registration Registration
	// WaitReady, if set, delays registration until it returns true. It is called ten times a second
	// until then, and never afterwards.
	WaitReady func(context.Context) bool
	// ReleaseTimeout bounds how long Run tries to release the lease. Zero means 3s.
	ReleaseTimeout time.Duration
	// DisableStreams makes every renewal a call of Client.CreateLease. Otherwise the lease is renewed
	// over a lease stream, if the server offers one and Client is the generated client itself.
	DisableStreams bool
	// YieldToClone is for a machine whose name and credentials may have been copied with its disk.
	// While the lease is held at other addresses than Peer's, or after another process has taken it
	// over, Run logs the clash and waits for that lease to lapse. It never returns ErrSuperseded.
	YieldToClone bool
}

// Heartbeat holds the lease of one peer, from the start of a process to its end. Its methods may be
// called from any goroutine.
type Heartbeat struct {
	config Config
	holder string

	changed chan struct{} // wakes Run to report a new state or address
	done    chan struct{} // closed when Run has returned
	err     error         // what Run returned; read only after done

	started atomic.Bool
	// sent is set when the first heartbeat is sent. From then on the server may have
	// recorded this holder, even if no response came.
	sent atomic.Bool

	mu        sync.Mutex
	addresses []string // replaced, never changed in place
	state     v1alpha1.LeaseState
	message   string
	sequence  int64
}

// New returns a Heartbeat that will report Ready unless told otherwise. It does
// not contact the server.
func New(config Config) (*Heartbeat, error) {
	switch {
	case config.Client == nil:
		return nil, errors.New("heartbeat: Client is required")
	case config.Peer == nil || config.Peer.Namespace == "" || config.Peer.Name == "":
		return nil, errors.New("heartbeat: Peer needs a namespace and a name")
	case config.Registration < Apply || config.Registration > LeaseOnly:
		return nil, fmt.Errorf("heartbeat: unknown Registration %d", config.Registration)
	case config.Registration != LeaseOnly && len(config.Peer.Spec.Addresses) == 0:
		return nil, errors.New("heartbeat: Peer needs an address, unless Registration is LeaseOnly")
	case config.Peer.Spec.Drain:
		return nil, errors.New("heartbeat: spec.drain belongs to the operator; call Drain instead")
	case config.ReleaseTimeout < 0:
		return nil, errors.New("heartbeat: ReleaseTimeout must not be negative")
	}
	if config.ReleaseTimeout == 0 {
		config.ReleaseTimeout = 3 * time.Second
	}
	config.Peer = config.Peer.DeepCopy()
	if config.Peer.Spec.Lease == nil {
		config.Peer.Spec.Lease = &v1alpha1.LeasePolicy{}
	}
	return &Heartbeat{
		config:    config,
		holder:    rand.Text(),
		changed:   make(chan struct{}, 1),
		done:      make(chan struct{}),
		addresses: config.Peer.Spec.Addresses,
		state:     v1alpha1.LeaseStateReady,
		sequence:  1,
	}, nil
}

// Run registers the peer and renews its lease until ctx ends, and then releases the lease. When a
// request fails, it logs that to the logger in ctx and retries for as long as it takes. If the
// object is deleted, it registers it again.
//
// It returns nil after the release, or an error if the release did not reach the server within
// ReleaseTimeout. If another process takes the lease over, it returns ErrSuperseded at once. Run
// may be called only once.
func (h *Heartbeat) Run(ctx context.Context) error {
	if h.started.Swap(true) {
		return errors.New("heartbeat: Run was called twice")
	}
	defer close(h.done)

	ctx = klog.NewContext(ctx, klog.FromContext(ctx).WithValues("peer", klog.KObj(h.config.Peer)))
	h.err = h.run(ctx, newSender(ctx, h))
	return h.err
}

func (h *Heartbeat) run(ctx context.Context, s *sender) error {
	defer s.close()
	if err := newRenewer(h, s).run(ctx); err != nil {
		return err
	}
	return h.release(ctx, s)
}

// SetReady says whether the peer wants new connections. The change is sent at
// once. It may be called before Run, and has no effect after Drain.
func (h *Heartbeat) SetReady(ready bool) {
	if ready {
		h.setState(v1alpha1.LeaseStateReady, "")
	} else {
		h.SetNotReady("")
	}
}

// SetNotReady is SetReady(false) with a reason, which shows in the peer's Ready condition. It is
// made into one line of at most 1024 bytes. Each new reason costs the server a write.
func (h *Heartbeat) SetNotReady(reason string) {
	h.setState(v1alpha1.LeaseStateNotReady, oneLine(reason))
}

// oneLine makes any text a valid message. A refused heartbeat would let the lease expire.
func oneLine(text string) string {
	words := strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsPrint(r) })
	return bounds.Clip(strings.Join(words, " "), bounds.Message)
}

// SetAddresses replaces the peer's addresses, for example after a change by DHCP. Run registers
// them at once, and does not renew the lease until the server has accepted them. It is an error to
// give none, or to call it with LeaseOnly.
func (h *Heartbeat) SetAddresses(addresses ...string) error {
	switch {
	case h.config.Registration == LeaseOnly:
		return errors.New("heartbeat: with LeaseOnly, the addresses belong to whoever declared the peer")
	case len(addresses) == 0:
		return errors.New("heartbeat: a peer needs an address")
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.addresses = slices.Clone(addresses)
	h.wake()
	return nil
}

func (h *Heartbeat) currentAddresses() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.addresses
}

// setState ignores a change back from Draining or Released.
func (h *Heartbeat) setState(state v1alpha1.LeaseState, message string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	leaving := h.state == v1alpha1.LeaseStateDraining || h.state == v1alpha1.LeaseStateReleased
	if state == h.state && message == h.message || leaving && state != v1alpha1.LeaseStateReleased {
		return
	}
	h.state, h.message = state, message
	h.sequence++
	h.wake()
}

func (h *Heartbeat) wake() {
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

// nextHeartbeat returns the heartbeat that is about to be sent.
func (h *Heartbeat) nextHeartbeat(takeOver bool) v1alpha1.PeerLeaseSpec {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sent.Store(true)
	return v1alpha1.PeerLeaseSpec{Holder: h.holder, State: h.state, Message: h.message, Sequence: h.sequence, TakeOver: takeOver}
}
