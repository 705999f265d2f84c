// Package revocation puts Revocations into force. Every replica follows them in a List, and the
// leader's Remover deletes the PeerEndpoints and Credentials of the revoked machines.
package revocation

import (
	"crypto/x509"
	"fmt"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Error says that a certificate was revoked.
type Error struct {
	name string
	at   time.Time
}

func (e *Error) Error() string {
	return fmt.Sprintf("the certificate of %+.128q was revoked at %s", e.name, e.at.UTC().Format(time.RFC3339))
}

// List has the newest Revocation of each name. The zero value is an empty list.
type List struct {
	// newest is replaced and never changed, so that a check takes no lock.
	newest atomic.Pointer[map[target]*v1alpha1.Revocation]

	mu      sync.Mutex
	waiters map[target]map[*waiter]struct{}
}

type waiter struct {
	holder  Holder
	revoked func(error)
}

// Replace makes these the Revocations in force. They must not be changed afterwards.
func (l *List) Replace(revocations []*v1alpha1.Revocation) {
	newest := map[target]*v1alpha1.Revocation{}
	for _, r := range revocations {
		if known := newest[targetOf(r)]; known == nil || timeOf(r).After(timeOf(known)) {
			newest[targetOf(r)] = r
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.newest.Store(&newest)
	for target := range newest {
		for w := range l.waiters[target] {
			if err := l.Refuses(w.holder); err != nil {
				l.forget(w)
				go w.revoked(err)
			}
		}
	}
}

// timeOf is the time up to which a Revocation refuses certificates and invitations.
func timeOf(r *v1alpha1.Revocation) time.Time {
	if r.Status.RevocationTime == nil {
		return r.CreationTimestamp.Time
	}
	return r.Status.RevocationTime.Time
}

func (l *List) find(t target) *v1alpha1.Revocation {
	if newest := l.newest.Load(); newest != nil {
		return (*newest)[t]
	}
	return nil
}

// Refuses returns an *Error if the holder is revoked. It costs one map lookup.
func (l *List) Refuses(h Holder) error {
	if r := l.find(h.target); r != nil && !h.since.After(timeOf(r)) {
		return &Error{name: path.Join(h.namespace, h.name), at: timeOf(r)}
	}
	return nil
}

// Check returns an *Error if a certificate of the role's CA is revoked. It does not verify the certificate.
func (l *List) Check(role pki.Role, cert *x509.Certificate) error {
	return l.Refuses(HolderOf(role, cert))
}

// Bars tells whether an invitation made at inviteTime is barred from a name. The namespace counts only for peers.
func (l *List) Bars(role pki.Role, namespace, name string, inviteTime time.Time) bool {
	return l.Refuses(Holder{newTarget(role, namespace, name), inviteTime}) != nil
}

// AfterRevoked calls revoked once, in a goroutine of its own, when the holder is revoked or if it
// is already. Call stop once that no longer matters.
func (l *List) AfterRevoked(h Holder, revoked func(error)) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.Refuses(h); err != nil {
		go revoked(err)
		return func() {}
	}
	if l.waiters == nil {
		l.waiters = map[target]map[*waiter]struct{}{}
	}
	if l.waiters[h.target] == nil {
		l.waiters[h.target] = map[*waiter]struct{}{}
	}
	w := &waiter{h, revoked}
	l.waiters[h.target][w] = struct{}{}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.forget(w)
	}
}

func (l *List) forget(w *waiter) {
	delete(l.waiters[w.holder.target], w)
	if len(l.waiters[w.holder.target]) == 0 {
		delete(l.waiters, w.holder.target)
	}
}
