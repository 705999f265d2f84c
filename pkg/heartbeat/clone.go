package heartbeat

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// vacancyWait is how long nobody must hold a peer with another address before it is taken. The
	// other machine may be between its registration and its first heartbeat.
	vacancyWait = 3 * time.Second
	// contestedVacancyWait applies once the other machine has been seen to hold the lease. It covers
	// a restart of its process.
	contestedVacancyWait = 10 * time.Second
	clashPollPeriod      = 500 * time.Millisecond
	clashLogPeriod       = 30 * time.Second

	// onlyIfAbsent is a resourceVersion that no object has. An apply with it can create, but not update.
	onlyIfAbsent = "1"
)

// claim decides when a Heartbeat with YieldToClone may register.
type claim struct {
	holder string
	// displaced means that another process has taken the lease from this one. Its addresses may be the same.
	displaced bool
	// contested means that another machine has been seen to hold the lease.
	contested bool
	// vacantSince is when the peer was first seen without a holder and at vacantGeneration.
	vacantSince      time.Time
	vacantGeneration int64
}

// verdict is what a claim makes of the stored peer.
type verdict int

const (
	mayRegister verdict = iota
	heldByOther
	vacantTooBriefly
)

// judge takes the stored peer, or nil if there is none, and this machine's addresses.
func (c *claim) judge(stored *v1alpha1.PeerEndpoint, addresses []string, now time.Time) verdict {
	var record *v1alpha1.LeaseRecord
	var generation int64
	if stored != nil {
		record, generation = stored.Status.Lease, stored.Generation
	}
	switch {
	case stored == nil && !c.contested,
		record != nil && record.Holder == c.holder,
		stored != nil && !c.displaced && slices.Equal(stored.Spec.Addresses, addresses):
		return mayRegister
	case record != nil && record.EndTime == nil:
		c.contested, c.vacantSince = true, time.Time{}
		return heldByOther
	case c.vacantSince.IsZero() || generation != c.vacantGeneration:
		c.vacantSince, c.vacantGeneration = now, generation
	}
	if vacant := now.Sub(c.vacantSince); vacant < vacancyWait || c.contested && vacant < contestedVacancyWait {
		return vacantTooBriefly
	}
	return mayRegister
}

// awaitTurn waits until no other machine has the peer. It returns the resourceVersion on which the
// registration must depend, so that only one of two machines that start together succeeds.
func (r *renewer) awaitTurn(ctx context.Context) (resourceVersion string, err error) {
	if !r.config.YieldToClone || r.config.Registration == LeaseOnly && !r.claim.displaced {
		return "", nil
	}
	for {
		stored, err := r.readPeer(ctx)
		if err != nil {
			r.claim.vacantSince = time.Time{} // the other machine needs time to reach the server again
			return "", err
		}
		switch r.claim.judge(stored, r.currentAddresses(), time.Now()) {
		case mayRegister:
			if r.claim.contested {
				klog.FromContext(ctx).Info("The other machine has gone; taking the peer")
			}
			if !r.claim.vacantSince.IsZero() {
				r.sender.acquireAgain()
			}
			if stored == nil {
				return onlyIfAbsent, nil
			}
			return stored.ResourceVersion, nil
		case heldByOther:
			r.sent.Store(false) // there is nothing of this process to drain or release
			r.reportClash(ctx, stored)
		}
		if !sleep(ctx, wait.Jitter(clashPollPeriod, 1), nil) {
			return "", ctx.Err()
		}
	}
}

// readPeer returns nil if there is none.
func (r *renewer) readPeer(ctx context.Context) (*v1alpha1.PeerEndpoint, error) {
	ctx, cancel := withPatientTimeout(ctx, maxTimeout)
	defer cancel()
	peer, err := r.config.Client.Get(ctx, r.config.Peer.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return peer, err
}

func (r *renewer) reportClash(ctx context.Context, stored *v1alpha1.PeerEndpoint) {
	if time.Since(r.clashLogged) < clashLogPeriod {
		return
	}
	r.clashLogged = time.Now()
	err := fmt.Errorf("the machine at %s holds the lease of %q", strings.Join(stored.Spec.Addresses, " and "), stored.Name)
	klog.FromContext(ctx).Error(err, "Name clash: waiting for that lease to lapse. If this machine is a clone, empty its state directory and join it under its own name",
		"ownAddresses", r.currentAddresses())
}
