package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// DefaultProvider returns the provider of a new binding that names none, or "" if it must name one.
// That is the default that the configuration names, or else the oldest of the LBProviders that have
// spec.default, or else the configuration's only provider.
func (c *Configuration) DefaultProvider(objects []*v1alpha1.LBProvider) string {
	if c.Default != "" {
		return c.Default
	}
	for _, object := range c.claimants(objects) {
		if object.Spec.Default || isMirror(object) && object.Status.Default {
			return object.Name
		}
	}
	if len(c.Providers) == 1 {
		return c.Providers[0].Name
	}
	return ""
}

// CheckDefaultForServices returns an error if there is no default provider, or if it is one of the
// configuration that would refuse every Service.
func (c *Configuration) CheckDefaultForServices(objects []*v1alpha1.LBProvider) error {
	name := c.DefaultProvider(objects)
	if name == "" {
		return errors.New("there is no default provider")
	}
	for _, entry := range c.Providers {
		switch {
		case entry.Name != name:
		case entry.OnlyPublishes():
			return fmt.Errorf("the default provider, %s, gives no external address", name)
		case !ptr.Deref(entry.Allow.NodeSelector, true):
			return fmt.Errorf("the default provider, %s, has allow.nodeSelector: false, and a Service's backends are Nodes", name)
		}
	}
	return nil
}

// ProvidersByClass returns, for each loadBalancerClass, the oldest of the LBProviders that have it.
func (c *Configuration) ProvidersByClass(objects []*v1alpha1.LBProvider) map[string]string {
	byClass := map[string]string{}
	for _, object := range c.claimants(objects) {
		if class := object.Spec.LoadBalancerClass; class != "" && byClass[class] == "" {
			byClass[class] = object.Name
		}
	}
	return byClass
}

// claimants returns the LBProviders that can be the default or have a class, oldest first. It leaves out
// those whose name the configuration has taken, those that are being deleted, and mirrors with no hosts.
// A mirror with hosts counts once its provider has left the file, because it is about to become a real LBProvider.
func (c *Configuration) claimants(objects []*v1alpha1.LBProvider) []*v1alpha1.LBProvider {
	objects = slices.DeleteFunc(slices.Clone(objects), func(object *v1alpha1.LBProvider) bool {
		return isMirror(object) && len(object.Status.Hosts) == 0 || object.DeletionTimestamp != nil ||
			slices.ContainsFunc(c.Providers, func(e Entry) bool { return e.Name == object.Name })
	})
	slices.SortFunc(objects, OldestFirst)
	return objects
}

// OldestFirst orders LBProviders by who has the better right to a default, a class or an address.
func OldestFirst(a, b *v1alpha1.LBProvider) int {
	// Creation times are in whole seconds, so the name breaks ties.
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
}

func isMirror(object *v1alpha1.LBProvider) bool {
	_, ok := object.Labels[v1alpha1.LabelMirror]
	return ok
}
