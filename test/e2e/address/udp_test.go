//go:build e2e

package address_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const dnsPort = 53

// dnsSite is an Edge with two DNS servers, a and b, behind the example's binding.
type dnsSite struct {
	*framework.Edge
	addresses []netip.Addr
	servers   map[string]*framework.Process
}

func startDNSSite(t *testing.T, dataPlane string) *dnsSite {
	d := &dnsSite{Edge: framework.StartEdge(t, framework.EdgeOptions{Hosts: 2, DataPlane: dataPlane}), servers: map[string]*framework.Process{}}
	invitation := d.Kubectl(t, "peering", "invite", "peer", "--labels", "app=dns", "--uses", "2")
	for _, name := range []string{"a", "b"} {
		station := d.NewStation(t, name)
		d.servers[name] = framework.StartDNSBackend(t, name, station.Host, station.Address, dnsPort)
		framework.NewMachine(t, name, station.Host).Run(t, invitation, "--port=dns-tcp=53", "--port=dns=53/udp")
	}
	example, err := os.ReadFile(filepath.Join(framework.Root(t), "examples", "manifests", "dns-servers.yaml"))
	framework.Must(t, err)
	d.Apply(t, strings.Replace(string(example), "\nspec:\n", "\nspec:\n  provider: "+framework.EdgeProvider+"\n", 1))
	d.addresses = d.AwaitIngress(t, "dns")
	return d
}

func atDNSPort(address netip.Addr) string { return framework.HostPort(address.String(), dnsPort) }

// awaitAnswers waits until queries by UDP and by TCP, to each address, are answered by all of these servers and no other.
func awaitAnswers(t *testing.T, client *framework.Station, addresses []netip.Addr, want ...string) {
	t.Helper()
	for _, address := range addresses {
		for _, network := range []string{"udp", "tcp"} {
			framework.Eventually(t, fmt.Sprint(want, " to answer at ", address, " by ", network), func() error {
				var got []string
				for range 6 {
					name, err := client.WhoAnswersAt(network, atDNSPort(address))
					if err != nil {
						return err
					}
					got = append(got, name)
				}
				if slices.Sort(got); !slices.Equal(slices.Compact(got), want) {
					return fmt.Errorf("the answers came from %q", got)
				}
				return nil
			})
		}
	}
}

func (d *dnsSite) startQueries(t *testing.T, network string) *framework.Load {
	return framework.StartLoad(t, 50, func(context.Context) (string, error) {
		return d.Visitor.WhoAnswersAt(network, atDNSPort(d.addresses[0]))
	})
}

func TestAddressCarriesUDPAndTCPToDNSServers(t *testing.T) {
	t.Parallel()
	for _, dataPlane := range []string{"haproxy", "proxy"} {
		t.Run(dataPlane, func(t *testing.T) {
			t.Parallel()
			d := startDNSSite(t, dataPlane)
			awaitAnswers(t, d.Visitor, d.addresses, "a", "b")
			step(t, "a drain loses no query", d.checkDrain)
			step(t, "a flood", d.checkFlood)
			step(t, "a flow follows its address", d.checkLostHolder)
		})
	}
}

func (d *dnsSite) checkDrain(t *testing.T) {
	queries := d.startQueries(t, "udp")
	d.Kubectl(t, "peering", "drain", "a")
	d.servers["a"].Stop(t)
	awaitAnswers(t, d.Visitor, d.addresses, "b")
	d.servers["a"].Start(t)
	d.Kubectl(t, "peering", "undrain", "a")
	awaitAnswers(t, d.Visitor, d.addresses, "a", "b")
	queries.StopClean(t)
}

// checkFlood sends 20,000 queries, each from a port of its own.
func (d *dnsSite) checkFlood(t *testing.T) {
	const senders, queries = 8, 20_000
	framework.Exclusive(t)
	holder, overTCP := d.AwaitHolder(t, d.addresses[0]), d.startQueries(t, "tcp")
	var flood errgroup.Group
	for sender := range senders {
		flood.Go(func() error {
			return d.Visitor.Do(func() error {
				for i := sender; i < queries; i += senders {
					if err := askFromPort(10_000+i, d.addresses[0]); err != nil {
						return fmt.Errorf("query %d: %w", i, err)
					}
				}
				return nil
			})
		})
	}
	framework.Must(t, flood.Wait())
	overTCP.StopClean(t)

	open, limit := holder.Metric(t, "peer_balancer_udp_flows"), holder.Metric(t, "peer_balancer_udp_flow_limit")
	if evicted := holder.Metric(t, "peer_balancer_udp_flows_evicted_total"); open > limit || limit >= queries || open+evicted < queries {
		t.Errorf("after %d queries, %v of %v flows are open, and %v were evicted", queries, open, limit, evicted)
	}
	if descriptors := holder.Descriptors(t); descriptors > int(limit)+100 {
		t.Errorf("%d descriptors are open, with a limit of %v flows", descriptors, limit)
	}
	if errors := holder.Metric(t, "peer_balancer_backend_connection_errors_total", `protocol="TCP"`); errors > 0 {
		t.Errorf("%v connections to backends failed", errors)
	}
	// The server a failed its check while it was drained, which is no Event.
	if events := d.Kubectl(t, "events", "--for", "lbbinding/dns"); strings.Contains(events, "b fails the health check") {
		t.Errorf("a check failed:\n%s", events)
	}
}

func askFromPort(port int, address netip.Addr) error {
	conn, err := net.DialUDP("udp", &net.UDPAddr{Port: port}, net.UDPAddrFromAddrPort(netip.AddrPortFrom(address, dnsPort)))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	_, err = framework.WhoAnswers(conn)
	return err
}

func (d *dnsSite) checkLostHolder(t *testing.T) {
	flow, err := d.Visitor.DialOver("udp", atDNSPort(d.addresses[0]))
	framework.Must(t, err)
	defer func() { _ = flow.Close() }()
	_, err = framework.WhoAnswers(flow)
	framework.Must(t, err)

	d.AwaitHolder(t, d.addresses[0]).PowerOff(t)
	framework.Eventually(t, "the same socket to get answers again", func() error {
		_, err := framework.WhoAnswers(flow)
		return err
	})
	awaitAnswers(t, d.Visitor, d.addresses, "a", "b")
}

// checkUDP has a DNS server on each Node's node port, in the place of kube-proxy and its pods.
func (c *cluster) checkUDP(t *testing.T) {
	const nodePort = 30053
	service := newService("dns")
	service.Spec.Ports = []corev1.ServicePort{
		{Name: "udp", Protocol: corev1.ProtocolUDP, Port: dnsPort, NodePort: nodePort},
		{Name: "tcp", Protocol: corev1.ProtocolTCP, Port: dnsPort, NodePort: nodePort},
	}
	_, err := c.Kube.CoreV1().Services(metav1.NamespaceDefault).Create(t.Context(), service, metav1.CreateOptions{})
	framework.Must(t, err)
	for _, n := range c.nodes {
		framework.StartDNSBackend(t, n.Name, n.Host, n.Address, nodePort)
	}
	addresses := c.awaitServiceIngress(t, "dns", func(all []netip.Addr) bool { return len(all) > 0 })
	awaitAnswers(t, c.Visitor, addresses, "a", "b", "c")

	c.nodes[0].unhealthy.Store(true)
	awaitAnswers(t, c.Visitor, addresses, "b", "c")
	c.nodes[0].unhealthy.Store(false)
	c.Kubectl(t, "delete", "service", "dns")
	c.awaitSummary(t, "web", allWell)
}
