// Package lease times peers' heartbeats with etcd leases.
//
// Who holds a peer's lease is recorded in the peer's status, not here. Each such
// record is a tenure, and has an etcd lease with one empty key, PREFIX/UID/TENURE.
// The etcd lease's ID is a hash of what it stands for, so any replica can renew it
// in one call, with nothing to look up. A peer is alive while it has a key.
package lease

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-base/metrics"
)

const (
	// maxCallsInFlight is far below the number at which one gRPC connection deadlocks.
	maxCallsInFlight = 64
	// renewTimeout cuts short a keep-alive for a lease that has lapsed, which etcd
	// holds until it gets round to revoking the lease.
	renewTimeout = time.Second
	callTimeout  = 5 * time.Second
)

// Store keeps leases in etcd. It has no state of its own, so replicas share it freely.
type Store struct {
	client   *clientv3.Client
	prefix   string
	inFlight chan struct{}
	// idleStreams has room for as many as can be in use at once.
	idleStreams chan *keepAliveStream
	renewals    *metrics.CounterVec
}

// NewStore returns a Store whose keys are under keyPrefix, which nothing else may use.
func NewStore(client *clientv3.Client, keyPrefix string, register func(...metrics.Registerable)) *Store {
	s := &Store{
		client:      client,
		prefix:      strings.TrimSuffix(keyPrefix, "/") + "/",
		inFlight:    make(chan struct{}, maxCallsInFlight),
		idleStreams: make(chan *keepAliveStream, maxCallsInFlight),
		renewals: metrics.NewCounterVec(&metrics.CounterOpts{
			Name:           "peer_apiserver_lease_renewals_total",
			Help:           "Keep-alives that this replica sent to etcd, by result: renewed, ended or error.",
			StabilityLevel: metrics.ALPHA,
		}, []string{"result"}),
	}
	register(s.renewals)
	for _, result := range []string{"renewed", "ended", "error"} {
		s.renewals.WithLabelValues(result)
	}
	return s
}

// Grant starts a tenure that lasts for ttl after each renewal.
func (s *Store) Grant(ctx context.Context, peer types.UID, tenure string, ttl time.Duration) error {
	return s.call(ctx, callTimeout, func(ctx context.Context) error {
		id := s.leaseID(peer, tenure, ttl)
		if err := s.grant(ctx, id, ttl); err != nil {
			return fmt.Errorf("granting an etcd lease: %w", err)
		}
		if _, err := s.client.Put(ctx, s.key(peer, tenure), "", clientv3.WithLease(id)); err != nil {
			return fmt.Errorf("writing a lease key: %w", err)
		}
		return nil
	})
}

// Renew gives a tenure another ttl, and makes no etcd revision. It returns false
// if the tenure has lapsed, was revoked, or was granted with another ttl.
func (s *Store) Renew(ctx context.Context, peer types.UID, tenure string, ttl time.Duration) (bool, error) {
	id := s.leaseID(peer, tenure, ttl)
	err := s.call(ctx, renewTimeout, func(ctx context.Context) error { return s.keepAlive(ctx, id) })
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		// Only a lapse justifies a new grant: to answer a slow etcd with writes
		// would slow it further.
		if left, ttlErr := s.timeToLive(ctx, id); ttlErr == nil && left <= 0 {
			err = rpctypes.ErrLeaseNotFound
		}
	}
	switch {
	case err == nil:
		s.renewals.WithLabelValues("renewed").Inc()
		return true, nil
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		s.renewals.WithLabelValues("ended").Inc()
		return false, nil
	default:
		s.renewals.WithLabelValues("error").Inc()
		return false, fmt.Errorf("renewing an etcd lease: %w", err)
	}
}

// Revoke ends a tenure, if it has not ended. No replica can renew it afterwards.
func (s *Store) Revoke(ctx context.Context, peer types.UID, tenure string) error {
	id, err := s.lookUp(ctx, peer, tenure)
	if err != nil || id == clientv3.NoLease {
		return err
	}
	return s.call(ctx, callTimeout, func(ctx context.Context) error {
		if _, err := s.client.Revoke(ctx, id); err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return fmt.Errorf("revoking an etcd lease: %w", err)
		}
		return nil
	})
}

// Remaining returns the whole seconds that a tenure has left.
func (s *Store) Remaining(ctx context.Context, peer types.UID, tenure string) (time.Duration, error) {
	id, err := s.lookUp(ctx, peer, tenure)
	if err != nil || id == clientv3.NoLease {
		return 0, err
	}
	return s.timeToLive(ctx, id)
}

// Alive reports whether any tenure of the peer is running, by a linearizable read.
func (s *Store) Alive(ctx context.Context, peer types.UID) (bool, error) {
	var alive bool
	err := s.call(ctx, callTimeout, func(ctx context.Context) error {
		resp, err := s.client.Get(ctx, s.key(peer, ""), clientv3.WithPrefix(), clientv3.WithCountOnly())
		if err != nil {
			return fmt.Errorf("reading lease keys: %w", err)
		}
		alive = resp.Count > 0
		return nil
	})
	return alive, err
}

// grant goes below the client library, which cannot choose a lease's ID.
func (s *Store) grant(ctx context.Context, id clientv3.LeaseID, ttl time.Duration) error {
	request := &etcdserverpb.LeaseGrantRequest{ID: int64(id), TTL: int64(ttl / time.Second)}
	_, err := clientv3.RetryLeaseClient(s.client).LeaseGrant(ctx, request, grpc.WaitForReady(true))
	// The lease exists if the client repeated a call whose answer was lost.
	if err = clientv3.ContextError(ctx, err); errors.Is(err, rpctypes.ErrLeaseExist) {
		return nil
	}
	return err
}

func (s *Store) lookUp(ctx context.Context, peer types.UID, tenure string) (clientv3.LeaseID, error) {
	id := clientv3.NoLease
	err := s.call(ctx, callTimeout, func(ctx context.Context) error {
		resp, err := s.client.Get(ctx, s.key(peer, tenure))
		if err != nil {
			return fmt.Errorf("reading a lease key: %w", err)
		}
		if len(resp.Kvs) > 0 {
			id = clientv3.LeaseID(resp.Kvs[0].Lease)
		}
		return nil
	})
	return id, err
}

func (s *Store) timeToLive(ctx context.Context, id clientv3.LeaseID) (time.Duration, error) {
	var left time.Duration
	err := s.call(ctx, callTimeout, func(ctx context.Context) error {
		resp, err := s.client.TimeToLive(ctx, id)
		if err != nil {
			return fmt.Errorf("reading an etcd lease: %w", err)
		}
		left = time.Duration(max(resp.TTL, 0)) * time.Second
		return nil
	})
	return left, err
}

// call runs f in one of the slots for calls to etcd. The timeout starts once it has the slot.
func (s *Store) call(ctx context.Context, timeout time.Duration, f func(context.Context) error) error {
	select {
	case s.inFlight <- struct{}{}:
		defer func() { <-s.inFlight }()
	case <-ctx.Done():
		return ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return f(ctx)
}

func (s *Store) key(peer types.UID, tenure string) string {
	return s.prefix + string(peer) + "/" + tenure
}

// leaseID is positive, as etcd's tools expect. The hash is a strong one because
// holders choose part of its input, and must not be able to aim at another's lease.
func (s *Store) leaseID(peer types.UID, tenure string, ttl time.Duration) clientv3.LeaseID {
	sum := sha256.Sum256(binary.BigEndian.AppendUint64([]byte(s.key(peer, tenure)), uint64(ttl)))
	return clientv3.LeaseID(binary.BigEndian.Uint64(sum[:])>>1 | 1)
}
