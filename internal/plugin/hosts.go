package plugin

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// systemNamespace has the Invitations, Credentials and PeerEndpoints of balancer hosts and replicas.
const systemNamespace = "peer-system"

// useSystemNamespace overrides the kubeconfig's namespace, but does not ignore a --namespace.
func (e *env) useSystemNamespace(cmd *cobra.Command) error {
	if cmd.Flags().Changed("namespace") && e.namespace != systemNamespace {
		return fmt.Errorf("balancer hosts and replicas are in the namespace %s; leave out --namespace", systemNamespace)
	}
	e.namespace = systemNamespace
	return nil
}

// readProviders gives each view the hosts and the pool of its provider. It goes without if it cannot
// read them, as with an older server or its roles: the binding's conditions name a failing host too.
func (e *env) readProviders(ctx context.Context, views []bindingView) {
	if len(views) == 0 {
		return
	}
	providers, err := e.client.LBProviders().List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	statuses := map[string]v1alpha1.LBProviderStatus{}
	for i := range providers.Items {
		statuses[providers.Items[i].Name] = providers.Items[i].Status
	}
	for i := range views {
		views[i].provider = statuses[views[i].binding.Spec.Provider]
	}
}

// hintAtHost adds to the error for a peer that was not found, if a balancer host has that name.
func (e *env) hintAtHost(ctx context.Context, name string, err error) error {
	if !apierrors.IsNotFound(err) {
		return err
	}
	host, hostErr := e.client.PeerEndpoints(systemNamespace).Get(ctx, name, metav1.GetOptions{})
	if hostErr != nil || host.Labels[v1alpha1.LabelRole] != v1alpha1.RoleBalancer {
		return err
	}
	return fmt.Errorf("%w; for the balancer host %s, add -n %s", err, name, systemNamespace)
}
