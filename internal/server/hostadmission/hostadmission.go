// Package hostadmission applies the host cluster's webhooks, admission policies
// and resource quotas to writes. The kube-apiserver applies none of them to
// requests that it forwards to an aggregated server.
package hostadmission

import (
	"io"

	"k8s.io/apiserver/pkg/admission"
	mutatingpolicy "k8s.io/apiserver/pkg/admission/plugin/policy/mutating"
	validatingpolicy "k8s.io/apiserver/pkg/admission/plugin/policy/validating"
	"k8s.io/apiserver/pkg/admission/plugin/resourcequota"
	genericapiserver "k8s.io/apiserver/pkg/server"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
)

// Register adds the quota plugin and the exemptions to k8s.io/apiserver's defaults.
func Register(options *genericoptions.AdmissionOptions) {
	options.Plugins.Register(resourcequota.PluginName, func(io.Reader) (admission.Interface, error) { return newQuotaPlugin(), nil })
	// It comes last, so that a write which another plugin refuses uses no quota.
	options.RecommendedPluginOrder = append(options.RecommendedPluginOrder, resourcequota.PluginName)
	options.Decorators = append(options.Decorators, admission.DecoratorFunc(func(plugin admission.Interface, name string) admission.Interface {
		return exempting{Interface: plugin, name: name}
	}))
}

// Connect gives the plugins their clients for the host cluster. k8s.io/apiserver's own
// clients would limit writes to 5 a second.
func Connect(options *genericoptions.RecommendedOptions, client kubernetes.Interface, dynamicClient dynamic.Interface) {
	options.ExtraAdmissionInitializers = func(config *genericapiserver.RecommendedConfig) ([]admission.PluginInitializer, error) {
		return []admission.PluginInitializer{initializer{client, dynamicClient, config.SharedInformerFactory}}, nil
	}
}

// initializer runs after k8s.io/apiserver's, and replaces what that one has set.
type initializer struct {
	client        kubernetes.Interface
	dynamicClient dynamic.Interface
	informers     informers.SharedInformerFactory
}

type policyPlugin interface {
	SetExternalKubeInformerFactory(informers.SharedInformerFactory)
	SetDynamicClient(dynamic.Interface)
}

func (i initializer) Initialize(plugin admission.Interface) {
	switch plugin := plugin.(type) {
	case *quotaPlugin:
		plugin.client = i.client
	case *validatingpolicy.Plugin:
		i.initializePolicies(plugin)
	case *mutatingpolicy.Plugin:
		i.initializePolicies(plugin)
	}
}

func (i initializer) initializePolicies(plugin policyPlugin) {
	plugin.SetExternalKubeInformerFactory(&paramInformers{SharedInformerFactory: i.informers, client: i.dynamicClient})
	plugin.SetDynamicClient(i.dynamicClient)
}
