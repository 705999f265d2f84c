// Package lease times peers' heartbeats with etcd leases.
//
// The holder of a peer's lease is not stored here, but in the peer's status.lease, which is called
// its record. Each acquisition or change of state makes a new record. This package gives each
// record one etcd lease, with one empty key attached: PREFIX/PEER-UID/RECORD-ID. When heartbeats
// stop, the etcd lease lapses and etcd deletes the key. A peer is alive while it has at least one
// key.
//
// The etcd lease's ID is a hash of the key and the TTL. So any replica can renew it without
// looking the ID up.
//
// A peer on a lease stream is timed by its replica instead, and has a key from StreamKeys.
package lease

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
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
	// renewTimeout is short because of leases that have lapsed but that etcd has not revoked yet.
	// etcd does not answer their keep-alives until it has.
	renewTimeout = time.Second
	callTimeout  = 5 * time.Second
)

// Store keeps leases in etcd. All its state is there, so any replica can renew or revoke a lease
// that another granted.
type Store struct {
	client *clientv3.Client
	prefix string
	// inFlight is a semaphore that limits the concurrent calls to etcd.
	inFlight chan struct{}
	// renewing and stalled do that for keep-alives, which must not wait for writes.
	renewing, stalled chan struct{}
	// idleStreams is a pool. It has room for one stream per keep-alive in flight, so returning a
	// stream to it never blocks.
	idleStreams chan *keepAliveStream
	renewals    *metrics.CounterVec
	leader      *leaderCheck
}

// NewStore returns a Store whose keys are under keyPrefix, which nothing else may use.
func NewStore(client *clientv3.Client, keyPrefix string, register func(...metrics.Registerable)) *Store {
	s := &Store{
		client:      client,
		prefix:      asDirectory(keyPrefix),
		inFlight:    make(chan struct{}, maxCallsInFlight),
		renewing:    make(chan struct{}, maxCallsInFlight),
		stalled:     make(chan struct{}, maxStalled),
		idleStreams: make(chan *keepAliveStream, maxCallsInFlight+maxStalled),
		renewals: metrics.NewCounterVec(&metrics.CounterOpts{
			Name:           "peer_apiserver_lease_renewals_total",
			Help:           "Keep-alives that this replica sent to etcd, by result: renewed, ended or error.",
			StabilityLevel: metrics.ALPHA,
		}, []string{"result"}),
	}
	s.leader = newLeaderCheck(s.readTerm)
	register(s.renewals)
	for _, result := range []string{"renewed", "ended", "error"} {
		s.renewals.WithLabelValues(result)
	}
	return s
}

func asDirectory(keyPrefix string) string { return strings.TrimSuffix(keyPrefix, "/") + "/" }

// Grant creates the etcd lease and the key of a record. They last for ttl after each renewal.
func (s *Store) Grant(ctx context.Context, peer types.UID, recordID string, ttl time.Duration) error {
	return s.call(ctx, callTimeout, func(ctx context.Context) error {
		id := s.leaseID(peer, recordID, ttl)
		if err := s.grant(ctx, id, ttl); err != nil {
			return fmt.Errorf("granting an etcd lease: %w", err)
		}
		if _, err := s.client.Put(ctx, s.key(peer, recordID), "", clientv3.WithLease(id)); err != nil {
			return fmt.Errorf("writing a lease key: %w", err)
		}
		return nil
	})
}

