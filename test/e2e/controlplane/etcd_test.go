//go:build e2e

package controlplane

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	etcdversion "go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func etcdMember(t *testing.T) framework.EtcdOptions {
	return framework.EtcdOptions{Address: framework.NewAddress(t)}
}

func testEtcd(t *testing.T, kube *framework.KubeAPIServer, server *framework.Server, etcd *framework.Etcd) {
	endpoint := func(i int) string { return strings.TrimPrefix(etcd.Members[i].ClientURL, "http://") }
	expect := func(want ...string) { t.Helper(); expectPublished(t, kube, "kube-system", "etcd", want...) }
	kube.Kubectl(t, "apply", "-f", example(t, "etcd-service.yaml"))
	expect(endpoint(0), endpoint(1), endpoint(2))

	// This client uses only the addresses that are published as ready.
	client, err := clientv3.New(clientv3.Config{Endpoints: published(t, kube, "kube-system", "etcd")})
	framework.Must(t, err)
	defer client.Close()
	step := func(name string, want ...string) {
		t.Helper()
		expect(want...)
		client.SetEndpoints(slices.DeleteFunc(published(t, kube, "kube-system", "etcd"), func(e string) bool { return strings.HasPrefix(e, "!") })...)
		_, err := client.Put(t.Context(), "step", name)
		framework.Must(t, err)
	}
	step("start", endpoint(0), endpoint(1), endpoint(2))
	load := framework.StartLoad(t, 20, func(ctx context.Context) (string, error) {
		response, err := client.Get(ctx, "step")
		if err != nil {
			return "", err
		}
		return string(response.Kvs[0].Value), nil
	})

	_, learner := etcd.AddLearner(t, etcdMember(t))
	step("learner", endpoint(0), endpoint(1), endpoint(2), "!"+endpoint(3))
	framework.Eventually(t, "the promotion", func() error {
		_, err := client.MemberPromote(t.Context(), learner)
		return err
	})
	step("promoted", endpoint(0), endpoint(1), endpoint(2), endpoint(3))

	// Kill member 0, the only one named in --discover-etcd-servers. Move leadership away from it first,
	// because etcd drops writes during an election.
	seed, err := client.Status(t.Context(), endpoint(0))
	framework.Must(t, err)
	if seed.Leader == seed.Header.MemberId {
		leader := (&framework.Etcd{Members: etcd.Members[:1]}).Client(t)
		_, err := leader.MoveLeader(t.Context(), learner)
		framework.Must(t, err)
	}
	etcd.Members[0].Kill(t)
	step("killed", "!"+endpoint(0), endpoint(1), endpoint(2), endpoint(3))

	// A restarted server must still find the cluster, although the only member in its flags is dead.
	server.Restart(t)
	framework.Eventually(t, "the removal", func() error {
		_, err := client.MemberRemove(t.Context(), seed.Header.MemberId)
		return err
	})
	step("removed", endpoint(1), endpoint(2), endpoint(3))
	t.Logf("reads by step: %v", load.StopClean(t).Answers)
	server.WaitReady(t)
	server.Register(t)
}

func TestControlPlaneEtcdByNameWithClientCertificates(t *testing.T) {
	t.Parallel()
	ca := framework.NewCA(t, "etcd")
	serving, user := ca.Issue(t, "etcd", nil, "localhost"), ca.Issue(t, "discovery", nil)
	clientPort, peerPort := framework.FreePort(), framework.FreePort()
	clientURL, peerURL := fmt.Sprintf("https://localhost:%d", clientPort), "http://"+framework.HostPort(framework.Loopback, peerPort)
	framework.Start(t, framework.Command{Path: framework.Build(t, "./test/e2e/framework/etcd"), Args: []string{
		"--name=one", "--data-dir=" + framework.TempDir(t), "--log-level=warn",
		"--listen-client-urls=" + clientURL, "--advertise-client-urls=" + clientURL,
		"--listen-peer-urls=" + peerURL, "--initial-advertise-peer-urls=" + peerURL, "--initial-cluster=one=" + peerURL,
		"--cert-file=" + serving.CertFile, "--key-file=" + serving.KeyFile, "--trusted-ca-file=" + ca.File, "--client-cert-auth",
	}})
	server := framework.StartServer(t, framework.ServerOptions{Flags: []string{
		"--discover-etcd-servers=" + clientURL,
		"--discover-etcd-cafile=" + ca.File, "--discover-etcd-certfile=" + user.CertFile, "--discover-etcd-keyfile=" + user.KeyFile,
	}})
	expectDiscovered(t, server, v1alpha1.RoleEtcd, func(peer *v1alpha1.PeerEndpoint) string {
		return fmt.Sprintf("%s %s %v %s %s", peer.Spec.Hostname, peer.Spec.Addresses[0], peer.Spec.Ports, peer.Spec.Version, reason(peer))
	}, fmt.Sprintf("one 127.0.0.1 [{client %d TCP} {peer %d TCP}] %s Ready", clientPort, peerPort, etcdversion.Version))
}
