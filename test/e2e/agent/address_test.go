//go:build e2e

package agent

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// ip runs ip commands on a machine, or in the tests' own network namespace if host is nil.
func ip(t *testing.T, host *framework.Host, commands ...string) {
	t.Helper()
	_, err := framework.Run(framework.Command{Path: framework.Tool(t, "ip", ""), Host: host, Args: []string{"-batch", "-"}}, strings.Join(commands, "\n")+"\n")
	framework.Must(t, err)
}

// newLAN returns a machine with an interface "lan". The link's other end is in the tests' namespace, with the
// given name and address.
func newLAN(t *testing.T, name, prefix string) *framework.Host {
	host := framework.NewHost(t)
	ip(t, host, "link add name lan type veth peer name "+name+" netns 1", "link set lan up")
	ip(t, nil, "address add "+prefix+" dev "+name, "link set "+name+" up")
	t.Cleanup(func() { ip(t, nil, "link del "+name) })
	return host
}

// startWrappedOn starts an agent on a machine, with a webserver on port 80 as its command.
func (f *fixture) startWrappedOn(host *framework.Host, name string, flags ...string) *framework.Process {
	command := f.agentCommand(name, append(flags, "--name="+name, "--port=80", "--", f.webserver(), name, ":80")...)
	command.Host = host
	return framework.Start(f, command)
}

func (f *fixture) hasAddress(name, address string) func() error {
	return func() error {
		if got := f.peer(name).Spec.Addresses; !slices.Equal(got, []string{address}) {
			return fmt.Errorf("the addresses are %v", got)
		}
		return nil
	}
}

func TestAgentFollowsANewDHCPAddressAndNotTheFloatingOne(t *testing.T) {
	t.Parallel()
	const lease = " dev lan valid_lft 3600 preferred_lft 3600"
	host := newLAN(t, "lan4", "192.0.2.1/28")
	ip(t, host, "address add 192.0.2.2/28"+lease)
	f := newFixture(t, framework.ServerOptions{Address: "192.0.2.1"})
	// If the agent released its lease at any point, the peer would be deleted and come back with another UID.
	agent := f.startWrappedOn(host, "a", "--delete-after-release=0s")
	f.expect("a", v1alpha1.ReasonReady)
	before := f.peer("a")

	// Between two DHCP leases, the floating address is the only one that reaches the server.
	ip(t, host, "address add 192.0.2.9/32 dev lan", "address del 192.0.2.2/28 dev lan", "route add 192.0.2.0/28 dev lan metric 9")
	agent.Await(t, "the loss", logged(agent, "192.0.2.9 looks like a floating address"))
	framework.Must(t, f.hasAddress("a", "192.0.2.2")())

	ip(t, host, "address add 192.0.2.3/28"+lease)
	framework.Eventually(t, "the new address", f.hasAddress("a", "192.0.2.3"))
	f.expect("a", v1alpha1.ReasonReady)
	// The built-in proxy listens on the server's address.
	f.expectAnswers(strings.Replace(f.bind("web", ""), framework.Loopback, f.server.Address, 1), "a")
	if after := f.peer("a"); after.UID != before.UID || after.Status.Lease.Holder != before.Status.Lease.Holder {
		t.Errorf("the peer went from %+v to %+v", before, after)
	}
}

func TestAgentIgnoresAFloatingIPv6Address(t *testing.T) {
	t.Parallel()
	host := newLAN(t, "lan6", "2001:db8:6::1/64 nodad")
	ip(t, host, "address add 2001:db8:6::100/64 dev lan nodad")
	f := newFixture(t, framework.ServerOptions{Address: "2001:db8:6::1"})
	for name, floating := range map[string]string{"single": "2001:db8:6::2/128", "subnet": "2001:db8:6::3/64"} {
		ip(t, host, "address add "+floating+" dev lan nodad")
		agent := f.startWrappedOn(host, name)
		f.expect(name, v1alpha1.ReasonReady)
		framework.Must(t, f.hasAddress(name, "2001:db8:6::100")())
		agent.Stop(t)
		ip(t, host, "address del "+floating+" dev lan")
	}
}

const onlyListening = "the check tells only whether it listens"

