// Package streams serves peerendpoints/NAME/stream, on which a renewal is a few bytes and no call to
// etcd of its own. internal/leasestream has the messages, and pkg/heartbeat is the client.
//
// A heartbeat on a stream follows the same rules as a plain one, but is timed in this process, which
// keeps a key in etcd while the timer runs. A renewal is acknowledged only after the replica has
// confirmed with etcd that the peer's object has not changed. One confirmation serves all the
// renewals that arrived before it began.
package streams

import (
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/peerendpoint"
)

// maxStreamsPerPeer leaves room for a client that is moving, and for a successor.
const maxStreamsPerPeer = 4

// Heartbeats is the storage of peerendpoints/lease.
type Heartbeats interface {
	rest.Storage
	rest.Getter
	rest.NamedCreater
	CreateOnStream(ctx context.Context, name string, beat peering.PeerLeaseSpec, leases peerendpoint.Leases) (*peering.PeerLease, *peering.LeaseRecord, error)
}

// Config is what a Hub needs.
type Config struct {
	Peers      rest.Getter
	Heartbeats Heartbeats
	// Leases times the plain heartbeats.
	Leases peerendpoint.Leases
	// Keys must be run by the caller.
	Keys *lease.StreamKeys
	// Changes is on the PeerEndpoints. It is nil if they are in another etcd than Keys, and then there are no streams.
	Changes *lease.Changes
	// Overload returns how long the replica expects to stay overloaded, or 0.
	Overload func() time.Duration

	Authenticator authenticator.Request
	Authorizer    authorizer.UnconditionalAuthorizer
	// AfterRevoked calls revoked, in another goroutine, once a connection's certificate is revoked.
	AfterRevoked func(connection *tls.ConnectionState, revoked func(error)) (stop func())
	// FrontProxyHeaders returns the headers in which the host cluster names a user. It is nil if there are none.
	FrontProxyHeaders func() []string
	RegisterMetrics   func(...metrics.Registerable)
}

// Hub has the streams of one replica.
type Hub struct {
	Config
	// ctx ends when the replica begins to shut down.
	ctx           context.Context
	stop          context.CancelFunc
	confirmations *confirmer
	openStreams   *metrics.Gauge
	renewals      *metrics.Counter

	// replicas is nil until replicasKnown is closed.
	replicas      atomic.Pointer[replicaView]
	replicasKnown chan struct{}

	mu sync.Mutex
	// byPeer has the streams that are open or whose timer still runs, oldest first.
	byPeer map[cache.ObjectName][]*stream
}

// replicaView is what the other replicas mean for streams.
type replicaView struct {
	// refusal is why there can be no streams, or nil.
	refusal error
	alone   bool
	// urls are where joined machines reach the server, in order.
	urls []string
}

// tellsSame says whether a client that was told of other needs no new answer.
func (v *replicaView) tellsSame(other *replicaView) bool {
	return other != nil && v.alone == other.alone && slices.Equal(v.urls, other.urls)
}

// serversFor returns nil unless the caller is a machine that has joined, and so follows the URLs.
func (v *replicaView) serversFor(caller user.Info) *peering.LeaseServers {
	if v == nil || len(v.urls) == 0 || !auth.HasJoined(caller) {
		return nil
	}
	return &peering.LeaseServers{URLs: v.urls}
}

// New returns a Hub that takes streams once SetReplicas has been called.
func New(config Config) *Hub {
	h := &Hub{
		Config: config, replicasKnown: make(chan struct{}), byPeer: map[cache.ObjectName][]*stream{},
		openStreams: metrics.NewGauge(&metrics.GaugeOpts{
			Name: "peer_apiserver_lease_streams",
			Help: "Lease streams that are open at this replica.",
		}),
		renewals: metrics.NewCounter(&metrics.CounterOpts{
			Name: "peer_apiserver_lease_stream_renewals_total",
			Help: "Renewals and heartbeats that this replica acknowledged on lease streams.",
		}),
	}
	h.ctx, h.stop = context.WithCancel(context.Background())
	h.confirmations = newConfirmer(h.confirm, h.countPeers)
	config.RegisterMetrics(h.openStreams, h.renewals)
	return h
}

