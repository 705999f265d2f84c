package election

import (
	"context"
	"strconv"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
)

// ProviderUse says which providers the bindings use.
type ProviderUse struct {
	// Named are those that any binding names. Applied are those among them that have accepted a
	// binding, which shows that some replica has had them.
	Named, Applied sets.Set[string]
	// Objects are the LBProviders that are no mirrors, which every replica has but those of the first release.
	// Joined are those among them that have a host. The others are no match for a provider in a rival's file.
	Objects, Joined sets.Set[string]
}

// rival is another candidate of the same rank.
type rival struct {
	// providers is nil for a replica of the first release, which does not publish them.
	providers sets.Set[string]
}

// providersKey is where the candidate with this lease publishes its providers. As with addressKey,
// the candidate's own key cannot carry them.
func (e *Elector) providersKey(lease clientv3.LeaseID) string {
	return e.Prefix + "/providers/" + strconv.FormatInt(int64(lease), 16)
}

// BindingsChanged makes a leader look again at which providers the bindings use.
func (t *Term) BindingsChanged() {
	select {
	case t.bindingsChanged <- struct{}{}:
	default:
	}
}

// missingProvider returns a provider for which this replica should give way to a rival, or "".
// It reads the bindings only if the replicas' providers may differ.
func (e *Elector) missingProvider(ctx context.Context, rivals []rival) (string, error) {
	own := sets.New(e.Providers...)
	var use *ProviderUse
	for _, r := range rivals {
		if e.ProvidersInUse == nil || r.providers != nil && own.IsSuperset(r.providers) {
			continue
		}
		if use == nil {
			read, err := e.ProvidersInUse(ctx)
			if err != nil {
				klog.FromContext(ctx).V(2).Info("Cannot tell whether another replica has a provider that a binding needs", "err", err)
				return "", err
			}
			use = &read
		}
		if gained := r.gainOver(own, *use); gained.Len() > 0 {
			return sets.List(gained)[0], nil
		}
	}
	return "", nil
}

// gainOver returns the providers in use that would come into service if r led in place of a replica
// that has own. It is empty if any would go out of service, or the two would hand over for ever.
func (r rival) gainOver(own sets.Set[string], use ProviderUse) sets.Set[string] {
	if r.providers == nil {
		// It may have the provider that accepted a binding. It never gives way, so this cannot repeat.
		if !own.IsSuperset(use.Named.Intersection(use.Joined)) {
			return nil
		}
		return use.Applied.Difference(own).Difference(use.Objects)
	}
	fromFiles := use.Named.Difference(use.Joined)
	if !r.providers.IsSuperset(fromFiles.Intersection(own)) {
		return nil
	}
	return fromFiles.Intersection(r.providers).Difference(own)
}

// ConfiguredProviders returns the providers that any running replica has in its own configuration.
func (e *Elector) ConfiguredProviders(ctx context.Context) (sets.Set[string], error) {
	list, err := e.Client.Get(ctx, e.Prefix+"/providers/", clientv3.WithPrefix())
	if err != nil {
		return nil, err
	}
	names := sets.New[string]()
	for _, kv := range list.Kvs {
		names.Insert(strings.Fields(string(kv.Value))...)
	}
	return names, nil
}
