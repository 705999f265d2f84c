package overload

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/utils/lru"
)

const (
	// maxShares bounds memory. A certificate that is forgotten starts again with a whole share.
	maxShares = 32768
	// retryAfterSeconds is longer than the timeouts of an agent on the shortest lease. After one second,
	// client-go would retry just before a timeout, which would then close the connection.
	retryAfterSeconds = 2
)

// use is something that a peer's certificate may do only so often. Each has its own allowance, so
// that a flood of one does not starve the others.
type use int

const (
	useRenewal use = iota
	// useLookup is a heartbeat that is more than a renewal, and so reads from etcd.
	useLookup
	// useRecord is a heartbeat that replaces the lease record, which makes three etcd revisions.
	useRecord
	useRead
	useUpdate
	// useError is an error that is answered without delay.
	useError
	uses
)

// allowances are far above what an agent needs.
var allowances = [uses]struct {
	name  string
	every time.Duration
	burst int
}{
	useRenewal: {"renewals", 50 * time.Millisecond, 100},
	useLookup:  {"heartbeats", 100 * time.Millisecond, 50},
	useRecord:  {"changes of its lease", 5 * time.Second, 20},
	useRead:    {"reads", 50 * time.Millisecond, 100},
	useUpdate:  {"writes", time.Second, 30},
	useError:   {"errors", 100 * time.Millisecond, 20},
}

// Shares limits what each peer's certificate may ask of this replica. Other identities have no such
// limit, because a whole fleet may use one.
type Shares struct {
	isPeer func(user.Info) bool

	mu     sync.Mutex
	byName *lru.Cache
}

// NewShares limits the users for which isPeer is true.
func NewShares(isPeer func(user.Info) bool) *Shares {
	return &Shares{isPeer: isPeer, byName: lru.New(maxShares)}
}

// share is what one certificate has left. A nil share has no limit.
type share struct {
	left [uses]*rate.Limiter
	// requests and lookups count those in progress.
	requests, lookups atomic.Int32
}

func (s *Shares) of(caller user.Info) *share {
	if !s.isPeer(caller) {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if known, ok := s.byName.Get(caller.GetName()); ok {
		return known.(*share)
	}
	whole := &share{}
	for u, allowance := range allowances {
		whole.left[u] = rate.NewLimiter(rate.Every(allowance.every), allowance.burst)
	}
	s.byName.Add(caller.GetName(), whole)
	return whole
}

// take returns a 429 if the allowance is used up.
func (s *share) take(u use) error {
	if s == nil || s.left[u].Allow() {
		return nil
	}
	return overShare(u)
}

// begin is take for something of which only limit may be in progress. Unless it fails, the caller
// must decrease inProgress when that is over.
func (s *share) begin(u use, inProgress *atomic.Int32, limit int32) error {
	if inProgress.Add(1) <= limit && s.left[u].Allow() {
		return nil
	}
	inProgress.Add(-1)
	return overShare(u)
}

func overShare(u use) error {
	refusals.WithLabelValues(refusedForShare).Inc()
	return apierrors.NewTooManyRequests(fmt.Sprintf("this peer has used up its share of %s", allowances[u].name), retryAfterSeconds)
}
