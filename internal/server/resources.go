package server

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/resourceconfig"
	serverstorage "k8s.io/apiserver/pkg/server/storage"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/lbbinding"
	"github.com/peer-apiserver/peer-apiserver/pkg/registry/peerendpoint"
)

const (
	peerEndpoints = "peerendpoints"
	lbBindings    = "lbbindings"
)

// resources returns what --runtime-config leaves enabled.
func (o *Options) resources() ([]string, error) {
	defaults := serverstorage.NewResourceConfig()
	defaults.EnableVersions(v1alpha1.SchemeGroupVersion)
	merged, err := resourceconfig.MergeAPIResourceConfigs(defaults, o.Enabled.RuntimeConfig, scheme)
	if err != nil {
		return nil, fmt.Errorf("--runtime-config: %w", err)
	}
	known := []string{peerEndpoints, lbBindings}
	for resource := range merged.ExplicitResourceConfigs {
		if !slices.Contains(known, resource.Resource) {
			return nil, fmt.Errorf("--runtime-config names the resource %q; there are only %v", resource.Resource, known)
		}
	}
	enabled := slices.DeleteFunc(known, func(name string) bool {
		return !merged.ResourceEnabled(v1alpha1.SchemeGroupVersion.WithResource(name))
	})
	if !slices.Contains(enabled, peerEndpoints) {
		return nil, errors.New("--runtime-config cannot turn peerendpoints off: replicas find each other through them")
	}
	return enabled, nil
}

func (o *Options) validateRuntimeConfig() error {
	if errs := o.Enabled.Validate(scheme); len(errs) > 0 {
		return fmt.Errorf("--runtime-config: %w", errors.Join(errs...))
	}
	_, err := o.resources()
	return err
}

func (s *Server) servesBindings() bool { return slices.Contains(s.resources, lbBindings) }

func (s *Server) installAPI(config *genericapiserver.Config) error {
	allowed, err := s.options.allowedPeerCIDRs()
	if err != nil {
		return err
	}
	storage, err := peerendpoint.NewStorage(scheme, config.RESTOptionsGetter, peerendpoint.Options{
		AllowedCIDRs: allowed,
		Leases:       s.store.leases,
		IsServer:     auth.IsServer,
	})
	if err != nil {
		return err
	}
	s.heartbeats = storage[peerEndpoints+"/lease"].(rest.NamedCreater)
	if s.servesBindings() {
		bindings, err := lbbinding.NewStorage(scheme, config.RESTOptionsGetter, lbbinding.Options{
			DefaultProvider: s.providers.Default,
			IsServer:        auth.IsServer,
		})
		if err != nil {
			return err
		}
		maps.Copy(storage, bindings)
	}
	group := genericapiserver.NewDefaultAPIGroupInfo(v1alpha1.GroupName, scheme, metav1.ParameterCodec, codecs)
	group.VersionedResourcesStorageMap = map[string]map[string]rest.Storage{v1alpha1.SchemeGroupVersion.Version: storage}
	return s.generic.InstallAPIGroup(&group)
}