// Run works until ctx ends, and then closes the streams.
func (h *Hub) Run(ctx context.Context) {
	var running sync.WaitGroup
	if h.Changes != nil {
		running.Go(func() { h.Changes.Run(ctx, h.peerChanged, h.anyPeerChanged) })
		running.Go(func() { h.confirmations.run(ctx) })
		running.Go(func() { h.runTimers(ctx, h.Keys.Confirm) })
	}
	<-ctx.Done()
	h.stop()
	h.closeAll(errShuttingDown.Error())
	running.Wait()
}

// SetReplicas describes the other replicas: those that know nothing of streams, and whether none runs.
// A leader of the first release would expire a lost replica's peers before they could move.
// urls go to the machines that have joined.
func (h *Hub) SetReplicas(tooOld []string, alone bool, urls []string) {
	view := &replicaView{alone: alone, urls: slices.Sorted(slices.Values(urls))}
	if h.Changes == nil {
		view.refusal = errSeparateEtcd
	} else if len(tooOld) > 0 {
		view.refusal = fmt.Errorf("every replica must know lease streams, but %s", strings.Join(tooOld, " and "))
	}
	before := h.replicas.Swap(view)
	if before == nil {
		close(h.replicasKnown)
	}
	if view.refusal != nil && (before == nil || before.refusal == nil) {
		klog.FromContext(h.ctx).Info("Taking only plain heartbeats", "reason", view.refusal)
		h.closeAll("a replica of an older release has appeared")
	}
}

// CheckStarted is a readiness check, which fails until SetReplicas has been called.
func (h *Hub) CheckStarted() error {
	if h.replicas.Load() == nil {
		return errStarting
	}
	return nil
}

// refusal says why the replica takes no streams at this moment, or is nil.
func (h *Hub) refusal() error {
	switch view := h.replicas.Load(); {
	case h.ctx.Err() != nil:
		return errShuttingDown
	case view == nil:
		return errStarting
	default:
		return view.refusal
	}
}

// confirm returns once this replica's keys are known to be in etcd, and it has seen every change to a
// peer that was made before the call.
func (h *Hub) confirm(ctx context.Context) error {
	revision, err := h.Keys.Confirm(ctx)
	if err != nil {
		return err
	}
	return h.Changes.Await(ctx, revision)
}

// add returns false if the replica has stopped taking streams since the request was checked.
func (h *Hub) add(s *stream) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.refusal() != nil {
		return false
	}
	open := slices.DeleteFunc(slices.Clone(h.byPeer[s.peer]), func(other *stream) bool { return other.closed.Load() })
	for ; len(open) >= maxStreamsPerPeer; open = open[1:] {
		go open[0].close(websocket.ClosePolicyViolation, "the peer has too many streams")
	}
	s.stopAwaitingRevocation = h.AfterRevoked(s.caller.tls, s.revoke)
	h.byPeer[s.peer] = append(h.byPeer[s.peer], s)
	return true
}

// retireClosed stops the timers of the peer's closed streams, once s has taken over from them.
func (h *Hub) retireClosed(s *stream) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, other := range h.byPeer[s.peer] {
		if other != s && other.closed.Load() {
			other.timer.stopIfBefore(s.timer.lastRenewal())
		}
	}
}

func (h *Hub) countPeers() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.byPeer)
}

// each calls visit for every stream, and then drops those that are closed and time nothing.
func (h *Hub) each(visit func(*stream)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for peer, streams := range h.byPeer {
		left := slices.DeleteFunc(streams, func(s *stream) bool {
			visit(s)
			over := s.ended.Load() && !s.timer.running()
			if over {
				s.stopAwaitingRevocation()
			}
			return over
		})
		if len(left) == 0 {
			delete(h.byPeer, peer)
		} else if len(left) < len(streams) {
			h.byPeer[peer] = left
		}
	}
}

// closeAll leaves the timers running, so that the peers have time to move.
func (h *Hub) closeAll(reason string) {
	var closing sync.WaitGroup
	h.each(func(s *stream) { closing.Go(func() { s.close(websocket.CloseGoingAway, reason) }) })
	closing.Wait()
}

func (h *Hub) peerChanged(key string, revision int64) {
	namespace, name, _ := strings.Cut(key, "/")
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range h.byPeer[cache.NewObjectName(namespace, name)] {
		s.changedAt.Store(revision)
		s.checkRecordSoon()
	}
}

// anyPeerChanged leaves the reading of each peer to its next renewal, which spreads that work out.
func (h *Hub) anyPeerChanged(revision int64) {
	h.each(func(s *stream) { s.changedAt.Store(revision) })
}
