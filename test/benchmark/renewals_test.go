//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"fmt"
	"io"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const watchers = 20

func ourRenewals(t *testing.T) figures {
	kube, etcd := framework.StartKubeAPIServer(t, framework.KubeOptions{}), framework.StartEtcd(t)
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube, Etcd: etcd})
	renewers := func(config *rest.Config) (all []func() error) {
		for i := range clients {
			peers := peeringClient(config).PeeringV1alpha1().PeerEndpoints(namespace)
			beat := &v1alpha1.PeerLease{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("peer-", i)}, Spec: v1alpha1.PeerLeaseSpec{Holder: "holder"}}
			all = append(all, func() error {
				_, err := peers.CreateLease(t.Context(), beat.Name, beat, metav1.CreateOptions{})
				return err
			})
		}
		return all
	}
	direct := renewers(server.Direct.Config)
	forEach(t, clients, func(i int) error {
		peer := &v1alpha1.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("peer-", i)},
			Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{framework.Loopback}, Lease: &v1alpha1.LeasePolicy{DurationSeconds: 15}},
		}
		if _, err := server.Direct.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{}); err != nil {
			return err
		}
		return direct[i]()
	})
	processes{kube.Process, server.Process}.awaitIdle(t)

	measured, revisions := figures{}, countRevisions(t, etcd)
	involved := programs{"peer-apiserver": server.Process, "kube-apiserver": kube.Process, "etcd": etcd.Members[0].Process}
	wait := profile(t, server.Direct.Config, "renew-direct", 4)
	measured.rate(t, "renew-direct", direct, involved)
	wait()
	watch(t, kube.Config, "/apis/"+v1alpha1.SchemeGroupVersion.String()+"/namespaces/"+namespace+"/peerendpoints")
	wait, waitForKube := profile(t, server.Direct.Config, "renew-aggregated", 4), profile(t, kube.Config, "renew-aggregated-kube-apiserver", 4)
	measured.rate(t, "renew-aggregated", renewers(kube.Config), involved)
	measured["renew-revisions"] = revisions()
	wait()
	waitForKube()

	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	streams, err := streamRenewers(ctx, server)
	if err == nil {
		// Opening a stream is a write, and renewing on it must not be.
		revisions = countRevisions(t, etcd)
		defer profile(t, server.Direct.Config, "renew-stream", 4)()
		err = measured.tryRate(t, "renew-stream", streams, involved)
		measured["renew-revisions"] += revisions()
	}
	if err != nil {
		measured.discard(err, "renew-stream")
	}
	return measured
}

// streamRenewers moves the peers to streams, which last until ctx ends. Each renewal waits for its answer.
func streamRenewers(ctx context.Context, server *framework.Server) (all []func() error, _ error) {
	for i := range clients {
		stream, err := server.Direct.OpenStream(ctx, namespace, fmt.Sprint("peer-", i))
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, stream.Close)
		if _, err := stream.Heartbeat(ctx, v1alpha1.PeerLeaseSpec{Holder: "holder"}); err != nil {
			return nil, err
		}
		all = append(all, func() error {
			_, err := stream.Renew(ctx)
			return err
		})
	}
	return all, nil
}

func leaseUpdates(t *testing.T) figures {
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	var renewers []func() error
	for i := range clients {
		leases := kubeClient(kube.Config).CoordinationV1().Leases(namespace)
		lease, err := leases.Create(t.Context(), &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("peer-", i)},
			Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("holder"), LeaseDurationSeconds: new(int32(15))},
		}, metav1.CreateOptions{})
		framework.Must(t, err)
		renewers = append(renewers, func() (err error) {
			lease.Spec.RenewTime = new(metav1.NowMicro())
			lease, err = leases.Update(t.Context(), lease, metav1.UpdateOptions{})
			return err
		})
	}
	processes{kube.Process}.awaitIdle(t)

	measured, revisions := figures{}, countRevisions(t, kube.Etcd)
	involved := programs{"kube-apiserver": kube.Process, "etcd": kube.Etcd.Members[0].Process}
	measured.rate(t, "renew-direct", renewers, involved)
	measured["renew-stream"] = measured["renew-direct"]
	watch(t, kube.Config, "/apis/coordination.k8s.io/v1/namespaces/"+namespace+"/leases")
	measured.rate(t, "renew-aggregated", renewers, involved)
	measured["renew-revisions"] = revisions()
	return measured
}

func countRevisions(t *testing.T, etcd *framework.Etcd) (since func() float64) {
	client := etcd.Client(t)
	revision := func() int64 {
		response, err := client.Get(t.Context(), "any")
		framework.Must(t, err)
		return response.Header.Revision
	}
	before := revision()
	return func() float64 { return float64(revision() - before) }
}

// watch opens the watches and discards their events undecoded, because real watchers would decode on other
// machines.
func watch(t *testing.T, config *rest.Config, path string) {
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	for range watchers {
		stream, err := kubeClient(config).CoreV1().RESTClient().Get().AbsPath(path).Param("watch", "true").Stream(ctx)
		framework.Must(t, err)
		go func() {
			_, err := io.Copy(io.Discard, stream)
			if ctx.Err() == nil {
				t.Errorf("a watch ended early (error: %v)", err)
			}
		}()
	}
}
