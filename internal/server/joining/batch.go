package joining

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// batch is some joins with one token. It takes their uses in one write to the invitation, writes
// their Credentials, and settles the uses in a second write. After a crash at any point, the same
// request finds its pending use or its Credential, and takes no other use.
type batch struct {
	*service
	token      token
	applicants []*applicant

	invitation *peering.Invitation
	// names has what is stored under the applicants' names, and under those of pending uses.
	names map[string]*occupants
}

// run answers each applicant, or returns an error for them all.
func (b *batch) run(ctx context.Context) error {
	if err := retryRaces(ctx, b.takeUses); err != nil {
		return err
	}
	var writes sync.WaitGroup
	for _, a := range b.applicants {
		if a.err == nil {
			writes.Go(func() { a.certificate, a.err = b.admit(ctx, a) })
		}
	}
	writes.Wait()
	// No certificate goes out while its use is pending, or it could be had again once its Credential was deleted.
	return retryRaces(ctx, b.settleUses)
}

// retryRaces repeats a read and a write until no other writer comes between them. Each failure
// means that another replica has made progress.
func retryRaces(ctx context.Context, attempt func(context.Context) error) error {
	for {
		if err := attempt(ctx); !lostRace(err) || ctx.Err() != nil {
			return err
		}
	}
}

// takeUses reads the invitation before the Credentials. If another replica admits the same machine
// meanwhile, we then see its pending use or its Credential, or else our write fails.
func (b *batch) takeUses(ctx context.Context) (err error) {
	if b.invitation, err = b.invitationOf(ctx, b.token, fromEtcd); err != nil {
		return err
	}
	if err := b.readNames(ctx); err != nil {
		return err
	}
	r := rules{invitation: b.invitation, uses: usesOf(b.invitation), revocations: b.Revocations, now: time.Now()}
	r.uses.settle(b.invitation, b.holders())
	if r.hosts, err = b.readHosts(ctx); err != nil {
		return err
	}
	for _, a := range b.applicants {
		a.err = r.decide(a.PendingJoin, *b.names[a.Name])
	}
	return b.putUses(ctx, b.invitation, r.uses)
}

func (b *batch) readNames(ctx context.Context) error {
	b.names = map[string]*occupants{}
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(maxBatch)
	read := func(name string, withPeer bool) {
		if b.names[name] != nil {
			return
		}
		found := &occupants{}
		b.names[name] = found
		reads.Go(func() (err error) {
			// A machine has its Credential before its peer, so in this order a peer that has joined never looks declared.
			if withPeer {
				if found.peer, err = get[*peering.PeerEndpoint](ctx, b.Peers, b.token.namespace, name, fromEtcd); err != nil {
					return err
				}
			}
			return b.readCredential(ctx, name, found)
		})
	}
	for _, a := range b.applicants {
		read(a.Name, true)
	}
	for _, pending := range b.invitation.Status.Pending {
		read(pending.Name, false)
	}
	return reads.Wait()
}

func (b *batch) readCredential(ctx context.Context, name string, into *occupants) error {
	stored, err := get[*peering.Credential](ctx, b.Credentials, b.token.namespace, name, fromEtcd)
	if err == nil {
		into.stored, into.holder = stored, b.inForce(stored)
	}
	return err
}

// readHosts returns the names of the balancer hosts that the invitation's provider has.
func (b *batch) readHosts(ctx context.Context) (sets.Set[string], error) {
	if b.invitation.Spec.Provider == "" {
		return nil, nil
	}
	credentials, err := b.listCredentials(ctx, b.token.namespace)
	hosts := sets.New[string]()
	for _, credential := range credentials {
		if credential.Spec.Provider == b.invitation.Spec.Provider && b.inForce(&credential) != nil {
			hosts.Insert(credential.Name)
		}
	}
	return hosts, err
}

// holders returns the Credentials that decide a name. A revoked one does if it has spent one of this invitation's uses.
func (b *batch) holders() map[string]*peering.Credential {
	holders := map[string]*peering.Credential{}
	for name, found := range b.names {
		if found.holder != nil || found.stored != nil && cameFrom(found.stored, b.invitation) {
			holders[name] = found.stored
		}
	}
	return holders
}

// admit writes the Credential of an applicant that has a use, and returns its certificate.
func (b *batch) admit(ctx context.Context, a *applicant) (certificate string, err error) {
	found := b.names[a.Name]
	err = retryRaces(ctx, func(ctx context.Context) (err error) {
		if err := checkHolder(b.invitation, a.PendingJoin, found.holder); err != nil {
			return err
		}
		next := newCredential(b.invitation, a.PendingJoin, found.stored, time.Now())
		if certificate, err = b.certify(next, a.key); err != nil {
			return err
		}
		if err = b.putCredential(ctx, found.stored, next); err == nil {
			found.stored, found.holder = next, next
		} else if lostRace(err) {
			if err := b.readCredential(ctx, a.Name, found); err != nil {
				return err
			}
		}
		return err
	})
	if err != nil {
		return "", err
	}
	klog.FromContext(ctx).Info("A machine has joined", "role", pki.Role(b.invitation.Spec.Role), "machine", klog.KRef(b.token.namespace, a.Name),
		"invitation", b.token.invitation, "from", a.from, "keyHash", a.KeyHash)
	return certificate, nil
}

func (b *batch) settleUses(ctx context.Context) error {
	invitation, err := get[*peering.Invitation](ctx, b.Invitations, b.token.namespace, b.token.invitation, fromEtcd)
	if err != nil || invitation == nil || invitation.UID != b.invitation.UID {
		return err // The machines were admitted before their invitation was deleted.
	}
	settled := usesOf(invitation)
	settled.settle(invitation, b.holders())
	return b.putUses(ctx, invitation, settled)
}
