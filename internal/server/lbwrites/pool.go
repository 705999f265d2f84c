package lbwrites

import (
	"context"
	"fmt"
	"slices"
	"sync"

	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// checkAddresses makes the checks of a pool that need nothing from its hosts.
func (p *Providers) checkAddresses(ctx context.Context, object *v1alpha1.LBProvider, binding *peering.LBBinding, spec *v1alpha1.LBBindingSpec) error {
	ranges, has := cidr.SetOf(object.Spec.Addresses), convert.Addresses(binding.Status.Addresses)
	if _, err := pool.FamiliesToFill(spec, ranges, has); err != nil {
		return err
	}
	listBindings := sync.OnceValues(func() ([]peering.LBBinding, error) { return p.bindingsOf(ctx, object.Name) })
	for _, address := range convert.Addresses(spec.Addresses) {
		if !ranges.Contains(address) || slices.Contains(has, address) {
			continue
		}
		others, err := listBindings()
		if err != nil {
			return err
		}
		if slices.ContainsFunc(others, func(other peering.LBBinding) bool {
			return other.Namespace != binding.Namespace && slices.Contains(other.Status.Addresses, address.String())
		}) {
			return pool.InOtherNamespace(address)
		}
	}
	if status := object.Status.Pool; status != nil && status.Free == 0 && object.Status.ObservedGeneration == object.Generation &&
		len(spec.Addresses) == 0 && len(has) == 0 {
		return &provider.RefusedError{Reason: v1alpha1.ReasonPoolExhausted, Message: "the pool of the provider " + object.Name + " has no free address"}
	}
	return nil
}

// firstPoolWarnings tells of the balancers that a provider's first pool takes off its hosts' own addresses.
func (p *Providers) firstPoolWarnings(ctx context.Context, written, stored *v1alpha1.LBProvider) []string {
	if stored == nil || len(stored.Spec.Addresses) > 0 || len(written.Spec.Addresses) == 0 || p.Opened[written.Name] != nil {
		return nil
	}
	bindings, err := p.bindingsOf(ctx, written.Name)
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot tell which balancers a first pool will move", "provider", written.Name)
		return nil
	}
	moving := slices.DeleteFunc(bindings, func(b peering.LBBinding) bool {
		return b.Status.AppliedSpec == nil || len(b.Spec.Addresses)+len(b.Status.Addresses) > 0
	})
	if len(moving) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("spec.addresses: %d of this provider's bindings, such as %s/%s, will move from the hosts' own addresses to "+
		"the pool's, and their clients must follow", len(moving), moving[0].Namespace, moving[0].Name)}
}

func (p *Providers) bindingsOf(ctx context.Context, provider string) ([]peering.LBBinding, error) {
	list, err := p.Bindings.List(request.WithNamespace(ctx, metav1.NamespaceAll),
		&metainternalversion.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.provider", provider)})
	if err != nil {
		return nil, err
	}
	return list.(*peering.LBBindingList).Items, nil
}
