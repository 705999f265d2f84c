//go:build e2e

package address_test

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const allWell = "ready=3 failing=0 Ready"

func TestAddressServicesOnBareMetal(t *testing.T) {
	t.Parallel()
	for _, dataPlane := range []string{"haproxy", "proxy"} {
		t.Run(dataPlane, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, dataPlane)
			web := c.movesIntoANewPool(t)
			t.Run("two on port 443", func(t *testing.T) { c.checkOwnAddresses(t, web) })
			t.Run("sharing", func(t *testing.T) { c.checkSharing(t, web) })
			t.Run("families", c.checkFamilies)
			t.Run("PROXY protocol", c.checkProxyProtocol)
			t.Run("UDP and TCP on one port", c.checkUDP)
			t.Run("warnings", c.checkWarnings)
			t.Run("Local", c.checkLocal)
			t.Run("a dead Node", func(t *testing.T) { c.checkDeadNode(t, web) })
			t.Run("all Nodes failing", func(t *testing.T) { c.checkAllNodesFailing(t, web) })
		})
	}
}

// movesIntoANewPool creates the Service web, adds the pool, and returns the address that web gets from it.
func (c *cluster) movesIntoANewPool(t *testing.T) netip.Addr {
	c.nodes[0].unhealthy.Store(true)
	onHost := c.expose(t, newService("web"))[0]
	// With no pool there is no check.
	c.awaitNodes(t, urlOf(onHost, 443), "web", "a", "b", "c")

	c.addPool(t)
	web := c.awaitServiceIngress(t, "web", func(all []netip.Addr) bool { return slices.Equal(all, []netip.Addr{c.Spare4(0)}) })[0]
	c.awaitNodes(t, urlOf(web, 443), "web", "b", "c")
	c.nodes[0].unhealthy.Store(false)
	c.awaitSummary(t, "web", allWell)
	return web
}

func (c *cluster) checkOwnAddresses(t *testing.T, web netip.Addr) {
	fixed := newService("fixed")
	fixed.Spec.LoadBalancerIP = c.Spare4(14).String()
	if got := c.expose(t, fixed); !slices.Equal(got, []netip.Addr{c.Spare4(14)}) {
		t.Errorf("the Service has %v, want its loadBalancerIP", got)
	}
	shop := c.expose(t, newService("shop"))[0]
	for name, address := range map[string]netip.Addr{"web": web, "shop": shop, "fixed": c.Spare4(14)} {
		c.awaitNodes(t, urlOf(address, 443), name, "a", "b", "c")
	}
}

func (c *cluster) checkSharing(t *testing.T, web netip.Addr) {
	mail := newService("mail", v1alpha1.AnnotationAddresses, web.String())
	mail.Spec.Ports[0].Port = 25
	if got := c.expose(t, mail); !slices.Equal(got, []netip.Addr{web}) {
		t.Errorf("the Service has %v, want %v", got, web)
	}
	c.awaitNodes(t, urlOf(web, 25), "mail", "a", "b", "c")

	c.create(t, newService("clash", v1alpha1.AnnotationAddresses, web.String()))
	c.awaitWarning(t, "clash", "SyncLoadBalancerFailed", "443")
	c.Kubectl(t, "delete", "service", "clash", "mail")
	c.awaitNodes(t, urlOf(web, 443), "web", "a", "b", "c")
}

func (c *cluster) checkFamilies(t *testing.T) {
	six, both := newService("six"), newService("both")
	six.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv6Protocol}
	both.Spec.IPFamilyPolicy, both.Spec.LoadBalancerIP = new(corev1.IPFamilyPolicyRequireDualStack), c.Spare4(13).String()

	addresses := c.expose(t, six)
	if len(addresses) != 1 || !addresses[0].Is6() {
		t.Fatalf("the IPv6 Service has %v", addresses)
	}
	c.awaitNodes(t, urlOf(addresses[0], 443), "six", "a", "b", "c")

	if addresses = c.expose(t, both); len(addresses) != 2 || addresses[0] != c.Spare4(13) || !addresses[1].Is6() {
		t.Fatalf("the dual-stack Service has %v, want its loadBalancerIP and an IPv6 address", addresses)
	}
	for _, address := range addresses {
		c.awaitNodes(t, urlOf(address, 443), "both", "a", "b", "c")
	}
}

// awaitClientSeen waits until the Nodes behind an address are told the client's own.
func (c *cluster) awaitClientSeen(t *testing.T, address netip.Addr) {
	t.Helper()
	framework.Eventually(t, "the pods to see the client", func() error {
		got, err := c.Visitor.Get(urlOf(address, 443) + "/client")
		if err == nil && got != c.Visitor.Address {
			err = fmt.Errorf("they see %s, want %s", got, c.Visitor.Address)
		}
		return err
	})
}

func (c *cluster) checkProxyProtocol(t *testing.T) {
	c.awaitClientSeen(t, c.expose(t, newService("proxied", v1alpha1.AnnotationProxyProtocol, "true"))[0])
	// kube-proxy would fail a check that began with the header.
	c.awaitSummary(t, "proxied", allWell)
}

