//go:build e2e

// Package packages tests the .deb packages, their units and --enable-service under real systemd.
package packages

import (
	"fmt"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/system/machine"
)

func TestMain(m *testing.M) { framework.Main(m) }

const (
	server   = "peer-apiserver"
	balancer = "peer-balancer"
	agent    = "peer-agent"
	plugin   = "kubectl-peering"

	packagesPage = "docs/packages.md"

	floatingAddress = "192.0.2.100"
	// floatingURL has a port below 1024, so that the balancer needs its capability to bind.
	floatingURL = "http://" + floatingAddress + ":80"

	kubectl = "kubectl --kubeconfig /var/lib/peer-apiserver/admin.kubeconfig "
	// agentFlags has a longer lease than the default of 2 s, which could lapse on a busy machine.
	agentFlags = " --port http=8080 --lease-duration 10s --beside-unit app.service"
)

// services are the packages that have a unit.
var services = []string{server, balancer, agent}

// debian has libnss-systemd, as an ordinary installation does. With it, a unit's DynamicUser looks like a real user.
var debian = machine.Image{Installed: []string{"busybox", "bash-completion", "libnss-systemd"}, Downloaded: []string{"haproxy"}}

// site is a network whose first machine runs a standalone server from its package.
type site struct {
	*machine.Network
	first *machine.Machine
}

func newSite(t *testing.T, morePackages ...string) site {
	t.Helper()
	s := site{Network: machine.NewNetwork(t)}
	s.first = s.Boot(t, "a", "192.0.2.11", debian)
	install(t, s.first, append(morePackages, server, plugin)...)
	s.first.Run(t, "peer-apiserver --standalone --bind-address 192.0.2.11 --enable-service")
	return s
}

// newServingSite has all the programs on one machine, which answers at floatingURL.
func newServingSite(t *testing.T) site {
	t.Helper()
	s := newSite(t, balancer, agent)
	s.serve(t, s.first)
	s.bind(t)
	awaitTraffic(t, floatingURL, "a")
	return s
}

func install(t *testing.T, m *machine.Machine, packages ...string) {
	t.Helper()
	script := "apt-get install --yes"
	for _, name := range packages {
		script += " ./" + name + "_*.deb"
	}
	if out, err := m.Try(script); err != nil {
		t.Fatalf("%v\n%s\nThe packages come from `make dist`.", err, out)
	}
}

// startApp starts app.service, which answers on port 8080 with the machine's name.
func startApp(t *testing.T, m *machine.Machine) {
	t.Helper()
	m.WriteFile(t, "/srv/index.html", m.Name)
	m.WriteFile(t, "/etc/systemd/system/app.service", `[Unit]
# Some services have this. An agent that came both after them and before this target would make a cycle.
After=multi-user.target
[Service]
ExecStart=/bin/busybox httpd -f -p `+m.Address+`:8080 -h /srv
[Install]
WantedBy=multi-user.target
`)
	m.Run(t, "systemctl enable --now app")
}

// invite returns the command that "kubectl peering invite" prints.
func (s site) invite(t *testing.T, args string) string {
	t.Helper()
	return s.first.Run(t, kubectlPeering+"invite "+args+" 2>/dev/null | tail -n 1")
}

// kubectlPeering is the plug-in, which must come before kubectl's flags.
const kubectlPeering = "kubectl peering --kubeconfig /var/lib/peer-apiserver/admin.kubeconfig "

// serve makes a machine both a balancer host and a peer.
func (s site) serve(t *testing.T, m *machine.Machine) {
	t.Helper()
	m.Run(t, s.invite(t, "balancer --provider edge")+" --enable-service")
	s.joinPeer(t, m)
}

func (s site) joinPeer(t *testing.T, m *machine.Machine) {
	t.Helper()
	startApp(t, m)
	m.Run(t, s.invite(t, "peer --labels app=web")+agentFlags+" --enable-service")
	s.awaitPeer(t, m.Name, "Ready")
}

// bind puts the peers behind floatingURL.
func (s site) bind(t *testing.T) {
	t.Helper()
	s.first.Run(t, kubectl+`patch lbprovider edge -p '{"spec": {"addresses": ["`+floatingAddress+`"], "announce": "Layer2"}}'`)
	applyBinding(t, s.first)
}

func applyBinding(t *testing.T, m *machine.Machine) {
	t.Helper()
	m.Run(t, kubectl+`apply -f - <<EOF
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: web}
spec:
  provider: edge
  peerSelector:
    matchLabels: {app: web}
  ports: [{port: 80, targetPort: http}]
EOF`)
}

// awaitPeer waits until a peer's Ready condition has this reason.
func (s site) awaitPeer(t *testing.T, name, reason string) {
	t.Helper()
	s.first.Await(t, kubectl+"get peerendpoint "+name+` -o jsonpath='<{.status.conditions[?(@.type=="Ready")].reason}>'`, "<"+reason+">")
}

func awaitTraffic(t *testing.T, url string, peers ...string) {
	t.Helper()
	framework.Eventually(t, "traffic", func() error { return framework.Reaches(url, peers...) })
}

// expect fails the test unless the script prints exactly this. Its exit status does not count.
func expect(t *testing.T, m *machine.Machine, script, want string) {
	t.Helper()
	if got, _ := m.Try(script); strings.TrimSpace(got) != want {
		t.Errorf("on %s, %s printed:\n%s\nwant:\n%s", m.Name, script, got, want)
	}
}

// expectUnit checks whether a unit is active and whether it is enabled, as in "inactive disabled".
func expectUnit(t *testing.T, m *machine.Machine, unit, want string) {
	t.Helper()
	expect(t, m, fmt.Sprintf("echo $(systemctl is-active %s) $(systemctl is-enabled %[1]s)", unit), want)
}

func mainPID(t *testing.T, m *machine.Machine, unit string) string {
	t.Helper()
	pid := m.Run(t, "systemctl show --value --property MainPID "+unit)
	if pid == "0" {
		t.Fatalf("%s does not run on %s", unit, m.Name)
	}
	return pid
}
