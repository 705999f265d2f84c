// Package gate refuses a new feature of the API until every replica knows it. A replica drops the
// fields that it does not know whenever it writes an object, and every replica writes.
package gate

import (
	"context"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/admission"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Gate is an admission plugin. It belongs last in the chain, so that a write which anything else
// refuses leaves the storage's level alone.
type Gate struct {
	// OtherReplicas returns the PeerEndpoints of the other replicas, as etcd has them at this moment.
	OtherReplicas func(context.Context) ([]v1alpha1.PeerEndpoint, error)
	// RaiseStoredLevel records that the storage uses at least this level.
	RaiseStoredLevel func(context.Context, apilevel.Level) error
}

var _ admission.ValidationInterface = Gate{}

// Handles is true for the operations that store an object.
func (Gate) Handles(operation admission.Operation) bool {
	return operation == admission.Create || operation == admission.Update
}

// Validate looks only at the features that a write adds, so an object that has one can still be
// edited and deleted after a replica was rolled back.
func (g Gate) Validate(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	chosen := newlyUsed(a.GetObject(), a.GetOldObject())
	// The leader's status only repeats an earlier spec, which has passed the gate.
	if len(chosen) == 0 || a.GetSubresource() == "status" && auth.IsServer(ctx) {
		return nil
	}
	replicas, err := g.OtherReplicas(ctx)
	if err != nil {
		return apierrors.NewServiceUnavailable(fmt.Sprintf("cannot tell whether every replica knows %s: %v", chosen[0].path, err))
	}
	var errs field.ErrorList
	level := apilevel.First
	for _, f := range chosen {
		level = max(level, f.level)
		if behind := Below(f.level, replicas); len(behind) > 0 {
			errs = append(errs, field.Forbidden(field.NewPath(f.path), fmt.Sprintf(
				"this value needs every replica at API level %d, but %s; upgrade each, or if it is gone for good, run: kubectl delete peerendpoint -n %s NAME",
				f.level, strings.Join(behind, " and "), options.SystemNamespace)))
		}
	}
	if len(errs) > 0 {
		return apierrors.NewInvalid(a.GetKind().GroupKind(), a.GetName(), errs)
	}
	if a.IsDryRun() {
		return nil
	}
	if err := g.RaiseStoredLevel(ctx, level); err != nil {
		return apierrors.NewServiceUnavailable(fmt.Sprintf("cannot record that the storage uses API level %d: %v", level, err))
	}
	return nil
}

// Below describes the replicas that are below a level. One whose lease has expired counts, since it
// may only be frozen or cut off. One that has released its lease was stopped on purpose.
func Below(level apilevel.Level, replicas []v1alpha1.PeerEndpoint) (behind []string) {
	for _, replica := range replicas {
		var record v1alpha1.LeaseRecord
		if replica.Status.Lease != nil {
			record = *replica.Status.Lease
		}
		has := apilevel.Of(replica.Annotations, record.Holder)
		if has >= level || record.State == v1alpha1.LeaseStateReleased {
			continue
		}
		detail := replica.Spec.Version
		if record.EndTime != nil {
			detail += ", whose lease has expired"
		}
		behind = append(behind, fmt.Sprintf("%s (%s) is at level %d", replica.Name, detail, has))
	}
	return behind
}
