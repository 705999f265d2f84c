package joining

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

const (
	cleanupPeriod = time.Hour
	// keepInvitations is how long a token is still said to have expired, and not to be unknown.
	keepInvitations = 7 * 24 * time.Hour
	// keepCredentials is well over the time in which a machine can renew. A Credential from a backup
	// has the end of an old certificate, and a machine that is off needs it to come back.
	keepCredentials = 3 * join.RenewalGrace
)

// Cleaner deletes the Invitations and Credentials that have long been of no use. It runs on the leader.
type Cleaner struct {
	Client clientset.Interface
}

// Run cleans up now and then, until ctx ends.
func (c Cleaner) Run(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := c.Clean(ctx, time.Now()); err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot delete old Invitations and Credentials", "nextTryIn", cleanupPeriod)
		}
	}, cleanupPeriod)
	return nil
}

// Clean deletes what is old at a time.
func (c Cleaner) Clean(ctx context.Context, now time.Time) error {
	client := c.Client.PeeringV1alpha1()
	invitations, invitationsErr := client.Invitations(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	credentials, credentialsErr := client.Credentials(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	err := errors.Join(invitationsErr, credentialsErr)
	if err != nil {
		return err
	}
	for _, old := range invitations.Items {
		if end := old.Status.ExpirationTime; end != nil && now.Sub(end.Time) > keepInvitations {
			err = errors.Join(err, deleteUnchanged(ctx, "Invitation", &old.ObjectMeta, client.Invitations(old.Namespace).Delete))
		}
	}
	for _, old := range credentials.Items {
		if end := old.Status.ExpirationTime; end != nil && now.Sub(end.Time) > keepCredentials {
			err = errors.Join(err, deleteUnchanged(ctx, "Credential", &old.ObjectMeta, client.Credentials(old.Namespace).Delete))
		}
	}
	return err
}

func deleteUnchanged(ctx context.Context, kind string, object *metav1.ObjectMeta, remove func(context.Context, string, metav1.DeleteOptions) error) error {
	err := remove(ctx, object.Name, *metav1.NewRVDeletionPrecondition(object.ResourceVersion))
	if err == nil {
		klog.FromContext(ctx).Info("Deleted an object that expired long ago", "kind", kind, "object", klog.KObj(object))
	}
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
