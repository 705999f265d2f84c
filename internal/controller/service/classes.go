package service

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// scope says which Services this server handles at one moment, and with which provider.
type scope struct {
	// class and unclassed are the flags. Their Services get the default provider.
	class     string
	unclassed bool
	// noDefault says why the default provider cannot serve a Service, or is nil.
	noDefault error
	// byClass has the LBProvider of each class. It wins over the flag.
	byClass map[string]string
	// defaultProvider is empty if there is none.
	defaultProvider string
	// file has the providers of the server's configuration.
	file []providerconfig.Entry
	// objects names the LBProviders that are no mirrors, and pooled those in use that have a pool.
	objects, pooled sets.Set[string]
}

func (c *Config) scopeWith(providers []*v1alpha1.LBProvider) scope {
	s := scope{
		class: c.Class, unclassed: c.Unclassed, noDefault: c.File.CheckDefaultForServices(providers),
		byClass: c.File.ProvidersByClass(providers), defaultProvider: c.File.DefaultProvider(providers),
		file: c.File.Providers, objects: sets.New[string](), pooled: sets.New[string](),
	}
	for _, provider := range providers {
		if !metav1.HasLabel(provider.ObjectMeta, v1alpha1.LabelMirror) {
			s.objects.Insert(provider.Name)
		}
		if len(provider.Spec.Addresses) > 0 {
			s.pooled.Insert(provider.Name)
		}
	}
	for _, entry := range s.file {
		// The file wins a name.
		s.pooled.Delete(entry.Name)
	}
	return s
}

// liveScope asks the API server. It comes before a step that cannot be taken back, since the
// cache can lack an LBProvider that was applied just before the Service.
func (c *Config) liveScope(ctx context.Context) (scope, error) {
	list, err := c.Client.PeeringV1alpha1().LBProviders().List(ctx, metav1.ListOptions{})
	if err != nil {
		return scope{}, err
	}
	var providers []*v1alpha1.LBProvider
	for i := range list.Items {
		providers = append(providers, &list.Items[i])
	}
	return c.scopeWith(providers), nil
}

// handles reports whether a Service that has no binding is to get one. An annotation
// has no say in that: another controller may own the class, or the Services that have none.
func (s scope) handles(service *corev1.Service) bool {
	if class := classOf(service); class != "" {
		return class == s.class || s.byClass[class] != ""
	}
	return s.unclassed
}

// keeps reports whether a Service keeps its binding although its class is no longer handled. No other
// controller can take over a balancer on an LBProvider's hosts, so handing it over would abandon it.
func (s scope) keeps(service *corev1.Service, binding *v1alpha1.LBBinding) bool {
	return classOf(service) != "" && s.objects.Has(binding.Spec.Provider)
}

// providerFor returns the provider for a Service's new binding. It is empty for the default, which the API server fills in.
func (s scope) providerFor(service *corev1.Service) (string, error) {
	if name := chosenProvider(service); name != "" {
		// A binding's provider cannot change, so one with a mistyped name would stay stuck.
		if err := s.checkProvider(name); err != nil {
			return "", fmt.Errorf("annotation %s: %w", v1alpha1.AnnotationProvider, err)
		}
		return name, nil
	}
	if name := s.byClass[classOf(service)]; name != "" {
		return name, nil
	}
	if s.noDefault != nil {
		return "", fmt.Errorf("%w; create an LBProvider with default: true, or with the Service's loadBalancerClass", s.noDefault)
	}
	return "", nil
}

// checkProvider returns an error unless there is a provider of this name, of a kind that can serve Services.
func (s scope) checkProvider(name string) error {
	switch i := slices.IndexFunc(s.file, func(e providerconfig.Entry) bool { return e.Name == name }); {
	case i >= 0 && s.file[i].OnlyPublishes():
		return fmt.Errorf("the provider %s gives no external address", name)
	case i >= 0 && name != s.defaultProvider && !ptr.Deref(s.file[i].Allow.NodeSelector, false):
		// In the first release a Service could reach only the default, so the file's others may have no allow list.
		return fmt.Errorf("the provider %s is open to Services only if the server's configuration gives it allow.nodeSelector: true", name)
	case i < 0 && !s.objects.Has(name):
		return fmt.Errorf("there is no provider named %.64q; kubectl get lbproviders lists them", name)
	}
	return nil
}

// providerWarnings says that a Service's class or annotation no longer leads to the provider of its binding.
func (s scope) providerWarnings(service *corev1.Service, binding *v1alpha1.LBBinding) []event {
	class, provider, chosen := classOf(service), binding.Spec.Provider, chosenProvider(service)
	warn := func(reason, format string, args ...any) []event {
		return []event{{corev1.EventTypeWarning, reason, fmt.Sprintf(format, args...)}}
	}
	stays := fmt.Sprintf("The load balancer stays with %s; to move it, which changes its address, delete LBBinding %s", provider, binding.Name)
	switch owner := s.byClass[class]; {
	case !s.handles(service):
		return warn(eventClassChanged, "No provider has the class %s any more. The load balancer stays with the provider %s; to remove it, delete LBBinding %s",
			class, provider, binding.Name)
	case chosen == provider:
	case chosen != "":
		return warn(eventProviderChanged, "The annotation %s now names %.64q. %s", v1alpha1.AnnotationProvider, chosen, stays)
	case metav1.HasAnnotation(binding.ObjectMeta, v1alpha1.AnnotationProvider) && cmp.Or(owner, s.defaultProvider) != provider:
		return warn(eventProviderChanged, "The annotation %s is gone. %s", v1alpha1.AnnotationProvider, stays)
	case owner != "" && owner != provider:
		return warn(eventClassChanged, "The class %s now belongs to the provider %s. %s", class, owner, stays)
	}
	return nil
}
