//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/database/patroni"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var switchovers = flag.Int("switchovers", 20, "how many switchovers the median outage is taken from")

// checkPeriod is that of the health check in the example manifest.
const checkPeriod = time.Second

var onePeriodLonger = goal{
	text: fmt.Sprintf("at most %v longer", checkPeriod),
	met:  func(ours, baseline float64) bool { return ours <= baseline+milliseconds(checkPeriod) },
}

// databaseMember is one server of a Patroni cluster.
type databaseMember struct{ name, address string }

func startPatroni(t *testing.T) (members [2]databaseMember) {
	cluster := patroni.NewCluster(t)
	for i := range members {
		members[i] = databaseMember{name: fmt.Sprint("postgres-", i+1), address: framework.NewAddress(t)}
		cluster.Add(t, members[i].name, members[i].address)
	}
	return members
}

// primaryBinding returns the first binding of the example manifest.
func primaryBinding(t *testing.T) *v1alpha1.LBBinding {
	file, err := os.Open(filepath.Join(framework.Root(t), "examples", "manifests", "postgres-patroni.yaml"))
	framework.Must(t, err)
	defer func() { _ = file.Close() }()
	binding := &v1alpha1.LBBinding{}
	framework.Must(t, yaml.NewYAMLToJSONDecoder(file).Decode(binding))
	if period := time.Duration(binding.Spec.HealthCheck.PeriodSeconds) * time.Second; period != checkPeriod {
		t.Fatalf("the example checks every %v, and the goal assumes %v", period, checkPeriod)
	}
	return binding
}

func ourSwitchovers(t *testing.T) figures {
	members := startPatroni(t)
	addresses := map[string]string{"proxy": framework.NewAddress(t), "haproxy": framework.NewAddress(t)}
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(
		"providers:\n- {name: proxy, proxy: {bindAddress: %s}}\n- {name: haproxy, haproxy: {bindAddress: %s, stateDir: %q, binary: %q}}\n",
		addresses["proxy"], addresses["haproxy"], framework.HAProxyIn(t, framework.TempDir(t)), framework.Tool(t, "haproxy", ""))})
	for _, m := range members {
		framework.Start(t, framework.Command{Name: "agent-" + m.name, Path: framework.Binary(t, "peer-agent"), Args: []string{
			"--kubeconfig=" + server.Issue(t, "peer", m.name, "--namespace="+namespace, "--labels=app=postgres"),
			"--address=" + m.address, "--port=postgres=5432", "--port=patroni=8008",
		}})
	}
	for provider := range addresses {
		binding := primaryBinding(t)
		binding.Name, binding.Spec.Provider = provider, provider
		_, err := server.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
		framework.Must(t, err)
	}
	return medianOutages(t, members, addresses)
}

// staticSwitchovers uses HAProxy as Patroni's users do, with the members and the example's check in its file. It
// runs one for each of our providers, so that both sides put the same load on the database.
func staticSwitchovers(t *testing.T) figures {
	members, check := startPatroni(t), primaryBinding(t).Spec.HealthCheck
	addresses := map[string]string{"proxy": framework.NewAddress(t), "haproxy": framework.NewAddress(t)}
	for _, address := range addresses {
		config := fmt.Sprintf(`listen primary
  mode tcp
  bind %s:5432
  retries 3
  option redispatch 1
  timeout client 1m
  timeout server 1m
  timeout connect %[2]ds
  timeout check %[2]ds
  option httpchk GET %s
  default-server check port 8008 inter %ds fall %d rise 1 on-marked-down shutdown-sessions
`, address, check.TimeoutSeconds, check.HTTPGet.Path, check.PeriodSeconds, check.FailureThreshold)
		for _, m := range members {
			config += fmt.Sprintf("  server %s %s:5432\n", m.name, m.address)
		}
		framework.Start(t, framework.Command{Path: framework.Tool(t, "haproxy", ""), Args: []string{"-db", "-f", framework.WriteFile(t, "haproxy.cfg", config)}})
	}
	return medianOutages(t, members, addresses)
}

// medianOutages switches over under steady writes through the balancer at each address.
func medianOutages(t *testing.T, members [2]databaseMember, addresses map[string]string) figures {
	logs := map[string]*writeLog{}
	for name, address := range addresses {
		logs[name] = startWrites(t, framework.HostPort(address, patroni.PostgresPort))
	}
	settle := func(primary, replica databaseMember) {
		framework.Eventually(t, replica.name+" to replicate", func() error { return patroni.Replicates(replica.address) })
		// The random part keeps the switchovers from falling in step with the checks.
		quiet := 3*checkPeriod + rand.N(checkPeriod)
		for _, log := range logs {
			framework.Eventually(t, "writes to succeed at "+primary.name, func() error { return log.steadyAt(primary.address, quiet) })
		}
	}
	from, to := members[0], members[1]
	settle(from, to)
	outages := map[string][]float64{}
	for range *switchovers {
		framework.Must(t, patroni.Switchover(from.address, from.name, to.name))
		settle(to, from)
		for name, log := range logs {
			outages[name] = append(outages[name], milliseconds(log.outage(from.address)))
		}
		from, to = to, from
	}
	measured := figures{}
	for name, all := range outages {
		measured["switchover-"+name], measured["switchover-"+name+"/longest"] = quantile(all, 0.5), quantile(all, 1)
	}
	return measured
}

// writeLog has the outcomes of steady writes, in the order in which they ended.
type writeLog struct {
	mu     sync.Mutex
	writes []writeOutcome
}

type writeOutcome struct {
	ended time.Time
	// storedAt is the IP of the member that took the write, or empty if it failed.
	storedAt string
}

func startWrites(t *testing.T, hostPort string) *writeLog {
	log := &writeLog{}
	framework.StartLoad(t, 25, func(ctx context.Context) (string, error) {
		reached, err := patroni.Write(ctx, hostPort)
		if err != nil {
			reached = ""
		}
		log.mu.Lock()
		defer log.mu.Unlock()
		log.writes = append(log.writes, writeOutcome{ended: time.Now(), storedAt: reached})
		return reached, err
	})
	return log
}

// streak returns the index at which the latest run of writes with one outcome begins.
func (l *writeLog) streak() int {
	i := len(l.writes) - 1
	for i > 0 && l.writes[i-1].storedAt == l.writes[i].storedAt {
		i--
	}
	return i
}

// steadyAt returns nil if every write has succeeded at that member for the period.
func (l *writeLog) steadyAt(address string, period time.Duration) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.writes) == 0 {
		return errors.New("no write has ended")
	}
	if first := l.writes[l.streak()]; first.storedAt != address || time.Since(first.ended) < period {
		return fmt.Errorf("writes have been stored at %q for %v", first.storedAt, time.Since(first.ended))
	}
	return nil
}

// outage returns the time from the last write that the old primary took until no write failed any more.
func (l *writeLog) outage(oldPrimary string) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	resumed := l.streak()
	last := resumed
	for l.writes[last].storedAt != oldPrimary {
		last--
	}
	return l.writes[resumed].ended.Sub(l.writes[last].ended)
}
