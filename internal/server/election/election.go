// Package election picks, through etcd, the one replica that runs the control loops.
package election

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	// ttl bounds how long a dead leader goes unreplaced.
	ttl = 6 * time.Second
	// validity ends a term on the leader's own clock before etcd can give it to another.
	validity    = ttl - time.Second
	renewPeriod = time.Second
)

// Term is one period of leadership.
type Term struct {
	// Number is higher than that of every earlier term.
	Number int64

	start time.Time
	// confirmed is how long after start the last good renewal was sent.
	confirmed atomic.Int64
	// bindingsChanged wakes awaitStepDown.
	bindingsChanged chan struct{}
}

// Valid tells whether this replica is still the leader. It reads the clock, so it is correct
// as soon as a frozen process resumes, when the term's context is not cancelled yet.
func (t *Term) Valid() bool {
	return time.Since(t.start) < time.Duration(t.confirmed.Load())+validity
}

// Elector campaigns for one replica.
type Elector struct {
	// Client should be used for nothing else, so that load cannot delay renewals.
	Client *clientv3.Client
	// Prefix is the root of the election's keys.
	Prefix string
	// Address is where the other replicas reach this one. LeaderAddress gives them the leader's.
	Address string
	// Rank is how many of the control loops this replica can run. A leader gives
	// way to a replica of higher rank, so that no kind goes unreconciled.
	Rank int
	// Providers names the providers of this replica's configuration. A leader gives way to a replica of
	// its own rank that has every provider in use which it has, and another.
	Providers []string
	// ProvidersInUse is nil if this replica serves no bindings.
	ProvidersInUse func(context.Context) (ProviderUse, error)
	// Lead runs the loops, and returns once its context has ended and they have stopped.
	Lead func(context.Context, *Term) error
	// Replaced, if set, is called between terms once another replica has led since
	// this one. The end of a term does not imply that: etcd may only have been unreachable.
	Replaced func(context.Context)

	// lastTerm is the number of this replica's latest term. It is reset to 0 when Replaced is called.
	lastTerm int64
}

func (e *Elector) candidates() string { return e.Prefix + "/candidates" }

// Reset forgets all candidates. It is for a store that no other replica can be
// using, where it saves waiting for a crashed predecessor's lease.
func (e *Elector) Reset(ctx context.Context) error {
	_, err := e.Client.Delete(ctx, e.candidates()+"/", clientv3.WithPrefix())
	return err
}

// Run campaigns, leads, and campaigns again, until ctx ends.
func (e *Elector) Run(ctx context.Context) {
	// The pause counts from a campaign's start, so the end of a long term is followed by none.
	wait.NonSlidingUntilWithContext(ctx, func(ctx context.Context) {
		if err := e.campaign(ctx); ctx.Err() == nil {
			klog.FromContext(ctx).Info("Campaigning for leadership again", "reason", err)
		}
	}, renewPeriod)
}

func (e *Elector) campaign(parent context.Context) error {
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)

	term := &Term{start: time.Now(), bindingsChanged: make(chan struct{}, 1)}
	grantCtx, stop := context.WithTimeout(ctx, validity)
	lease, err := e.Client.Grant(grantCtx, int64(ttl.Seconds()))
	stop()
	if err != nil {
		return fmt.Errorf("no lease from etcd: %w", err)
	}
	// Revoking hands over at once, and keeps us from queueing behind our own old key.
	defer func() {
		revokeCtx, stop := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer stop()
		_, _ = e.Client.Revoke(revokeCtx, lease.ID)
	}()
	// Renewals go on while the loops wind down, so that no successor overlaps them.
	renewCtx, stopRenewing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopRenewing()
	go func() { cancel(e.renew(renewCtx, lease.ID, term)) }()

	if err := e.publish(ctx, lease.ID); err != nil {
		return err
	}
	session, err := concurrency.NewSession(e.Client, concurrency.WithLease(lease.ID), concurrency.WithContext(ctx))
	if err != nil {
		return err
	}
	session.Orphan() // Stop the session's keep-alive: renew does that, to know when each renewal was sent.
	election := concurrency.NewElection(session, e.candidates())
	if err := e.win(ctx, election, strconv.Itoa(e.Rank)); err != nil {
		return err
	}
	// Give way before any loop runs, or it would report a working binding's provider as unknown.
	// If this cannot tell, lead: awaitStepDown looks again.
	if now, _ := e.readStanding(ctx, election.Key()); now.stepDown != nil {
		return now.stepDown
	}
	if term.Number, err = e.nextTerm(ctx, election); err != nil {
		return err
	}
	go func() { cancel(e.awaitStepDown(ctx, election.Key(), term)) }()

	klog.FromContext(ctx).Info("Leading", "term", term.Number)
	return errors.Join(e.Lead(ctx, term), context.Cause(ctx))
}

// win waits to be elected, and meanwhile checks whether another replica has led since
// this one. It returns as soon as ctx ends. Campaign does not: it first resigns, with no
// deadline, which would block a shutdown while etcd is unreachable.
func (e *Elector) win(ctx context.Context, election *concurrency.Election, value string) error {
	result := make(chan error, 1)
	// Its watch would otherwise fall silent on a member that has lost etcd's leader.
	go func() { result <- election.Campaign(clientv3.WithRequireLeader(ctx), value) }()
	for {
		select {
		case err := <-result:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(renewPeriod / 4):
			if e.lastTerm != 0 {
				callCtx, stop := context.WithTimeout(ctx, renewPeriod)
				_, _ = e.storedTerm(callCtx)
				stop()
			}
		}
	}
}

func (e *Elector) renew(ctx context.Context, lease clientv3.LeaseID, term *Term) error {
	ticker := time.NewTicker(renewPeriod)
	defer ticker.Stop()
	var lastErr error
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		}
		if !term.Valid() {
			return errors.Join(fmt.Errorf("the election lease was not renewed for %v", validity), lastErr)
		}
		sent := time.Since(term.start)
		callCtx, stop := context.WithTimeout(ctx, 2*renewPeriod)
		_, lastErr = e.Client.KeepAliveOnce(callCtx, lease)
		stop()
		if lastErr == nil {
			term.confirmed.Store(int64(sent))
		}
	}
}

// publish must succeed before the campaign, so that a candidate is never seen without its address and its providers.
func (e *Elector) publish(ctx context.Context, lease clientv3.LeaseID) error {
	ctx, cancel := context.WithTimeout(ctx, validity)
	defer cancel()
	_, err := e.Client.Txn(ctx).Then(
		clientv3.OpPut(addressKey(e.Prefix, lease), e.Address, clientv3.WithLease(lease)),
		clientv3.OpPut(e.providersKey(lease), strings.Join(e.Providers, " "), clientv3.WithLease(lease)),
	).Commit()
	return err
}
