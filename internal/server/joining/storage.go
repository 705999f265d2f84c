package joining

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// The resource versions to read at.
const (
	fromEtcd  = ""
	fromCache = "0"
)

// storageError is the server's own failure, even if the storage has given it the status of a client's mistake.
type storageError struct{ error }

func (e storageError) Unwrap() error { return e.error }

func fromStorage(err error) error {
	if err == nil {
		return nil
	}
	return storageError{err}
}

// lostRace tells whether a write failed because the object has changed since it was read.
func lostRace(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err)
}

// get returns nil if there is no such object. The caller must not change what it returns.
func get[T runtime.Object](ctx context.Context, storage rest.Getter, namespace, name, version string) (none T, _ error) {
	object, err := storage.Get(request.WithNamespace(ctx, namespace), name, &metav1.GetOptions{ResourceVersion: version})
	switch {
	case apierrors.IsNotFound(err):
		return none, nil
	case err != nil:
		return none, fromStorage(err)
	}
	return object.(T), nil
}

func (s *service) listCredentials(ctx context.Context, namespace string) ([]peering.Credential, error) {
	list, err := s.Credentials.List(request.WithNamespace(ctx, namespace), &internalversion.ListOptions{})
	if err != nil {
		return nil, fromStorage(err)
	}
	return list.(*peering.CredentialList).Items, nil
}

// putCredential stores next in place of old, which is nil if there was none. It fails if that has changed.
func (s *service) putCredential(ctx context.Context, old, next *peering.Credential) (err error) {
	ctx, next = request.WithNamespace(ctx, next.Namespace), next.DeepCopy()
	if old == nil {
		_, err = s.Credentials.Create(ctx, next, nil, &metav1.CreateOptions{})
	} else {
		next.ObjectMeta = *old.ObjectMeta.DeepCopy()
		_, _, err = s.Credentials.Update(ctx, next.Name, rest.DefaultUpdatedObjectInfo(next), nil, nil, false, &metav1.UpdateOptions{})
	}
	return fromStorage(err)
}

// putUses stores an invitation's uses. It fails if the invitation has changed since it was read.
func (s *service) putUses(ctx context.Context, old *peering.Invitation, next uses) error {
	if next.equal(usesOf(old)) {
		return nil
	}
	invitation := old.DeepCopy()
	invitation.Status.Used, invitation.Status.Pending = next.used, next.pending
	_, _, err := s.InvitationStatus.Update(request.WithNamespace(ctx, old.Namespace), old.Name, rest.DefaultUpdatedObjectInfo(invitation), nil, nil, false, &metav1.UpdateOptions{})
	return fromStorage(err)
}
