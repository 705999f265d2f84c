// Package lbbinding stores LBBindings and serves their status subresource.
package lbbinding

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/internal/restbase"
)

var resource = peering.Resource("lbbindings")

// Options are what the storage needs from the server.
type Options struct {
	// DefaultProvider goes into a new binding that names none. If it is empty, each must name one.
	DefaultProvider string
	// IsServer reports whether a request was made by the server itself.
	IsServer func(context.Context) bool
}

// NewStorage returns the storage for lbbindings and its subresource, by path.
func NewStorage(scheme *runtime.Scheme, getter generic.RESTOptionsGetter, options Options) (map[string]rest.Storage, error) {
	if options.IsServer == nil {
		return nil, errors.New("the storage of lbbindings needs IsServer")
	}
	main := strategy{Strategy: restbase.Strategy{ObjectTyper: scheme}, defaultProvider: options.DefaultProvider}
	guard := serviceGuard{isServer: options.IsServer}
	store := &registry.Store{
		NewFunc:                   func() runtime.Object { return &peering.LBBinding{} },
		NewListFunc:               func() runtime.Object { return &peering.LBBindingList{} },
		DefaultQualifiedResource:  resource,
		SingularQualifiedResource: peering.Resource("lbbinding"),
		CreateStrategy:            main,
		UpdateStrategy:            main,
		DeleteStrategy:            main,
		BeginCreate:               guard.beginCreate,
		BeginUpdate:               guard.beginUpdate,
		TableConvertor:            columns,
	}
	if err := store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: getter, AttrFunc: attributes}); err != nil {
		return nil, fmt.Errorf("setting up the storage of lbbindings: %w", err)
	}
	return map[string]rest.Storage{
		"lbbindings":        restbase.Resource{Store: store, ShortName: "lbb"},
		"lbbindings/status": restbase.NewStatus(store, statusStrategy{main}, guard.beginStatusUpdate),
	}, nil
}

func attributes(obj runtime.Object) (labels.Set, fields.Set, error) {
	binding, ok := obj.(*peering.LBBinding)
	if !ok {
		return nil, nil, fmt.Errorf("expected an LBBinding, got %T", obj)
	}
	selectable := fields.Set{"spec.provider": binding.Spec.Provider}
	return binding.Labels, generic.AddObjectMetaFieldsSet(selectable, &binding.ObjectMeta, true), nil
}
