package lbwrites

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// WarningsForProvider names the settings of a valid LBProvider that will have no effect, or that will move balancers.
func (p *Providers) WarningsForProvider(ctx context.Context, provider *peering.LBProvider) []string {
	ctx, cancel := context.WithTimeout(ctx, warningTimeout)
	defer cancel()
	written := &v1alpha1.LBProvider{}
	stored, err := p.list(ctx)
	if err == nil {
		err = scheme.Scheme.Convert(provider, written, nil)
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot compare an LBProvider with the others", "provider", provider.Name)
		return nil
	}
	moves := p.firstPoolWarnings(ctx, written, named(stored, written.Name))
	others := slices.DeleteFunc(stored, func(other *v1alpha1.LBProvider) bool { return other.Name == written.Name })
	return append(p.ineffective(written, append(others, written)), moves...)
}

// ineffective compares a provider with all the LBProviders, of which it is one.
func (p *Providers) ineffective(provider *v1alpha1.LBProvider, all []*v1alpha1.LBProvider) (warnings []string) {
	warn := func(format string, args ...any) { warnings = append(warnings, fmt.Sprintf(format, args...)) }
	if p.Opened[provider.Name] != nil {
		warn("the server's configuration also has a provider named %s, and this spec has no effect for as long as it does", provider.Name)
		return warnings
	}
	switch winner := p.File.DefaultProvider(all); {
	case !provider.Spec.Default || winner == provider.Name:
	case winner == p.File.Default:
		warn("spec.default has no effect: the server's configuration names %s as the default", winner)
	default:
		warn("spec.default has no effect: the older LBProvider %s has it too", winner)
	}
	if provider.Spec.Announce != "" && len(provider.Spec.Addresses) == 0 {
		warn("spec.announce has no effect without spec.addresses: only the addresses of a pool are announced")
	}
	switch class := provider.Spec.LoadBalancerClass; {
	case class == "":
	case p.standalone():
		warn("spec.loadBalancerClass has no effect: a standalone server has no Services")
	case p.File.ProvidersByClass(all)[class] != provider.Name:
		warn("spec.loadBalancerClass has no effect: the older LBProvider %s has the class %s too", p.File.ProvidersByClass(all)[class], class)
	case !ptr.Deref(provider.Spec.Allow.NodeSelector, true):
		warn("every Service of the class %s will be refused: its backends are Nodes, and spec.allow.nodeSelector is false", class)
	}
	return warnings
}
