package joining

import (
	"context"
	"crypto"
	"slices"

	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const (
	// maxBatch is how many joins share the writes to their invitation, and use etcd at once.
	maxBatch = 32
	// maxWaitingOfAToken can be answered well within callTimeout.
	maxWaitingOfAToken = 2048
)

// applicant is a machine that has the right secret, and waits for its certificate.
type applicant struct {
	peering.PendingJoin
	key  crypto.PublicKey
	from string
	// gaveUp tells whether the caller has gone, so that no use is taken for it.
	gaveUp func() bool

	// The batch sets one of these two, and then closes answered.
	certificate string
	err         error
	answered    chan struct{}
}

// apply queues an applicant behind the others with its token, and returns its certificate.
func (s *service) apply(ctx context.Context, t token, a *applicant) (string, error) {
	a.answered, a.gaveUp = make(chan struct{}), func() bool { return ctx.Err() != nil }
	s.mu.Lock()
	waiting, running := s.waiting[t]
	if len(waiting) >= maxWaitingOfAToken {
		s.mu.Unlock()
		return "", errBusy
	}
	s.waiting[t] = append(waiting, a)
	s.mu.Unlock()
	if !running {
		go s.runBatches(t)
	}
	select {
	case <-a.answered:
		return a.certificate, a.err
	case <-ctx.Done():
		return "", errBusy
	}
}

// runBatches returns once nobody waits with this token.
func (s *service) runBatches(t token) {
	for applicants := s.nextBatch(t); len(applicants) > 0; applicants = s.nextBatch(t) {
		ctx, cancel := context.WithTimeout(auth.AsServer(context.Background()), storageTimeout)
		err := s.limits.awaitJoins(ctx, len(applicants))
		if err == nil {
			err = (&batch{service: s, token: t, applicants: applicants}).run(ctx)
		}
		cancel()
		for _, a := range applicants {
			if err != nil {
				a.certificate, a.err = "", err
			}
			close(a.answered)
		}
	}
}

// nextBatch takes the applicants that have waited longest. Their names all differ.
func (s *service) nextBatch(t token) (applicants []*applicant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting[t] = slices.DeleteFunc(s.waiting[t], func(a *applicant) bool {
		if a.gaveUp() {
			return true
		}
		if len(applicants) == maxBatch || slices.ContainsFunc(applicants, func(other *applicant) bool { return other.Name == a.Name }) {
			return false
		}
		applicants = append(applicants, a)
		return true
	})
	if len(applicants) == 0 {
		delete(s.waiting, t)
	}
	return applicants
}
