package server

import (
	"maps"

	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/lbbinding"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/lbprovider"
)

// newBalancingResources returns the storage of lbbindings and lbproviders, each of which reads the other.
func (s *Server) newBalancingResources() (map[string]rest.Storage, error) {
	getter := s.genericConfig.RESTOptionsGetter
	resources, err := lbbinding.NewStorage(scheme.Scheme, getter, lbbinding.Options{DefaultProvider: s.providers.Default, IsServer: auth.IsServer})
	if err != nil {
		return nil, err
	}
	providers, err := lbprovider.NewStorage(scheme.Scheme, getter, lbprovider.Options{Bindings: resources[options.LBBindings].(rest.Lister), IsServer: auth.IsServer})
	if err != nil {
		return nil, err
	}
	maps.Copy(resources, providers)
	return resources, nil
}
