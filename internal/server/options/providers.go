package options

import (
	"cmp"
	"errors"
	"fmt"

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
		errs = append(errs, checkProviderForServices(config))
	}
	return config, errors.Join(errs...)
}

// checkProviderForServices refuses a named default that would refuse every Service. If the
// configuration names none, an LBProvider can become the default while the server runs.
func checkProviderForServices(config *providerconfig.Configuration) error {
	if err := config.CheckDefaultForServices(nil); err != nil && config.Default != "" {
		return fmt.Errorf("--load-balancer-class and --handle-unclassed-services need a provider that can serve Services, but %w; "+
			"name another default in --provider-config, or name none and give an LBProvider default: true", err)
	}
	return nil
}
