package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"

	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/service"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// providerConfiguration joins --provider-config, or the mode's default, with --cloud-provider.
func (o *Options) providerConfiguration() (*providerconfig.Configuration, error) {
	config := &providerconfig.Configuration{}
	switch {
	case o.ProviderConfig != "":
		var err error
		if config, err = providerconfig.Load(o.ProviderConfig); err != nil {
			return nil, fmt.Errorf("--provider-config %s: %w", o.ProviderConfig, err)
		}
	case o.Standalone:
		config.Providers = []providerconfig.Entry{{Name: "proxy", Proxy: &proxy.Config{BindAddress: o.bindAddress().String()}}}
	default:
		config.Providers = []providerconfig.Entry{{Name: "service", Service: &service.Config{}}}
	}

	if o.CloudProvider != "" {
		entry := providerconfig.Entry{Name: o.CloudProvider, Cloud: &cloud.Config{Name: o.CloudProvider, ConfigFile: o.CloudConfig}}
		if errs := entry.Cloud.Validate(nil); len(errs) > 0 {
			return nil, fmt.Errorf("--cloud-provider %s: %s", o.CloudProvider, errs[0].Detail)
		}
		config.Providers = append(config.Providers, entry)
		config.Default = cmp.Or(config.Default, entry.Name)
	} else if o.CloudConfig != "" {
		return nil, errors.New("--cloud-provider must be given with --cloud-config")
	}

	var errs []error
	for _, err := range config.Validate(!o.Standalone) {
		errs = append(errs, fmt.Errorf("--provider-config %s: %w", o.ProviderConfig, err))
	}
	if o.handlesServices() {
		errs = append(errs, o.checkProviderForServices(config))
	}
	return config, errors.Join(errs...)
}

// checkProviderForServices refuses a default provider that would refuse every Service.
func (o *Options) checkProviderForServices(config *providerconfig.Configuration) error {
	if config.Default == "" && len(config.Providers) > 1 {
		return fmt.Errorf("--provider-config %s must name a default, which is the provider for Services", o.ProviderConfig)
	}
	const problem = "--load-balancer-class and --handle-unclassed-services need a provider that can serve Services, but the default provider"
	for _, entry := range config.Providers {
		switch {
		case config.Default != "" && entry.Name != config.Default:
		case entry.Service != nil:
			return fmt.Errorf("%s, %s, gives no external address; make another the default, with --cloud-provider or --provider-config", problem, entry.Name)
		case !ptr.Deref(entry.Allow.NodeSelector, true):
			return fmt.Errorf("%s, %s, has allow.nodeSelector: false, and a Service's backends are Nodes", problem, entry.Name)
		}
	}
	return nil
}

func (o *Options) handlesServices() bool {
	return o.LoadBalancerClass != "" || o.HandleUnclassedServices
}

func (s *Server) openProviders(context.Context) error {
	if !s.servesBindings() {
		s.providers = &providerconfig.Set{}
		return nil
	}
	config, err := s.options.providerConfiguration()
	if err != nil {
		return err
	}
	env := providerconfig.Environment{ClusterName: s.clusterName, BalancerCAFile: s.caFile(pki.Balancer), ReplicaCredentialFile: s.replicaCredential()}
	if s.host != nil {
		env.Host = s.host.config
	}
	if s.providers, err = providerconfig.Open(config, env); err != nil {
		return err
	}
	s.onClose(s.providers.Close)
	maps.Copy(s.providers.ByName, s.options.ExtraProviders)
	return nil
}

// stopEmbeddedBalancers is for a replica that another has replaced as leader. Nothing
// would update or delete the balancers in this process, and the successor makes its own.
func (s *Server) stopEmbeddedBalancers(ctx context.Context) {
	for _, p := range s.providers.ByName {
		if embedded, ok := p.Provider.(*proxy.Provider); ok {
			refs, _ := embedded.List(ctx) // Neither call can fail.
			for _, ref := range refs {
				klog.FromContext(ctx).Info("Stopping a proxy balancer, since another replica leads", "binding", klog.KRef(ref.Namespace, ref.Name))
				_ = embedded.Delete(ctx, provider.Balancer{Ref: ref})
			}
		}
	}
}
