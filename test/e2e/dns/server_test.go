//go:build e2e

package dns

import (
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestDNSRecordsFollowThePeers(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	_, before := bind.Transfer(t)
	s := startSite(t, bind, "--resync-period=1s")
	s.createPeer(t, "db-1", "192.0.2.1", "2001:db8::1")
	s.createBinding(t, "db")
	s.awaitReady(t, "db")
	framework.Must(t, framework.HasText(s.Kubectl(t, "get", "lbbindings"), "db.default.example.test"))
	framework.Must(t, framework.HasText(s.Kubectl(t, "get", "lbproviders", "--show-labels"), v1alpha1.LabelMirror+"=dns"))
	for _, name := range []string{db, "db-1." + db} {
		framework.Must(t, bind.Answers(t.Context(), name, dns.TypeA, "192.0.2.1"))
		framework.Must(t, bind.Answers(t.Context(), name, dns.TypeAAAA, "2001:db8::1"))
	}

	t.Log("weights and hostnames")
	s.createPeer(t, "db-2", "192.0.2.2")
	s.patchPeer(t, "db-2", `{"weight": 7, "hostname": "second"}`)
	awaitAnswer(t, bind, "_http._tcp."+db, dns.TypeSRV, "0 1 8080 db-1."+dbName, "0 7 8080 second."+dbName)
	s.patchPeer(t, "db-2", `{"weight": 0}`)
	awaitAnswer(t, bind, "_http._tcp."+db, dns.TypeSRV, "0 1 8080 db-1."+dbName)
	framework.Must(t, bind.Answers(t.Context(), "second."+db, dns.TypeA))

	t.Log("readiness")
	backend := framework.StartBackend(t, "db-3", framework.NewAddress(t))
	backend.StartAgent(t, "db", []*framework.Server{s.Server}, "--lease-duration=10s")
	awaitAnswer(t, bind, db, dns.TypeA, "192.0.2.1", backend.Address)
	backend.Close()
	awaitAnswer(t, bind, db, dns.TypeA, "192.0.2.1")

	t.Log("drift")
	bind.Update(t, "delete "+dbName)
	awaitAnswer(t, bind, db, dns.TypeA, "192.0.2.1")

	t.Log("a binding whose name would be that of a member")
	s.createBinding(t, "db-1.db")
	s.awaitCondition(t, "db-1.db", v1alpha1.ConditionAccepted, v1alpha1.ReasonUnsupported, "no dots")
	s.deleteBinding(t, "db-1.db")
	framework.Must(t, bind.Answers(t.Context(), "db-1."+db, dns.TypeA, "192.0.2.1"))

	t.Log("adoption of a retained balancer, and its deletion by a process that never wrote it")
	s.Kubectl(t, "patch", "lbbinding", "db", "--type=merge", "-p", `{"spec": {"deletionPolicy": "Retain"}}`)
	s.deleteBinding(t, "db")
	s.Kubectl(t, "delete", "peerendpoints", "-l", "app=db")
	s.Restart(t)
	s.WaitReady(t)
	s.createBinding(t, "db")
	s.awaitCondition(t, "db", v1alpha1.ConditionDegraded, v1alpha1.ReasonAdopted)
	framework.Must(t, bind.Answers(t.Context(), db, dns.TypeA, "192.0.2.1"))
	s.deleteBinding(t, "db")
	expectZone(t, bind, before)
}

func TestDNSTwoInstallationsShareAZone(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	first, second := startSite(t, bind), startSite(t, bind)
	first.createPeer(t, "db-1", "192.0.2.1")
	second.createPeer(t, "db-2", "192.0.2.2")
	first.createBinding(t, "db")
	second.createBinding(t, "other")
	first.awaitReady(t, "db")
	second.awaitReady(t, "other")
	_, both := bind.Transfer(t)

	second.createBinding(t, "db")
	second.awaitCondition(t, "db", v1alpha1.ConditionAccepted, v1alpha1.ReasonConflict, "another installation")
	second.deleteBinding(t, "db")
	expectZone(t, bind, both)

	second.createBinding(t, "db")
	second.awaitCondition(t, "db", v1alpha1.ConditionAccepted, v1alpha1.ReasonConflict)
	first.deleteBinding(t, "db")
	awaitAnswer(t, bind, db, dns.TypeA, "192.0.2.2")
	framework.Must(t, bind.Answers(t.Context(), "other."+namespace, dns.TypeA, "192.0.2.2"))
}

// The binding's drainTimeoutSeconds is 0, so only the TTL makes these drains wait.
func TestDNSADrainLastsAtLeastTheTTL(t *testing.T) {
	t.Parallel()
	const ttl = 4 * time.Second
	bind := framework.StartBIND(t, framework.BINDOptions{})
	options := framework.ServerOptions{Etcd: framework.StartEtcd(t), ProviderConfig: framework.DNSProvider(bind.Address(), bind.KeyFile, int(ttl.Seconds()))}
	first := site{framework.StartServer(t, options)}
	framework.Leader(t, first.Server)
	options.Join = first.Server
	second := site{framework.StartServer(t, options)}
	for name, address := range map[string]string{"db-1": "192.0.2.1", "db-2": "192.0.2.2", "db-3": "192.0.2.3"} {
		second.createPeer(t, name, address)
	}
	backend := framework.StartBackend(t, "db-4", framework.NewAddress(t))
	agent := backend.StartAgent(t, "db", []*framework.Server{second.Server}, "--lease-duration=10s")
	second.createBinding(t, "db")
	awaitAnswer(t, bind, db, dns.TypeA, "192.0.2.1", "192.0.2.2", "192.0.2.3", backend.Address)
	// expectTTLSince takes a time at which the peer was still published.
	expectTTLSince := func(published time.Time, peer string) {
		t.Helper()
		if took := time.Since(published); took < ttl {
			t.Errorf("the drain of %s ended after %v", peer, took)
		}
		framework.Must(t, bind.Answers(t.Context(), peer+"."+db, dns.TypeA))
	}

	published := time.Now()
	second.Kubectl(t, "peering", "drain", "db-2")
	expectTTLSince(published, "db-2")

	published = time.Now()
	agent.Stop(t)
	expectTTLSince(published, "db-4")

	t.Log("a drain that is applied late, just before a change of leader")
	bind.Kill(t)
	second.patchPeer(t, "db-3", `{"drain": true}`)
	framework.Consistently(t, ttl+time.Second, "the drain to wait for the DNS server", func() error {
		return framework.HasText(second.Kubectl(t, "get", "peerendpoint", "db-3", "-o", `jsonpath={.status.conditions[?(@.type=="Drained")].status}`), "False")
	})
	published = time.Now()
	bind.Start(t)
	second.awaitReady(t, "db")
	first.Stop(t)
	second.Kubectl(t, "wait", "--for=condition=Drained", "--timeout=2m", "peerendpoint/db-3")
	expectTTLSince(published, "db-3")
}
