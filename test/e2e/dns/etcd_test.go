//go:build e2e

package dns

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// resolveOnLoopback sends every lookup to port 53 of loopback. The mount is private to the tests' own mount namespace.
func resolveOnLoopback(t *testing.T) {
	t.Helper()
	const path = "/etc/resolv.conf"
	err := unix.Mount(framework.WriteFile(t, "resolv.conf", "nameserver "+framework.Loopback+"\n"), path, "", unix.MS_BIND, "")
	if errors.Is(err, fs.ErrNotExist) {
		// With no such file, resolvers ask loopback anyway.
		return
	}
	framework.Must(t, err)
	t.Cleanup(func() { _ = unix.Unmount(path, unix.MNT_DETACH) })
}

func TestDNSEtcdBootstrapsFromSRVRecords(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{Port: 53})
	resolveOnLoopback(t)
	s := startSite(t, bind)
	s.Kubectl(t, "apply", "-f", filepath.Join(framework.Root(t), "examples", "manifests", "etcd-dns.yaml"))

	const domain = "etcd." + namespace + "." + framework.Zone
	addresses := map[string]string{}
	var notReady, ready []string
	for _, name := range []string{"etcd-1", "etcd-2", "etcd-3"} {
		addresses[name] = framework.NewAddress(t)
		agent := (&framework.Backend{Name: name, Address: addresses[name]}).AgentCommand(t, "etcd", []*framework.Server{s.Server},
			"--port=etcd-client=2379", "--port=etcd-server=2380", "--lease-duration=10s")
		framework.Start(t, agent)
		notReady, ready = append(notReady, fmt.Sprintf("1 1 2380 %s.%s.", name, domain)), append(ready, fmt.Sprintf("0 1 2379 %s.%s.", name, domain))
	}
	awaitAnswer(t, bind, "_etcd-server._tcp.etcd."+namespace, dns.TypeSRV, notReady...)

	cluster := &framework.Etcd{}
	for name, address := range addresses {
		member := &framework.EtcdMember{ClientURL: "http://" + name + "." + domain + ":2379"}
		member.Process = framework.Start(t, framework.Command{Name: name, Path: framework.Build(t, "./test/e2e/framework/etcd"), Args: []string{
			"--name=" + name, "--data-dir=" + framework.TempDir(t), "--discovery-srv=" + domain,
			"--listen-peer-urls=http://" + address + ":2380", "--initial-advertise-peer-urls=http://" + name + "." + domain + ":2380",
			"--listen-client-urls=http://" + address + ":2379", "--advertise-client-urls=" + member.ClientURL,
		}})
		cluster.Members = append(cluster.Members, member)
	}
	for _, member := range cluster.Members {
		member.WaitReady(t)
	}
	list, err := cluster.Client(t).MemberList(t.Context())
	if err != nil || len(list.Members) != len(addresses) {
		t.Fatalf("the members are %v: %v", list, err)
	}
	awaitAnswer(t, bind, "_etcd-client._tcp.etcd."+namespace, dns.TypeSRV, ready...)
}
