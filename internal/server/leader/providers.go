package leader

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/lbprovider"
	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// providersInUse lists the bindings, because the elector also asks before a term has its informers.
func (l *leader) providersInUse(ctx context.Context) (election.ProviderUse, error) {
	use := election.ProviderUse{Named: sets.New[string](), Applied: sets.New[string]()}
	bindings, err := l.Client.PeeringV1alpha1().LBBindings(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return use, err
	}
	for _, binding := range bindings.Items {
		use.Named.Insert(binding.Spec.Provider)
		if binding.Status.AppliedSpec != nil {
			use.Applied.Insert(binding.Spec.Provider)
		}
	}
	use.Objects, use.Joined, err = l.lbProviderNames(ctx)
	return use, err
}

// lbProviderNames returns the LBProviders that are no mirrors, and those among them that have a host.
func (l *leader) lbProviderNames(ctx context.Context) (objects, joined sets.Set[string], _ error) {
	client := l.Client.PeeringV1alpha1()
	providers, err := client.LBProviders().List(ctx, metav1.ListOptions{LabelSelector: "!" + v1alpha1.LabelMirror})
	if err != nil {
		return nil, nil, err
	}
	hosts, err := client.PeerEndpoints(options.SystemNamespace).List(ctx, metav1.ListOptions{LabelSelector: v1alpha1.LabelRole + "=" + v1alpha1.RoleBalancer})
	if err != nil {
		return nil, nil, err
	}
	objects, joined = sets.New[string](), sets.New[string]()
	for _, provider := range providers.Items {
		objects.Insert(provider.Name)
	}
	for _, host := range hosts.Items {
		joined.Insert(host.Labels[v1alpha1.LabelProvider])
	}
	return objects, joined.Intersection(objects), nil
}

func (l *loops) lbProviderConfig() lbprovider.Config {
	peering := l.informers.Peering().V1alpha1()
	config := lbprovider.Config{
		Client: l.Client, Objects: peering.LBProviders(), Peers: peering.PeerEndpoints(), Bindings: peering.LBBindings(),
		HostNamespace: options.SystemNamespace, File: l.Config.ProviderConfigs, Providers: l.Providers, Events: l.events,
		ConfiguredAnywhere: l.elector.ConfiguredProviders, Metrics: l.providerMetrics,
		// A provider that has lost its hosts may be in another replica's file.
		Changed: l.term.BindingsChanged,
	}
	if l.hostInformers != nil {
		config.Namespaces = l.hostInformers.Core().V1().Namespaces()
	}
	return config
}

// reportProviderUse tells the elector of the changes after which another replica might serve more
// bindings. Updates are not among them, because spec.provider cannot change.
func (l *loops) reportProviderUse() error {
	if !l.Config.ServesBindings() {
		return nil
	}
	// lacking is set once a binding has named a provider that this replica lacks. The informer
	// calls one handler at a time.
	lacking := false
	report := func(object any) {
		if binding, ok := object.(*v1alpha1.LBBinding); ok && l.Providers.ByName[binding.Spec.Provider] == nil {
			lacking = true
		}
		if lacking {
			l.term.BindingsChanged()
		}
	}
	_, err := l.informers.Peering().V1alpha1().LBBindings().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: report, DeleteFunc: report})
	return err
}
