//go:build e2e

package controlplane

import (
	"context"
	"fmt"
	"net"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// The subtests share one host cluster, because it takes seconds to start.
func TestControlPlaneServices(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Audit: true})
	t.Run("Conformance", func(t *testing.T) { testConformance(t, kube) })
	t.Run("WritesOnlyDifferences", func(t *testing.T) { testExactWrites(t, kube) })
	t.Run("Parameters", func(t *testing.T) { testParameters(t, kube) })
	t.Run("LabelsAndAnnotations", func(t *testing.T) { testMetadata(t, kube) })
	t.Run("RefusedAnnotationKeepsTheService", func(t *testing.T) { testRefusedAnnotation(t, kube) })
	t.Run("LabelThatAPolicyForbids", func(t *testing.T) { testLabelThatAPolicyForbids(t, kube) })
	t.Run("ForeignServiceIsLeftAlone", func(t *testing.T) { testForeignService(t, kube) })

	etcd := framework.StartEtcd(t, etcdMember(t), etcdMember(t), etcdMember(t))
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube, Flags: []string{"--discover-etcd-servers=" + etcd.Members[0].ClientURL}})
	t.Run("EtcdMembersAreFollowed", func(t *testing.T) { testEtcd(t, kube, server, etcd) })

	kube.CreateNamespace(t, "db")
	for _, address := range []string{"192.0.2.11", "192.0.2.12", "192.0.2.13"} {
		framework.AddAddress(t, address)
		listener, err := net.Listen("tcp", address+":5432")
		framework.Must(t, err)
		t.Cleanup(func() { _ = listener.Close() })
	}
	kube.Kubectl(t, "apply", "-n", "db", "-f", example(t, "primary-replicas.yaml"))
	kube.Kubectl(t, "label", "-n", "db", "peerendpoint", "db-1", "role=primary")
	kube.Kubectl(t, "label", "-n", "db", "peerendpoint", "db-2", "db-3", "role=replica")
	t.Run("EditsAreRepaired", func(t *testing.T) { testRepair(t, kube) })
	t.Run("LabelsFollowTheBinding", func(t *testing.T) { testMetadataOfABinding(t, kube) })
	t.Run("CoreDNSAnswers", func(t *testing.T) { testDNS(t, kube) })
}

// testRepair ends long before the first resync, so it passes only if the provider's watch triggers the
// repairs.
func testRepair(t *testing.T, kube *framework.KubeAPIServer) {
	const slice = "--selector=kubernetes.io/service-name=db-primary"
	expectPublished(t, kube, "db", "db-primary", "192.0.2.11:5432")
	for _, damage := range [][]string{
		{"patch", "endpointslice", slicesOf(t, kube, "db", "db-primary")[0].Name, "-p", `{"endpoints": [{"addresses": ["192.0.2.99"], "conditions": {"ready": true}}]}`},
		{"delete", "endpointslice", slice, "--wait=false"},
		{"patch", "service", "db-primary", "-p", `{"spec": {"selector": {"app": "other"}, "ipFamilyPolicy": "SingleStack"}}`},
		{"delete", "service", "db-primary", "--wait=false"},
	} {
		kube.Kubectl(t, append(damage, "-n", "db")...)
		expectPublished(t, kube, "db", "db-primary", "192.0.2.11:5432")
		framework.Eventually(t, "the Service and its Endpoints", func() error {
			out, _ := kube.TryKubectl(t, "", "get", "-n", "db", "service/db-primary", "endpoints/db-primary", "-o", "jsonpath={..selector}{..clusterIP} {..ip}")
			return same([]string{out}, "None 192.0.2.11")
		})
	}
}

func testDNS(t *testing.T, kube *framework.KubeAPIServer) {
	port := framework.FreePort()
	coredns := framework.Start(t, framework.Command{Path: framework.Tool(t, "coredns", ""), Args: []string{"-conf", framework.WriteFile(t, "Corefile", fmt.Sprintf(`.:%d {
	bind 127.0.0.1
	kubernetes cluster.local {
		kubeconfig %s e2e
	}
}`, port, kube.Kubeconfig))}})
	resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, network, framework.HostPort(framework.Loopback, port))
	}}
	expectA := func(name string, want ...string) {
		t.Helper()
		coredns.Await(t, "the addresses of "+name, func() error {
			got, err := resolver.LookupHost(t.Context(), name+".")
			if err != nil {
				return err
			}
			return same(got, want...)
		})
	}

	ingress := func(binding, field string) string {
		kube.Kubectl(t, "wait", "-n", "db", "--for=condition=Ready", "lbbinding/"+binding)
		return kube.Kubectl(t, "get", "-n", "db", "lbbinding/"+binding, "-o", "jsonpath={.status.ingress[*]."+field+"}")
	}
	primary := ingress("db-primary", "hostname")
	expectA(primary, "192.0.2.11")
	expectA("db-1."+primary, "192.0.2.11")
	expectA(ingress("db-replicas", "hostname"), ingress("db-replicas", "ip"))
	_, records, err := resolver.LookupSRV(t.Context(), "pg", "tcp", primary+".")
	if err != nil || len(records) != 1 || records[0].Port != 5432 || records[0].Target != "db-1."+primary+"." {
		t.Errorf("the SRV records are %+v, %v", records, err)
	}

	kube.Kubectl(t, "label", "-n", "db", "peerendpoint", "db-1", "role-")
	kube.Kubectl(t, "label", "-n", "db", "peerendpoint", "db-2", "role=primary", "--overwrite")
	kube.Kubectl(t, "label", "-n", "db", "peerendpoint", "db-1", "role=replica")
	// Applying the manifest again must not undo the failover.
	kube.Kubectl(t, "apply", "-n", "db", "-f", example(t, "primary-replicas.yaml"))
	expectA(primary, "192.0.2.12")
	expectPublished(t, kube, "db", "db-replicas", "192.0.2.11:5432", "192.0.2.13:5432")
}
