package options

import (
	"cmp"
	"errors"
	"fmt"

	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/service"
)

// providerConfiguration returns the providers of --provider-config, or else the default
// one for the mode, plus that of --cloud-provider.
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
	if o.LoadBalancerClass != "" || o.HandleUnclassedServices {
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
