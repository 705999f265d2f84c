//go:build e2e

package cloud_test

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var seeds = flag.Uint64("seeds", 3, "how many random histories to compare with the service controller")

// clusterPair is Kubernetes' service controller and ours, each with a cluster of its own.
type clusterPair struct {
	upstream, ours  cluster
	server          server
	restartUpstream func()
}

func (p *clusterPair) both(t *testing.T, step step) {
	t.Helper()
	step(t, p.upstream)
	step(t, p.ours)
}

func TestCloudMatchesTheServiceController(t *testing.T) {
	t.Parallel()
	p := &clusterPair{upstream: startCluster(t), ours: startCluster(t)}
	p.server = p.ours.cloud.startServer(t, framework.ServerOptions{
		Kube: p.ours.KubeAPIServer, Flags: []string{"--handle-unclassed-services=true", "--cluster-name=prod"},
	})
	stop := p.upstream.startUpstream(t)
	p.restartUpstream = func() {
		stop()
		stop = p.upstream.startUpstream(t)
	}

	for seed := range *seeds {
		passed := t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			h := &history{random: rand.New(rand.NewPCG(seed, 0))}
			h.clear()
			for range 3 {
				for range 20 {
					p.both(t, h.next())
				}
				p.awaitAgreement(t, h)
			}
			p.both(t, h.clear())
			p.awaitAgreement(t, h)
		})
		if !passed {
			return
		}
	}
	testDifferences(t, p)
}

// outcome is the final state of a Service, without the values that each cluster allocates at
// random.
type outcome struct {
	Finalizers []string
	Status     corev1.LoadBalancerStatus
	// The rest is what the cloud has.
	Cluster     string
	Annotations map[string]string
	Spec        corev1.ServiceSpec
	ProviderIDs map[string]string
}

func (p *clusterPair) awaitAgreement(t *testing.T, h *history) {
	t.Helper()
	// Only Kubernetes' controller is restarted. It misses taints, and Nodes that change while
	// it creates a balancer, until it restarts.
	var ours map[string]outcome
	framework.Eventually(t, "our side to settle", func() (err error) {
		ours, err = p.ours.outcomes(t, h)
		return err
	})
	calls, quietSince := 0, time.Now()
	framework.Eventually(t, "both sides to agree", func() error {
		upstream, upstreamErr := p.upstream.outcomes(t, h)
		if now := len(p.upstream.cloud.Records()); now != calls {
			calls, quietSince = now, time.Now()
		} else if upstreamErr != nil && time.Since(quietSince) > time.Second {
			t.Log("Restarting the service controller")
			p.restartUpstream()
			quietSince = time.Now()
		}
		var err error
		ours, err = p.ours.outcomes(t, h)
		return errors.Join(upstreamErr, err, same(upstream, ours))
	})
}

// outcomes fails while the cloud lags behind the cluster, so that two sides which
// both have work left do not pass as equal.
func (c cluster) outcomes(t *testing.T, h *history) (map[string]outcome, error) {
	services, err := c.Kube.CoreV1().Services(namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name!=kubernetes"})
	if err != nil {
		return nil, err
	}
	all, balancers := map[string]outcome{}, 0
	for _, service := range services.Items {
		out := outcome{Finalizers: service.Finalizers, Status: service.Status.LoadBalancer}
		if service.Spec.Type == corev1.ServiceTypeLoadBalancer {
			balancer, err := c.cloud.balancer(service.Name)
			if err != nil {
				return nil, err
			}
			if len(out.Status.Ingress) != 1 {
				return nil, fmt.Errorf("%s has the status %+v", service.Name, out.Status)
			}
			out.Cluster, out.Annotations, out.Spec = balancer.Cluster, balancer.Service.Annotations, balancer.Service.Spec
			out.ProviderIDs = map[string]string{}
			var lacking error
			for _, node := range balancer.Nodes {
				out.ProviderIDs[node.Name] = node.Spec.ProviderID
				if state := h.nodes[node.Name]; state != nil && state.hasProviderID != (node.Spec.ProviderID != "") {
					lacking = fmt.Errorf("%s has an old provider ID", node.Name)
				}
			}
			if err := errors.Join(
				same(service.UID, balancer.Service.UID), same(service.Spec, out.Spec), same(service.Annotations, out.Annotations),
				same(balancer.Status.Ingress[0].IP, out.Status.Ingress[0].IP), same(h.eligibleNodes(), balancer.NodeNames()), lacking,
			); err != nil {
				return nil, fmt.Errorf("%s: %w", service.Name, err)
			}
			out.Status.Ingress[0].IP, out.Spec.ClusterIP, out.Spec.ClusterIPs = "", "", nil
			out.Spec = *out.Spec.DeepCopy()
			out.Spec.HealthCheckNodePort = min(out.Spec.HealthCheckNodePort, 1)
			for i := range out.Spec.Ports {
				out.Spec.Ports[i].NodePort = 0
			}
			balancers++
		}
		all[service.Name] = out
	}
	if have := len(c.cloud.Balancers()); have != balancers || len(all) != len(h.services) {
		return nil, fmt.Errorf("%d Services and %d balancers, want %d and %d", len(all), have, len(h.services), balancers)
	}
	return all, nil
}