// Renew extends a record's etcd lease by ttl, without making an etcd revision. It returns false if
// that lease has lapsed, was revoked, or was granted with another ttl.
func (s *Store) Renew(ctx context.Context, peer types.UID, recordID string, ttl time.Duration) (bool, error) {
	id := s.leaseID(peer, recordID, ttl)
	sent := time.Now()
	term, err := s.keepAliveInTurn(ctx, id, renewTimeout)
	if err == nil {
		err = s.leader.check(ctx, term, sent)
	} else if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		// The timeout means either that the lease has lapsed or that etcd is slow, so ask which.
		// The caller answers false with a new grant, and those writes would slow a slow etcd
		// further. Do not wait long: the question may have gone to an etcd leader that is lost, and
		// the holder sends no other heartbeat here until this one is answered.
		if left, ttlErr := s.timeToLive(ctx, renewTimeout, id); ttlErr == nil && left <= 0 {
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

// Revoke ends a record's etcd lease, if it still exists. No replica can renew it afterwards.
func (s *Store) Revoke(ctx context.Context, peer types.UID, recordID string) error {
	id, err := s.lookUp(ctx, peer, recordID)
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

// Remaining returns the time left on a record's etcd lease, in whole seconds. For a peer on a stream
// it returns the longest Duration, since only the stream's replica knows better.
func (s *Store) Remaining(ctx context.Context, peer types.UID, recordID string) (time.Duration, error) {
	streams, err := s.get(ctx, callTimeout, s.key(peer, streamKeyPrefix), clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return 0, fmt.Errorf("reading lease keys: %w", err)
	}
	if streams.Count > 0 {
		return math.MaxInt64, nil
	}
	id, err := s.lookUp(ctx, peer, recordID)
	if err != nil || id == clientv3.NoLease {
		return 0, err
	}
	return s.timeToLive(ctx, callTimeout, id)
}

// Alive reports whether the peer has a key for any record. The read is linearizable.
func (s *Store) Alive(ctx context.Context, peer types.UID) (bool, error) {
	resp, err := s.get(ctx, callTimeout, s.key(peer, ""), clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return false, fmt.Errorf("reading lease keys: %w", err)
	}
	return resp.Count > 0, nil
}

// grant calls etcd's gRPC API directly, because clientv3's Grant cannot choose the lease's ID.
func (s *Store) grant(ctx context.Context, id clientv3.LeaseID, ttl time.Duration) error {
	request := &etcdserverpb.LeaseGrantRequest{ID: int64(id), TTL: int64(ttl / time.Second)}
	_, err := clientv3.RetryLeaseClient(s.client).LeaseGrant(ctx, request, grpc.WaitForReady(true))
	// The lease already exists if the client retried a call whose response was lost.
	if err = clientv3.ContextError(ctx, err); errors.Is(err, rpctypes.ErrLeaseExist) {
		return nil
	}
	return err
}

// lookUp returns the etcd lease that a record's key is attached to, or NoLease if there is
// no key. It cannot use leaseID, because the TTL may have changed since the grant.
func (s *Store) lookUp(ctx context.Context, peer types.UID, recordID string) (clientv3.LeaseID, error) {
	resp, err := s.get(ctx, callTimeout, s.key(peer, recordID))
	if err != nil {
		return clientv3.NoLease, fmt.Errorf("reading a lease key: %w", err)
	}
	if len(resp.Kvs) == 0 {
		return clientv3.NoLease, nil
	}
	return clientv3.LeaseID(resp.Kvs[0].Lease), nil
}

func (s *Store) get(ctx context.Context, timeout time.Duration, key string, options ...clientv3.OpOption) (resp *clientv3.GetResponse, err error) {
	err = s.call(ctx, timeout, func(ctx context.Context) error {
		resp, err = s.client.Get(ctx, key, options...)
		return err
	})
	return resp, err
}

func (s *Store) timeToLive(ctx context.Context, timeout time.Duration, id clientv3.LeaseID) (time.Duration, error) {
	var left time.Duration
	err := s.call(ctx, timeout, func(ctx context.Context) error {
		resp, err := s.client.TimeToLive(ctx, id)
		if err != nil {
			return fmt.Errorf("reading an etcd lease: %w", err)
		}
		left = time.Duration(max(resp.TTL, 0)) * time.Second
		return nil
	})
	return left, err
}

// call runs f once fewer than maxCallsInFlight others are running. The timeout does not include
// that wait.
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

func (s *Store) key(peer types.UID, recordID string) string {
	return s.prefix + string(peer) + "/" + recordID
}

// leaseID is positive, as etcd's tools expect. The hash is cryptographic because holders choose
// part of its input, and must not be able to make their ID collide with another peer's.
func (s *Store) leaseID(peer types.UID, recordID string, ttl time.Duration) clientv3.LeaseID {
	sum := sha256.Sum256(binary.BigEndian.AppendUint64([]byte(s.key(peer, recordID)), uint64(ttl)))
	return clientv3.LeaseID(binary.BigEndian.Uint64(sum[:])>>1 | 1)
}
