//go:build e2e

package join_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// edgePort is where the binding web listens.
const edgePort = 8000

// edge is a site with the provider edge, for tests of its balancer hosts.
type edge struct{ *site }

func (e edge) inviteHosts(t *testing.T, provider string) string {
	t.Helper()
	return e.Invite(t, "balancer", "--provider", provider, "--uses", "5")
}

// addPeer declares a peer for the binding web.
func (e edge) addPeer(t *testing.T, name string) {
	t.Helper()
	_, err := e.Peering.PeerEndpoints(namespace).Create(t.Context(), framework.StartBackend(t, name, framework.NewAddress(t)).Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
}

func (e edge) bind(t *testing.T, name string, port int32) {
	t.Helper()
	binding := framework.NewBinding(name, "web")
	binding.Spec.Provider, binding.Spec.Ports[0].Port, binding.Spec.DrainTimeoutSeconds = "edge", port, new(int32(600))
	_, err := e.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
}

func (e edge) isGone(t *testing.T, binding string) error {
	if _, err := e.Peering.LBBindings(namespace).Get(t.Context(), binding, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return fmt.Errorf("reading the binding %s gives the error %w", binding, err)
	}
	return nil
}

// servesAt checks that the binding web is Ready and not Degraded, with exactly these addresses.
func (e edge) servesAt(t *testing.T, want ...string) error {
	binding, err := e.Peering.LBBindings(namespace).Get(t.Context(), "web", metav1.GetOptions{})
	if err != nil {
		return err
	}
	var got []string
	for _, ingress := range binding.Status.Ingress {
		got = append(got, ingress.IP)
	}
	if conditions := binding.Status.Conditions; !slices.Equal(got, want) ||
		!meta.IsStatusConditionTrue(conditions, v1alpha1.ConditionReady) || meta.IsStatusConditionTrue(conditions, v1alpha1.ConditionDegraded) {
		return fmt.Errorf("the binding is at %q, want %q, and has the conditions %+v", got, want, conditions)
	}
	return nil
}

func (e edge) isServedBy(t *testing.T, hosts ...*framework.Machine) error {
	var addresses []string
	for _, h := range hosts {
		addresses = append(addresses, h.Host.Address)
	}
	return e.servesAt(t, addresses...)
}

func (e edge) awaitServedBy(t *testing.T, hosts ...*framework.Machine) {
	t.Helper()
	framework.Eventually(t, "the binding's status", func() error { return e.isServedBy(t, hosts...) })
}

// awaitHosts waits until the LBProvider lists exactly these hosts, each as NAME=READY.
func (e edge) awaitHosts(t *testing.T, want string) {
	t.Helper()
	framework.Eventually(t, "the provider's hosts", func() error {
		provider, err := e.Peering.LBProviders().Get(t.Context(), "edge", metav1.GetOptions{})
		if err != nil {
			return err
		}
		var got []string
		for _, h := range provider.Status.Hosts {
			got = append(got, fmt.Sprint(h.Name, "=", h.Ready))
		}
		if strings.Join(got, " ") != want {
			return fmt.Errorf("they are %+v, want %s", provider.Status.Hosts, want)
		}
		return nil
	})
}

// startClients sends requests to each address in the binding's status in turn, as clients that follow it would.
func (e edge) startClients(t *testing.T) *framework.Load {
	var turn atomic.Int64
	return framework.StartLoad(t, 20, func(ctx context.Context) (string, error) {
		binding, err := e.Peering.LBBindings(namespace).Get(ctx, "web", metav1.GetOptions{})
		if err != nil || len(binding.Status.Ingress) == 0 {
			return "", fmt.Errorf("the binding has no address, with the error %w", err)
		}
		ingress := binding.Status.Ingress[int(turn.Add(1))%len(binding.Status.Ingress)]
		return framework.Get(nil, "http://"+framework.HostPort(ingress.IP, edgePort))
	})
}

func (e edge) awaitTraffic(t *testing.T, host *framework.Machine, peers ...string) {
	t.Helper()
	host.Await(t, "traffic through "+host.Name, func() error { return framework.Reaches(host.URL(edgePort), peers...) })
}