func (c *cluster) checkWarnings(t *testing.T) {
	const typo = v1alpha1.GroupName + "/proxy-protocoll"
	c.create(t, newService("typo", typo, "true", v1alpha1.AnnotationProvider, "egde"))
	c.awaitWarning(t, "typo", "UnknownAnnotation", typo)
	c.awaitWarning(t, "typo", "SyncLoadBalancerFailed", v1alpha1.AnnotationProvider, `"egde"`)

	c.Kubectl(t, "annotate", "--overwrite", "service", "typo", v1alpha1.AnnotationProvider+"="+framework.EdgeProvider)
	address := c.awaitServiceIngress(t, "typo", func(all []netip.Addr) bool { return len(all) > 0 })[0]
	c.Kubectl(t, "annotate", "--overwrite", "service", "typo", v1alpha1.AnnotationProvider+"=other", v1alpha1.AnnotationHealthCheck+"=off")
	c.awaitWarning(t, "typo", "LoadBalancerProviderChanged", `"other"`)
	c.awaitWarning(t, "typo", "SyncLoadBalancerFailed", v1alpha1.AnnotationHealthCheck)
	c.awaitNodes(t, urlOf(address, 443), "typo", "a", "b", "c")
}

func (c *cluster) checkLocal(t *testing.T) {
	local := newService("local")
	local.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	address := c.expose(t, local)[0]
	c.awaitSummary(t, "local", "ready=0 failing=3 ChecksFailing")
	c.AwaitHolder(t, address)
	if answer, err := c.Visitor.Get(urlOf(address, 443)); err == nil {
		t.Errorf("with no pod on any Node, the client reached %s", answer)
	}

	c.nodes[0].hasPods.Store(true)
	c.awaitNodes(t, urlOf(address, 443), "local", "a")
	session := c.Visitor.OpenSession(t, framework.HostPort(address.String(), 443))
	c.nodes[0].hasPods.Store(false)
	c.nodes[1].hasPods.Store(true)
	c.awaitNodes(t, urlOf(address, 443), "local", "b")
	c.awaitSummary(t, "local", "ready=1 failing=2 Ready")
	// A terminating pod finishes its connections.
	session.Expect(t, "local@a")
}

func (c *cluster) checkDeadNode(t *testing.T, web netip.Addr) {
	unchecked := c.expose(t, newService("unchecked", v1alpha1.AnnotationHealthCheck, v1alpha1.HealthCheckNone))[0]
	// One Node's machine is lost. Another's kube-proxy is stuck, and its node ports still answer.
	c.nodes[0].Cut(t)
	c.nodes[1].unhealthy.Store(true)
	c.awaitSummary(t, "web", "ready=1 failing=2 Ready")
	c.awaitNodes(t, urlOf(web, 443), "web", "c")

	c.nodes[0].Heal(t)
	c.awaitNodes(t, urlOf(web, 443), "web", "a", "c")
	c.awaitNodes(t, urlOf(unchecked, 443), "unchecked", "a", "b", "c")
	c.nodes[1].unhealthy.Store(false)
	c.awaitSummary(t, "web", allWell)
}

func (c *cluster) checkAllNodesFailing(t *testing.T, web netip.Addr) {
	url := urlOf(web, 443)
	c.awaitNodes(t, url, "web", "a", "b", "c")
	var sessions []*framework.Session
	for range c.nodes {
		sessions = append(sessions, c.Visitor.OpenSession(t, framework.HostPort(web.String(), 443)))
	}

	// The hosts need no server for this.
	c.Replicas[0].Freeze(t)
	c.nodes[0].unhealthy.Store(true)
	c.nodes[1].unhealthy.Store(true)
	c.awaitNodes(t, url, "web", "c")
	clients := framework.StartLoad(t, 50, func(context.Context) (string, error) { return c.Visitor.Get(url) })
	c.nodes[2].unhealthy.Store(true)
	c.awaitNodes(t, url, "web", "a", "b", "c")
	clients.StopClean(t)
	c.Replicas[0].Resume(t)

	const degraded = "ready=3 failing=3 Ready AllNodesFailing"
	c.awaitSummary(t, "web", degraded)
	c.awaitWarning(t, "web", v1alpha1.ReasonAllNodesFailing, "10256", v1alpha1.AnnotationHealthCheck)

	c.create(t, newService("chosen", v1alpha1.AnnotationHealthCheck, "{httpGet: {port: 10256, path: /healthz}, periodSeconds: 1}"))
	c.awaitClientSeen(t, c.expose(t, newService("late", v1alpha1.AnnotationProxyProtocol, "true"))[0])
	c.awaitSummary(t, "late", degraded)
	c.awaitSummary(t, "chosen", "ready=0 failing=3 ChecksFailing")

	c.nodes[1].unhealthy.Store(false)
	c.awaitSummary(t, "web", "ready=1 failing=2 Ready")
	c.awaitNodes(t, url, "web", "b")
	for _, session := range sessions {
		framework.Must(t, session.Check())
	}
}
