package plugin

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// completionTimeout keeps an unreachable server from hanging the user's shell.
const completionTimeout = 5 * time.Second

func completeBindings(connect connector) cobra.CompletionFunc {
	return firstArgument(completeFromServer(connect, func(ctx context.Context, e *env) (names []string, err error) {
		bindings, err := e.client.LBBindings(e.namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		for i := range bindings.Items {
			names = append(names, bindings.Items[i].Name)
		}
		return names, nil
	}))
}

// completePeers offers the peers whose spec.drain has the given value.
func completePeers(connect connector, drain bool) cobra.CompletionFunc {
	return firstArgument(completeFromServer(connect, func(ctx context.Context, e *env) (names []string, err error) {
		peers, err := e.client.PeerEndpoints(e.namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		for i := range peers.Items {
			if peers.Items[i].Spec.Drain == drain {
				names = append(names, peers.Items[i].Name)
			}
		}
		return names, nil
	}))
}

// completeMachines offers the machines that have the role of --role.
func completeMachines(connect connector, role *string) cobra.CompletionFunc {
	return firstArgument(completeFromServer(connect, func(ctx context.Context, e *env) (names []string, err error) {
		if *role == string(v1alpha1.CredentialRoleReplica) {
			return e.readReplicas(ctx).names(), nil
		}
		if *role == string(v1alpha1.CredentialRoleBalancer) {
			e.namespace = systemNamespace
		}
		for machine := range e.listMachines(ctx, e.namespace) {
			if string(machine.Role) == *role {
				names = append(names, machine.Name)
			}
		}
		return names, nil
	}))
}

func completeProviders(connect connector) cobra.CompletionFunc {
	return completeFromServer(connect, func(ctx context.Context, e *env) (names []string, err error) {
		providers, err := e.client.LBProviders().List(ctx, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		for i := range providers.Items {
			// Of the providers in the server's configuration, only a remote one can move to joined hosts.
			if kind := providers.Items[i].Labels[v1alpha1.LabelMirror]; kind == "" || kind == "remote" {
				names = append(names, providers.Items[i].Name)
			}
		}
		return names, nil
	})
}

// completeNamespaces offers the namespaces that have peers, because a standalone server has no
// Namespace objects to list.
func completeNamespaces(connect connector) cobra.CompletionFunc {
	return completeFromServer(connect, func(ctx context.Context, e *env) ([]string, error) {
		peers, err := e.client.PeerEndpoints(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
		if err != nil {
			return nil, err
		}
		return slices.Collect(maps.Keys(byNamespace(peers.Items))), nil
	})
}

func completeContexts(loader func() clientcmd.ClientConfig) cobra.CompletionFunc {
	return completeNames(func(context.Context) ([]string, error) {
		config, err := loader().RawConfig()
		return slices.Collect(maps.Keys(config.Contexts)), err
	})
}

func completeFromServer(connect connector, list func(context.Context, *env) ([]string, error)) cobra.CompletionFunc {
	return completeNames(func(ctx context.Context) ([]string, error) {
		e, err := connect()
		if err != nil {
			return nil, err
		}
		return list(ctx, e)
	})
}

// completeNames offers the listed names that start with what was typed and are safe to print.
func completeNames(list func(context.Context) ([]string, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, prefix string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		names, err := list(ctx)
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		names = slices.DeleteFunc(names, func(name string) bool {
			return !strings.HasPrefix(name, prefix) || printable(name) != name
		})
		slices.Sort(names)
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func firstArgument(complete cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return complete(cmd, args, prefix)
	}
}

func byNamespace(peers []v1alpha1.PeerEndpoint) map[string][]*v1alpha1.PeerEndpoint {
	groups := map[string][]*v1alpha1.PeerEndpoint{}
	for i := range peers {
		groups[peers[i].Namespace] = append(groups[peers[i].Namespace], &peers[i])
	}
	return groups
}
