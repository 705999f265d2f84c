package server

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// shareCAs makes replicas agree on one set of CAs through a Secret. What the Secret
// has wins; what it lacks is filled in from own. The first writer wins a race, and
// the others read again.
func shareCAs(ctx context.Context, own pki.Set, secrets corev1client.SecretInterface, name string) (agreed pki.Set, err error) {
	lostRace := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	err = retry.OnError(retry.DefaultRetry, lostRace, func() error {
		secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
		absent := apierrors.IsNotFound(err)
		if absent {
			secret = &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}}
		} else if err != nil {
			return err
		}
		if secret.Data == nil {
			secret.Data = map[string][]byte{}
		}
		var changed bool
		if agreed, changed, err = own.MergeInto(secret.Data, time.Now()); err != nil {
			return err
		}
		if absent {
			_, err = secrets.Create(ctx, secret, metav1.CreateOptions{})
		} else if changed {
			_, err = secrets.Update(ctx, secret, metav1.UpdateOptions{})
		}
		return err
	})
	return agreed, err
}
