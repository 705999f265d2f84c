package service

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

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
	// objects names the LBProviders that are no mirrors.
	objects sets.Set[string]
}

func (c *Config) scopeWith(providers []*v1alpha1.LBProvider) scope {
	s := scope{
		class: c.Class, unclassed: c.Unclassed, noDefault: c.File.CheckDefaultForServices(providers),
		byClass: c.File.ProvidersByClass(providers), objects: sets.New[string](),
	}
	for _, provider := range providers {
		if !metav1.HasLabel(provider.ObjectMeta, v1alpha1.LabelMirror) {
			s.objects.Insert(provider.Name)
		}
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

// handles reports whether a Service that has no binding is to get one.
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
	if name := s.byClass[classOf(service)]; name != "" {
		return name, nil
	}
	return "", s.noDefault
}

// classWarning says that a Service's class has left the provider of its binding, or is empty.
func (s scope) classWarning(service *corev1.Service, binding *v1alpha1.LBBinding) string {
	class, provider := classOf(service), binding.Spec.Provider
	switch owner := s.byClass[class]; {
	case !s.handles(service):
		return fmt.Sprintf("No provider has the class %s any more. The load balancer stays with the provider %s; to remove it, delete LBBinding %s",
			class, provider, binding.Name)
	case owner != "" && owner != provider:
		return fmt.Sprintf("The class %s now belongs to the provider %s. The load balancer stays with %s; to move it, which changes its address, delete LBBinding %s",
			class, owner, provider, binding.Name)
	}
	return ""
}
