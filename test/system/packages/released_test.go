//go:build e2e

package packages

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/system/machine"
)

func TestHandInstalledReleaseMovesToThePackages(t *testing.T) {
	s := site{Network: machine.NewNetwork(t)}
	a := s.Boot(t, "a", "192.0.2.11", debian)
	s.first = a
	const (
		url           = "http://192.0.2.11:80"
		serverFlags   = " --standalone --bind-address 192.0.2.11 --provider-config /etc/peer-apiserver/providers.yaml"
		balancerFlags = " --bind-address 192.0.2.11"
		peerFlags     = " --port http=8080 --lease-duration 10s"
	)

	// This is the released manual's way. That release had no unit for the server.
	for _, program := range services {
		binary, err := os.ReadFile(framework.Released(t, program))
		framework.Must(t, err)
		a.WriteFile(t, "/usr/local/bin/"+program, string(binary))
	}
	for _, unit := range []string{agent, balancer} {
		text, err := os.ReadFile(filepath.Join("testdata", "released", unit+".service"))
		framework.Must(t, err)
		a.WriteFile(t, "/etc/systemd/system/"+unit+".service", string(text))
	}
	a.WriteFile(t, "/etc/systemd/system/peer-apiserver.service",
		"[Service]\nExecStart=/usr/local/bin/peer-apiserver --data-dir /var/lib/peer-apiserver"+serverFlags+"\n[Install]\nWantedBy=multi-user.target\n")
	a.WriteFile(t, "/etc/peer-apiserver/providers.yaml", `apiVersion: config.peer-apiserver.io/v1alpha1
kind: ProviderConfiguration
providers:
- name: edge
  remote: {urls: ["https://192.0.2.11:7443"]}
`)
	a.WriteFile(t, "/etc/peer-balancer/env", "PEER_BALANCER_FLAGS="+balancerFlags+"\n")
	a.WriteFile(t, "/etc/peer-agent/env", "PEER_AGENT_FLAGS="+peerFlags+"\n")
	startApp(t, a)
	a.Run(t, "chmod +x /usr/local/bin/peer-*; systemctl enable --now peer-apiserver")
	a.Await(t, kubectl+"get --raw /readyz")
	a.Run(t, `apt-get install --yes haproxy; systemctl disable --now haproxy
useradd --system peer-balancer
peer-apiserver issue balancer a --data-dir /var/lib/peer-apiserver --address 192.0.2.11 --output a/
install -D -m 640 -g peer-balancer -t /etc/peer-balancer/pki a/*
peer-apiserver issue peer a --data-dir /var/lib/peer-apiserver --labels app=web --output /etc/peer-agent/kubeconfig
systemctl enable --now peer-balancer peer-agent`)
	applyBinding(t, a)
	awaitTraffic(t, url, "a")

	const listPIDs = "systemctl show --property MainPID peer-apiserver peer-balancer peer-agent"
	pids := a.Run(t, listPIDs)
	load := framework.StartHTTPLoad(t, 20, url)
	install(t, a, services...)
	expect(t, a, listPIDs, pids)
	// dpkg takes this for an upgrade, which restarts only the package's own units.
	a.Run(t, "dpkg --install ./peer-{apiserver,balancer,agent}_*.deb")
	expect(t, a, listPIDs, pids)
	refused(t, a, "/usr/bin/peer-balancer"+balancerFlags+" --enable-service", "/etc/systemd/system/peer-balancer.service is not the package's unit")

	steps := framework.CodeUnder(t, packagesPage, "From programs that you installed by hand", "sh")
	removeOld, shareKubeconfig := steps[0], steps[1]
	move := func(program, prepare, flags string) {
		t.Helper()
		a.Run(t, strings.ReplaceAll(removeOld, balancer, program)+prepare+"\n/usr/bin/"+program+flags+" --enable-service")
		expect(t, a, "readlink /proc/"+mainPID(t, a, program)+"/exe", "/usr/bin/"+program)
	}
	move(server, "", serverFlags)
	move(balancer, "", balancerFlags)
	a.Await(t, kubectl+"get lbbinding web --no-headers", " 1/1 ", " Ready")
	load.StopClean(t)
	// This drains the only peer.
	move(agent, shareKubeconfig, peerFlags+" --beside-unit app.service")
	awaitTraffic(t, url, "a")

	a.Reboot(t)
	s.awaitPeer(t, "a", "Ready")
	awaitTraffic(t, url, "a")
	for _, unit := range services {
		expectUnit(t, a, unit, "active enabled")
	}
}
