// Package lbwrites answers what a write of a binding or an LBProvider asks about the providers: which is the
// default, and what to warn the user of. It works on every replica, and never calls the host cluster.
package lbwrites

import (
	"context"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Providers are those of this replica's configuration, and the LBProviders.
type Providers struct {
	File *providerconfig.Configuration
	// Opened are the providers of File, by name.
	Opened map[string]*providerconfig.Provider
	// Objects is the storage of lbproviders, and Bindings that of lbbindings.
	Objects, Bindings rest.Lister
	// NamespaceLabels is nil on a standalone server.
	NamespaceLabels providerconfig.NamespaceLabels
	// HasJoinedReplicas says whether other replicas share the embedded etcd. It may be nil.
	HasJoinedReplicas func() bool
}

func (p *Providers) standalone() bool { return p.NamespaceLabels == nil }

// Default returns the provider of a new binding that names none, or "" if it must name one.
func (p *Providers) Default(ctx context.Context) (string, error) {
	if p.File.Default != "" {
		return p.File.Default, nil
	}
	objects, err := p.list(ctx)
	if err != nil {
		// A guess could not be put right later, because a binding's provider cannot change.
		return "", apierrors.NewServiceUnavailable(fmt.Sprintf("cannot tell which provider is the default: %v", err))
	}
	return p.File.DefaultProvider(objects), nil
}

// list reads etcd and no cache, because one kubectl apply may create an LBProvider and then its bindings.
func (p *Providers) list(ctx context.Context) ([]*v1alpha1.LBProvider, error) {
	stored, err := p.Objects.List(request.WithNamespace(ctx, metav1.NamespaceNone), &metainternalversion.ListOptions{})
	if err != nil {
		return nil, err
	}
	var list v1alpha1.LBProviderList
	if err := scheme.Scheme.Convert(stored, &list, nil); err != nil {
		return nil, err
	}
	objects := make([]*v1alpha1.LBProvider, len(list.Items))
	for i := range list.Items {
		objects[i] = &list.Items[i]
	}
	return objects, nil
}

// named returns nil if no object has the name.
func named(objects []*v1alpha1.LBProvider, name string) *v1alpha1.LBProvider {
	if i := slices.IndexFunc(objects, func(object *v1alpha1.LBProvider) bool { return object.Name == name }); i >= 0 {
		return objects[i]
	}
	return nil
}
