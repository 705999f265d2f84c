package heartbeat

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// errChanged is expected now and then, since the server writes a peer's status.
var errChanged = errors.New("the object changed between reading and writing it")

// renewer is the state of the renewal loop. Only Run's goroutine uses it.
type renewer struct {
	*Heartbeat
	sender              *sender
	registered          bool
	registeredAddresses []string
	uid                 types.UID           // of the object as registered
	reported            v1alpha1.LeaseState // empty until the lease has been acquired
	acquired            *metav1.MicroTime   // when the lease was acquired, by the server's clock
	// failedReads and nextRead space the attempts to read acquired.
	failedReads int
	nextRead    time.Time
	// moving is set once the links have been closed for a change of address.
	moving bool
	// stopWriting stops retryWrite, if it is running.
	stopWriting func()

	// The rest is for YieldToClone. storedAddresses are the object's as registered.
	claim           claim
	clashLogged     time.Time
	storedAddresses []string
}

func newRenewer(h *Heartbeat, s *sender) *renewer {
	return &renewer{Heartbeat: h, sender: s, stopWriting: func() {}, claim: claim{holder: h.holder}}
}

// run returns nil when ctx ends, or ErrSuperseded.
func (r *renewer) run(ctx context.Context) error {
	for r.config.WaitReady != nil && !r.config.WaitReady(ctx) {
		if !sleep(ctx, 100*time.Millisecond, nil) {
			return nil
		}
	}
	defer func() { r.stopWriting() }()
	for failures := 0; ctx.Err() == nil; {
		start := time.Now()
		err := r.step(ctx)
		switch {
		case errors.Is(err, ErrSuperseded):
			return err
		case ctx.Err() != nil:
		case err == nil:
			failures = 0
		default:
			if !errors.Is(err, errChanged) || failures > 0 {
				r.sender.log.failed(ctx, err)
			}
			sleep(ctx, min(retryDelay(failures, r.sender.leaseDuration()), maxRetryDelay)-time.Since(start), r.changed)
			failures++
		}
	}
	return nil
}

// step registers if need be, and then renews the lease until the server has something new to say.
func (r *renewer) step(ctx context.Context) error {
	if !r.registered {
		if err := r.registerAgain(ctx); err != nil {
			return fmt.Errorf("registering: %w", err)
		}
	}
	if !r.moving && !slices.Equal(r.registeredAddresses, r.currentAddresses()) {
		r.moving = true
		r.sender.reset() // a connection from the old address may be dead
	}

	result := r.sender.await(ctx, r.acquired == nil)
	switch {
	case result == nil:
		return nil
	case needsRegistration(result.err):
		r.registered = false
		return fmt.Errorf("renewing the lease: %w", result.err)
	case result.err != nil:
		return r.handleLeaseHeld(ctx)
	}

	if r.reported != result.beat.State {
		r.reported = result.beat.State
		klog.FromContext(ctx).Info("Holding the lease", "state", r.reported, "holder", r.holder, "duration", r.sender.leaseDuration())
	}
	if r.uid != "" && result.lease.UID != "" && result.lease.UID != r.uid {
		r.registered = false
		return errors.New("the object was deleted and made anew by someone else")
	}
	if r.acquired == nil && !time.Now().Before(r.nextRead) {
		r.readAcquireTime(ctx)
	}
	// Register new addresses only straight after a successful heartbeat, which shows that this
	// process still holds the lease. Otherwise it could overwrite its successor's addresses.
	r.registered = !r.moving
	return nil
}

// registerAgain writes the object. The lease is not renewed until that has succeeded.
func (r *renewer) registerAgain(ctx context.Context) error {
	r.stopWriting()
	r.sender.reset()
	resourceVersion, err := r.awaitTurn(ctx)
	if err != nil {
		return err
	}
	r.registeredAddresses, r.moving = r.currentAddresses(), false
	start := time.Now()
	peer, writePending, err := r.register(ctx, resourceVersion)
	if resourceVersion != "" && apierrors.IsConflict(err) {
		return errChanged
	} else if err != nil {
		return err
	}
	r.sender.expectRoundTrip(time.Since(start))
	if writePending {
		writing, cancel := context.WithCancel(ctx)
		var writer sync.WaitGroup
		writer.Go(func() { r.retryWrite(writing) })
		r.stopWriting = func() {
			cancel()
			writer.Wait()
		}
	}
	r.registered, r.uid, r.storedAddresses, r.claim = true, peer.UID, peer.Spec.Addresses, claim{holder: r.holder}
	return nil
}

// readAcquireTime sets r.acquired. Only handleLeaseHeld needs it, so if this read fails it can wait.
// It backs off, because beside a stream each attempt may cost a busy server a handshake.
func (r *renewer) readAcquireTime(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, min(r.sender.leaseDuration()/3, maxTimeout))
	defer cancel()
	peer, err := r.config.Client.Get(ctx, r.config.Peer.Name, metav1.GetOptions{})
	if err == nil && peer.Status.Lease != nil && peer.Status.Lease.Holder == r.holder {
		r.acquired, r.failedReads = peer.Status.Lease.AcquireTime, 0
		if r.config.YieldToClone && r.config.Registration != LeaseOnly && !slices.Equal(peer.Spec.Addresses, r.storedAddresses) {
			r.moving = true // a clone registered while this process's first heartbeat was on its way
		}
		return
	}
	r.nextRead = time.Now().Add(slowRetryDelay(r.failedReads))
	r.failedReads++
}

// handleLeaseHeld finds out who holds the lease, after the server has refused a heartbeat. It
// returns ErrSuperseded only if that is a later process of this peer. In the other cases the loop
// goes on, and takes the lease back where there is another holder.
func (r *renewer) handleLeaseHeld(ctx context.Context) error {
	ctx, cancel := withPatientTimeout(ctx, requestTimeout(r.sender.leaseDuration()))
	defer cancel()
	peer, err := r.config.Client.Get(ctx, r.config.Peer.Name, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("reading who holds the lease: %w", err)
	}
	record := peer.Status.Lease
	switch {
	case record == nil:
		return errors.New("the lease was refused, but now has no holder")
	case r.config.Registration == Replace && !hasLabels(peer, r.config.Peer.Labels):
		err = errors.New("the lease is held on an object that someone else made")
	case record.Holder == r.holder && record.State != v1alpha1.LeaseStateReleased:
		// This process's first heartbeat has arrived late, and taken the lease back. The other
		// holder may have registered its own addresses meanwhile.
		r.acquired, r.moving = record.AcquireTime, true
		return errors.New("the lease was refused, but now belongs to this process")
	case record.AcquireTime.Before(r.acquired):
		// The holder is a predecessor from a restored backup. Taking it for a successor would stop
		// every peer that has restarted since the backup.
		err = errors.New("the lease is recorded for an earlier process, as after a restore of the server's storage")
	case r.config.YieldToClone:
		err = fmt.Errorf("the lease was taken over by %q", record.Holder)
		r.claim.displaced, r.claim.contested = true, true
	default:
		return fmt.Errorf("%w: %q", ErrSuperseded, record.Holder)
	}
	r.registered, r.reported, r.acquired = false, "", nil
	r.sender.acquireAgain()
	return err
}
