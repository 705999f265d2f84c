//go:build e2e

// Package fault tests that nothing is lost when parts of the system fail.
package fault

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) { framework.Main(m) }

const (
	namespace     = "default"
	leaseDuration = 3 * time.Second
)

// machine is a process that faults can be injected into.
type machine struct {
	*framework.Process
	// haproxy is set on a balancer host.
	haproxy framework.HAProxy
	// ready waits until the process works again.
	ready func(testing.TB)
	// cuts goes up when the machine becomes unreachable and again when it is back, so it is odd during an
	// outage.
	cuts atomic.Int32
}

// cluster is three replicas, two balancer hosts with HAProxy, and three agents behind the binding "web". The
// replicas are aggregated and use three etcd members, or else are standalone and embed theirs.
type cluster struct {
	// kube and etcd are nil if the replicas embed etcd.
	kube      *framework.KubeAPIServer
	etcd      *framework.Etcd
	store     *clientv3.Client
	replicas  []*framework.Server
	balancers []*framework.Balancer
	backends  []*framework.Backend
	agents    []*framework.Process
	web       *v1alpha1.LBBinding
	// spare is the backend of the peers that come and go in "web".
	spare  *framework.Backend
	mortal mortal

	machines map[part][]*machine
	// pauseClients is locked to pause the clients. Each request takes the read lock.
	pauseClients sync.RWMutex
}

// startAggregated starts the host cluster, etcd and the replicas.
func (c *cluster) startAggregated(t *testing.T, options framework.ServerOptions) {
	c.kube = framework.StartKubeAPIServer(t, framework.KubeOptions{Address: framework.NewAddress(t)})
	c.machines[hostCluster] = []*machine{{Process: c.kube.Process, ready: c.kube.WaitReady}}
	c.startEtcd(t)
	options.Kube, options.Etcd = c.kube, c.etcd
	for range 3 {
		options.Host = framework.NewHost(t)
		c.addReplica(framework.StartServer(t, options))
		options.Join = c.replicas[0]
	}
}

// startEmbedded starts replicas that are the members of etcd too.
func (c *cluster) startEmbedded(t *testing.T, options framework.ServerOptions) {
	for _, replica := range framework.StartCluster(t, 3, options).Replicas {
		c.addReplica(replica)
	}
	c.machines[etcdMember], c.store = c.machines[serverReplica], framework.EmbeddedEtcd(t, c.replicas...)
}

func (c *cluster) addReplica(replica *framework.Server) {
	c.replicas = append(c.replicas, replica)
	c.machines[serverReplica] = append(c.machines[serverReplica], &machine{Process: replica.Process, ready: replica.WaitReady})
}

func startCluster(t *testing.T, startReplicas func(*cluster, *testing.T, framework.ServerOptions)) *cluster {
	c := &cluster{machines: map[part][]*machine{}, spare: framework.StartBackend(t, "spare", framework.NewAddress(t))}
	for range 2 {
		c.balancers = append(c.balancers, framework.NewBalancer(t, framework.NewHost(t)))
	}
	startReplicas(c, t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(c.balancers...), Flags: []string{"--etcd-compaction-interval=2s"}})
	for _, balancer := range c.balancers {
		balancer.Run(t, c.replicas[0], "--haproxy-binary="+framework.Tool(t, "haproxy", ""))
		m := &machine{Process: balancer.Process, haproxy: balancer.HAProxy}
		m.ready = func(t testing.TB) {
			if m.cuts.Load()%2 == 1 {
				m.Await(t, "HAProxy to come back", func() error { return framework.Dial(c.webAt(balancer)) })
				m.cuts.Add(1)
			}
		}
		c.machines[balancerHost] = append(c.machines[balancerHost], m)
	}

	c.startAgents(t)
	var err error
	c.web, err = c.replicas[0].Direct.Peering.LBBindings(namespace).Create(t.Context(), framework.NewBinding("web", "web"), metav1.CreateOptions{})
	framework.Must(t, err)
	c.startMortal(t)
	c.awaitConvergence(t)
	c.awaitStreams(t)
	return c
}

func (c *cluster) startEtcd(t *testing.T) {
	var members []framework.EtcdOptions
	for range 3 {
		members = append(members, framework.EtcdOptions{Host: framework.NewHost(t)})
	}
	c.etcd = framework.StartEtcd(t, members...)
	c.store = c.etcd.Client(t)
	for _, member := range c.etcd.Members {
		c.machines[etcdMember] = append(c.machines[etcdMember], &machine{Process: member.Process, ready: member.WaitReady})
	}
}

func (c *cluster) webAt(balancer *framework.Balancer) string {
	return balancer.At(int(c.web.Spec.Ports[0].Port))
}

// openSession connects to an agent's backend. It avoids the spare backend, whose peers are deleted during the
// test.
func (c *cluster) openSession(t *testing.T, balancer *framework.Balancer) (session *framework.Session) {
	framework.Eventually(t, "a connection to an agent's backend", func() error {
		if session = framework.OpenSession(t, c.webAt(balancer)); session.Backend == c.spare.Name {
			return errors.Join(errors.New("it reached the spare"), session.Close())
		}
		return nil
	})
	return session
}

// startTraffic sends requests through each balancer host. A failed request is excused only if a fault made
// that whole balancer host unreachable.
func (c *cluster) startTraffic(t *testing.T) []*framework.Load {
	var loads []*framework.Load
	for i, balancer := range c.balancers {
		cuts := &c.machines[balancerHost][i].cuts
		url := "http://" + c.webAt(balancer)
		loads = append(loads, framework.StartLoad(t, 20, func(context.Context) (string, error) {
			before := cuts.Load()
			if before%2 == 1 {
				return excused, nil
			}
			answer, err := framework.Get(nil, url)
			if err != nil && cuts.Load() != before {
				return excused, nil
			}
			return answer, err
		}))
	}
	return loads
}

const excused = "cut off"