// A container's published port is such a DNAT rule, which drops packets that come from loopback.
func TestDefaultProbeReachesAServiceBehindNAT(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{Address: framework.NewAddress(t)})
	machine, container := framework.NewHost(t), framework.NewHost(t)
	_, err := framework.Run(framework.Command{Path: framework.Tool(t, "nft", ""), Host: machine, Args: []string{"-f", "-"}},
		"table ip published { chain output { type nat hook output priority -100; tcp dport 80 dnat to "+container.Address+"; }; }\n")
	framework.Must(t, err)
	service := framework.Start(t, framework.Command{Path: f.webserver(), Host: container, Args: []string{"a", ":80"}})
	command := f.agentCommand("a", "--name=a", "--port=80")
	command.Host = machine
	agent := framework.Start(t, command)
	f.expect("a", v1alpha1.ReasonReady)
	agent.Await(t, "the warning", logged(agent, onlyListening))
	service.Kill(t)
	f.expect("a", v1alpha1.ReasonNotReady)
}

func TestDefaultProbeFindsAFrozenServiceOnTheMachinesAddress(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{Address: framework.NewAddress(t)})
	host := framework.NewHost(t)
	service := framework.Start(t, framework.Command{Path: f.webserver(), Host: host, Args: []string{"a", host.Address + ":80"}})
	service.Await(t, "the service", func() error { _, err := framework.Get(nil, "http://"+host.Address); return err })
	// Only the first connection is refused, as when the service starts in the middle of a check.
	_, err := framework.Run(framework.Command{Path: framework.Tool(t, "nft", ""), Host: host, Args: []string{"-f", "-"}},
		"table ip late { chain input { type filter hook input priority 0; tcp dport 80 limit rate 1/hour burst 1 packets reject with tcp reset; }; }\n")
	framework.Must(t, err)
	command := f.agentCommand("a", "--name=a", "--port=80", "--probe-timeout=4s", "--probe-failure-threshold=1", "--probe-success-threshold=2")
	command.Host = host
	agent := framework.Start(t, command)
	f.expect("a", v1alpha1.ReasonReady)
	service.Freeze(t)
	f.expect("a", v1alpha1.ReasonNotReady)
	if strings.Contains(agent.Log(), onlyListening) {
		t.Error("the agent said that it cannot find a frozen service")
	}
}

func TestAgentNamesTheProxyThatCaughtItsConnection(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{Address: framework.NewAddress(t)})
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
	defer proxy.Close()
	address := proxy.Listener.Addr().String()
	backend := framework.StartBackend(t, "a", framework.NewAddress(t))
	command := f.agentCommand("a", "--name=a", "--address="+backend.Address, fmt.Sprint("--port=", backend.Port), "--probe=http")
	command.Env = []string{"HTTPS_PROXY=http://user:s3cret@" + address, "HTTP_PROXY=http://" + address, "NO_PROXY=", "no_proxy="}
	agent := framework.Start(t, command)
	agent.Await(t, "the cause", logged(agent, address+", from HTTPS_PROXY; to connect directly, add "+f.server.Address+" to NO_PROXY"))
	if strings.Contains(agent.Log(), "s3cret") {
		t.Error("the proxy's password was logged")
	}

	// The agent's probe ignores the proxy, so following the advice about NO_PROXY is enough.
	agent.Env = append(agent.Env, "NO_PROXY="+f.server.Address)
	agent.Restart(t)
	f.expect("a", v1alpha1.ReasonReady)
}

// This simulates a VPN: it has its own link, and its addresses may lie inside the LAN's subnet.
func TestAgentKeepsToTheNetworkThatReachesTheServer(t *testing.T) {
	t.Parallel()
	host := newLAN(t, "vpn", "192.0.2.33/28")
	ip(t, host, "address add 192.0.2.34/28 dev lan")
	f := newFixture(t, framework.ServerOptions{Address: "192.0.2.33"})
	ip(t, host, "link add name other type veth peer name nowhere", "link set other up", "link set nowhere up",
		"address add 192.0.2.200/24 dev other valid_lft 3600 preferred_lft 3600")
	agent := f.startWrappedOn(host, "a")
	f.expect("a", v1alpha1.ReasonReady)
	framework.Must(t, f.hasAddress("a", "192.0.2.34")())

	// While the VPN is down, the route to the server is by the other link.
	ip(t, host, "address del 192.0.2.34/28 dev lan")
	agent.Await(t, "the loss", logged(agent, "192.0.2.200 is on another network"))
	f.expect("a", v1alpha1.ReasonLeaseExpired)
	ip(t, host, "address add 192.0.2.34/28 dev lan")
	f.expect("a", v1alpha1.ReasonReady)
	framework.Must(t, f.hasAddress("a", "192.0.2.34")())
}
