package leader

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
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
	return use, nil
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
