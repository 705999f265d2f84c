//go:build e2e

package fault

import (
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func list(ctx context.Context, replica *framework.Server) ([]v1alpha1.PeerEndpoint, []v1alpha1.LBBinding, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	peers, err := replica.Direct.Peering.PeerEndpoints("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, nil, err
	}
	bindings, err := replica.Direct.Peering.LBBindings("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, nil, err
	}
	return peers.Items, bindings.Items, nil
}

// awaitConvergence waits until the agents and replicas are Ready, and each HAProxy runs exactly the balancers
// and backends that the bindings and peers describe.
func (c *cluster) awaitConvergence(t *testing.T) {
	t.Helper()
	framework.Eventually(t, "every balancer to equal its plan", func() error {
		peers, bindings, err := list(t.Context(), c.replicas[0])
		if err != nil {
			return err
		}
		targets := map[string][]string{}
		var agents, replicas int
		for _, peer := range peers {
			if !meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady) {
				if peer.Spec.Lease == nil {
					return fmt.Errorf("%s has the conditions %+v", peer.Name, peer.Status.Conditions)
				}
				continue
			}
			if peer.Labels["app"] == "web" && peer.Spec.Lease != nil {
				agents++
			}
			if peer.Labels[v1alpha1.LabelRole] == v1alpha1.RolePeerAPIServer {
				replicas++
			}
			targets[peer.Labels["app"]] = append(targets[peer.Labels["app"]], framework.HostPort(peer.Spec.Addresses[0], int(peer.Spec.Ports[0].Port)))
		}
		if agents != len(c.agents) || replicas != len(c.replicas) {
			return fmt.Errorf("%d agents and %d replicas are Ready", agents, replicas)
		}

		want := map[string][]string{}
		for _, b := range bindings {
			// The short-lived peers of the spare backend share its address and port, so they count as one
			// backend.
			planned := slices.Compact(slices.Sorted(slices.Values(targets[b.Spec.PeerSelector.MatchLabels["app"]])))
			if b.DeletionTimestamp != nil || !meta.IsStatusConditionTrue(b.Status.Conditions, v1alpha1.ConditionProgrammed) ||
				meta.IsStatusConditionTrue(b.Status.Conditions, v1alpha1.ConditionDegraded) || int(b.Status.Backends.Ready) != len(planned) {
				return fmt.Errorf("%s, deleted at %v, has the backends %+v and the conditions %+v", b.Name, b.DeletionTimestamp, b.Status.Backends, b.Status.Conditions)
			}
			want[fmt.Sprint(b.Status.LoadBalancerID, ":", b.Spec.Ports[0].Port)] = planned
		}
		for _, balancer := range c.balancers {
			got, err := running(t, balancer)
			if err != nil {
				return err
			}
			if diff := cmp.Diff(want, got); diff != "" {
				return fmt.Errorf("HAProxy at %s (-want +got):\n%s", balancer.Address, diff)
			}
		}
		return nil
	})
}

// running asks HAProxy itself for its listeners, and the servers to which each sends new connections.
func running(t *testing.T, balancer *framework.Balancer) (map[string][]string, error) {
	rows, err := csv.NewReader(strings.NewReader(balancer.HAProxy.Ask(t, "show stat"))).ReadAll()
	if err != nil || len(rows) == 0 {
		return nil, errors.Join(errors.New("no statistics from HAProxy"), err)
	}
	listeners := map[string][]string{}
	for _, row := range rows[1:] {
		column := func(name string) string { return row[slices.Index(rows[0], name)] }
		switch proxy := row[0]; {
		case column("svname") == "FRONTEND":
			listeners[proxy] = nil
		case column("addr") != "" && column("weight") != "0" && !strings.HasPrefix(column("status"), "MAINT"):
			listeners[proxy] = append(listeners[proxy], column("addr"))
			slices.Sort(listeners[proxy])
		}
	}
	return listeners, nil
}
