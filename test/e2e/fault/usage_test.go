//go:build e2e

package fault

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// processUsage is summed over the replicas, since any may lead, and over the balancer hosts.
type processUsage struct {
	Goroutines, Descriptors, BalancerDescriptors int
	// LoopGoroutines excludes the goroutines of connections and streams, whose number varies by dozens.
	LoopGoroutines int
}

// usage is the resources that the system uses when idle.
type usage struct {
	processUsage
	HAProxyWorkers                  int
	EtcdKeys, EtcdLeases, EtcdBytes int64
}

var connectionGoroutine = regexp.MustCompile(`net/http|grpc|^context\.|NewStreamWatcher`)

func (c *cluster) measureProcesses(t *testing.T) (u processUsage) {
	t.Helper()
	for _, replica := range c.replicas {
		// Scrape before counting anything else, because the first scrape opens connections to etcd that stay
		// open.
		u.Goroutines += int(replica.Metric(t, "go_goroutines"))
		stacks, err := replica.Direct.Peering.RESTClient().Get().AbsPath("/debug/pprof/goroutine").Param("debug", "2").Timeout(framework.Timeout).DoRaw(t.Context())
		framework.Must(t, err)
		for line := range strings.Lines(string(stacks)) {
			if creator, ok := strings.CutPrefix(line, "created by "); ok && !connectionGoroutine.MatchString(creator) {
				u.LoopGoroutines++
			}
		}
		u.Descriptors += replica.Descriptors(t)
	}
	for _, balancer := range c.balancers {
		u.BalancerDescriptors += balancer.Descriptors(t)
	}
	return u
}

func (c *cluster) measure(t *testing.T) usage {
	t.Helper()
	u := usage{processUsage: c.measureProcesses(t)}
	for _, balancer := range c.balancers {
		u.HAProxyWorkers += len(balancer.HAProxy.Workers(t))
	}
	framework.Eventually(t, "etcd's figures", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		stored, keysErr := c.store.Get(ctx, "/", clientv3.WithPrefix())
		leases, leasesErr := c.store.Leases(ctx)
		status, statusErr := c.store.Status(ctx, c.store.Endpoints()[0])
		if err := errors.Join(keysErr, leasesErr, statusErr); err != nil {
			return err
		}
		u.EtcdKeys, u.EtcdBytes = stored.Count, status.DbSizeInUse
		// A standalone server keeps Events for an hour, so they do not count. etcd's pages are at least half full.
		eventLeases := sets.New[int64]()
		for _, pair := range stored.Kvs {
			if strings.HasPrefix(string(pair.Key), "/peer-apiserver/events/") {
				u.EtcdKeys, u.EtcdBytes = u.EtcdKeys-1, u.EtcdBytes-2*int64(len(pair.Key)+len(pair.Value))
				eventLeases.Insert(pair.Lease)
			}
		}
		u.EtcdLeases = int64(len(leases.Leases) - eventLeases.Len())
		return nil
	})
	return u
}

// within returns an error if usage has grown by more than a fixed margin, however long the schedule was. The
// margins allow for idle connections, and in etcd for the peer "ledger" and the contested leases.
func (u usage) within(before usage) error {
	if u.Goroutines > before.Goroutines+150 || u.Descriptors > before.Descriptors+30 || u.BalancerDescriptors > before.BalancerDescriptors+10 ||
		u.HAProxyWorkers > before.HAProxyWorkers ||
		u.EtcdKeys > before.EtcdKeys || u.EtcdLeases > before.EtcdLeases || u.EtcdBytes > before.EtcdBytes+512<<10 {
		return fmt.Errorf("it was %+v, and is %+v", before, u)
	}
	return nil
}

// near returns an error if the same processes use more than they did three changes of leader ago. before was
// measured just after an outage, when some loops may not have restarted yet, so the usage at the start is
// allowed too.
func (u processUsage) near(before, start processUsage) error {
	if u.LoopGoroutines > max(before.LoopGoroutines, start.LoopGoroutines)+15 || u.Descriptors > max(before.Descriptors, start.Descriptors)+12 ||
		u.BalancerDescriptors > max(before.BalancerDescriptors, start.BalancerDescriptors)+5 {
		return fmt.Errorf("it was %+v at the start and %+v before the changes of leader, and is %+v", start, before, u)
	}
	return nil
}
