//go:build e2e

package fault

import (
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"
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

// awaitConvergence waits until the agents and replicas are Ready, and each HAProxy
// runs the balancers that the objects call for and no others.
func (c *cluster) awaitConvergence(t *testing.T) {
	t.Helper()
	framework.Eventually(t, "every balancer to equal its plan", func() error {
		peers, bindings, err := list(t.Context(), c.replicas[0])
		if err != nil {
			return err
		}
		targets := map[string][]string{}
		var replicas int
		for _, peer := range peers {
			if !meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionReady) {
				continue
			}
			if peer.Labels[v1alpha1.LabelRole] == v1alpha1.RolePeerAPIServer {
				replicas++
			}
			targets[peer.Labels["app"]] = append(targets[peer.Labels["app"]], framework.HostPort(peer.Spec.Addresses[0], int(peer.Spec.Ports[0].Port)))
		}
		if len(targets["web"]) != len(c.agents) || replicas != len(c.replicas) {
			return fmt.Errorf("%d agents and %d replicas are Ready", len(targets["web"]), replicas)
		}

		want := map[string][]string{}
		for _, b := range bindings {
			planned := targets[b.Spec.PeerSelector.MatchLabels["app"]]
			if b.DeletionTimestamp != nil || !meta.IsStatusConditionTrue(b.Status.Conditions, v1alpha1.ConditionProgrammed) ||
				meta.IsStatusConditionTrue(b.Status.Conditions, v1alpha1.ConditionDegraded) || int(b.Status.Backends.Ready) != len(planned) {
				return fmt.Errorf("%s, deleted at %v, has the backends %+v and the conditions %+v", b.Name, b.DeletionTimestamp, b.Status.Backends, b.Status.Conditions)
			}
			want[fmt.Sprint(b.Status.LoadBalancerID, ":", b.Spec.Ports[0].Port)] = slices.Sorted(slices.Values(planned))
		}
		for _, balancer := range c.balancers {
			got, err := running(balancer)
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
func running(balancer *framework.Balancer) (map[string][]string, error) {
	conn, err := net.Dial("unix", filepath.Join(balancer.StateDir, "haproxy", "runtime.sock"))
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	if _, err := io.WriteString(conn, "show stat\n"); err != nil {
		return nil, err
	}
	rows, err := csv.NewReader(conn).ReadAll()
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

// usage is what the system holds when it is at rest.
type usage struct {
	// Goroutines and Descriptors are summed over the replicas, since any may lead.
	Goroutines, Descriptors, BalancerDescriptors int64
	EtcdKeys, EtcdLeases, EtcdBytes              int64
}

func (c *cluster) measure(t *testing.T) (u usage) {
	t.Helper()
	for _, replica := range c.replicas {
		u.Goroutines += int64(replica.Metric(t, "go_goroutines"))
		u.Descriptors += descriptors(t, replica.Process)
	}
	for _, balancer := range c.balancers {
		u.BalancerDescriptors += descriptors(t, balancer.Process)
	}
	framework.Eventually(t, "etcd's figures", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		keys, keysErr := c.store.Get(ctx, "/", clientv3.WithPrefix(), clientv3.WithCountOnly())
		leases, leasesErr := c.store.Leases(ctx)
		status, statusErr := c.store.Status(ctx, c.etcd.URLs()[0])
		if err := errors.Join(keysErr, leasesErr, statusErr); err != nil {
			return err
		}
		u.EtcdKeys, u.EtcdLeases, u.EtcdBytes = keys.Count, int64(len(leases.Leases)), status.DbSizeInUse
		return nil
	})
	return u
}

func descriptors(t *testing.T, process *framework.Process) int64 {
	t.Helper()
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", process.PID()))
	framework.Must(t, err)
	return int64(len(open))
}

// within allows for idle connections, and in etcd for the ledger and the records of
// the contested leases. The margins do not grow with the length of the schedule.
func (u usage) within(before usage) error {
	if u.Goroutines > before.Goroutines+150 || u.Descriptors > before.Descriptors+30 || u.BalancerDescriptors > before.BalancerDescriptors+10 ||
		u.EtcdKeys > before.EtcdKeys || u.EtcdLeases > before.EtcdLeases || u.EtcdBytes > before.EtcdBytes+512<<10 {
		return fmt.Errorf("it was %+v, and is %+v", before, u)
	}
	return nil
}
