package pki

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"
)

// Share makes replicas agree on one set of authorities through a Secret. What
// the Secret has wins; what it lacks is filled in from s. The first writer wins a
// race, and the others read again.
func (s Set) Share(ctx context.Context, secrets corev1client.SecretInterface, name string, now time.Time) (Set, error) {
	var agreed Set
	lostRace := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	err := retry.OnError(retry.DefaultRetry, lostRace, func() error {
		secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
		absent := apierrors.IsNotFound(err)
		if absent {
			secret = &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}}
		} else if err != nil {
			return err
		}
		var changed bool
		if agreed, changed, err = s.mergeInto(secret, now); err != nil {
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

func (s Set) mergeInto(secret *corev1.Secret, now time.Time) (merged Set, changed bool, err error) {
	if secret.Data == nil {
		secret.Data = map[string][]byte{}
	}
	merged = Set{}
	for role, authority := range s {
		var stored *Authority
		if cert, ok := secret.Data[role.certFile()]; ok {
			if stored, err = parseAuthority(KeyPair{Cert: cert, Key: secret.Data[role.keyFile()]}); err != nil {
				return nil, false, fmt.Errorf("%s: %w", role.certFile(), err)
			}
			if authority, err = stored.renewed(now); err != nil {
				return nil, false, err
			}
		}
		if authority != stored {
			secret.Data[role.certFile()], secret.Data[role.keyFile()] = authority.Cert, authority.Key
			changed = true
		}
		merged[role] = authority
	}
	return merged, changed, nil
}
