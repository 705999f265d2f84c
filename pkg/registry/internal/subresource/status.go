// Package subresource holds the REST plumbing that the peering resources share.
package subresource

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Status serves a status subresource. It does not embed the store, whose other
// verbs the server would then offer too.
type Status struct {
	Store *registry.Store
}

var (
	_ rest.Storage             = Status{}
	_ rest.Patcher             = Status{}
	_ rest.ResetFieldsStrategy = Status{}
	_ rest.TableConvertor      = Status{}
)

// New returns an empty object of the parent resource.
func (s Status) New() runtime.Object { return s.Store.New() }

// Destroy does nothing: the parent resource owns the storage.
func (Status) Destroy() {}

// Get returns the whole object.
func (s Status) Get(ctx context.Context, name string, options *metav1.GetOptions) (runtime.Object, error) {
	return s.Store.Get(ctx, name, options)
}

// Update changes the status. It never creates the object, not even for an apply.
func (s Status) Update(ctx context.Context, name string, info rest.UpdatedObjectInfo, validateCreate rest.ValidateObjectFunc,
	validateUpdate rest.ValidateObjectUpdateFunc, _ bool, options *metav1.UpdateOptions,
) (runtime.Object, bool, error) {
	return s.Store.Update(ctx, name, info, validateCreate, validateUpdate, false, options)
}

// GetResetFields returns the fields that a status write cannot own.
func (s Status) GetResetFields() map[fieldpath.APIVersion]*fieldpath.Set {
	return s.Store.GetResetFields()
}

// ConvertToTable renders the object as the parent resource does.
func (s Status) ConvertToTable(ctx context.Context, obj, options runtime.Object) (*metav1.Table, error) {
	return s.Store.ConvertToTable(ctx, obj, options)
}

// ResetFields names the top-level fields that a strategy discards from a write.
func ResetFields(names ...string) map[fieldpath.APIVersion]*fieldpath.Set {
	set := fieldpath.NewSet()
	for _, name := range names {
		set.Insert(fieldpath.MakePathOrDie(name))
	}
	return map[fieldpath.APIVersion]*fieldpath.Set{fieldpath.APIVersion(v1alpha1.SchemeGroupVersion.String()): set}
}
