//go:build e2e

package packages

import (
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/system/machine"
)

// refused runs a command that must fail, and say all these things.
func refused(t *testing.T, m *machine.Machine, command string, parts ...string) {
	t.Helper()
	out, err := m.Try(command)
	if err == nil {
		t.Errorf("%s succeeded", command)
	} else if err := framework.HasText(out, parts...); err != nil {
		t.Error(err)
	}
}

func TestABadTokenLeavesNothingEnabled(t *testing.T) {
	s := newSite(t)
	b := s.Boot(t, "b", "192.0.2.12", debian)
	install(t, b, services...)
	startApp(t, b)
	for _, c := range []struct{ unit, invite, flags string }{
		{agent, "peer", agentFlags}, {balancer, "balancer --provider edge", ""}, {server, "replica", ""},
	} {
		t.Run(c.unit, func(t *testing.T) {
			withdrawn := s.invite(t, c.invite)
			s.first.Run(t, kubectl+"delete invitations --all --all-namespaces")
			refused(t, b, withdrawn[:len(withdrawn)-20]+c.flags+" --enable-service", "token")
			refused(t, b, withdrawn+c.flags+" --enable-service", c.unit+".service did not start", "token")
			expectUnit(t, b, c.unit, "inactive disabled")
			expect(t, b, "find /etc/"+c.unit+" /etc/systemd/system /run/peer-* -not -type d -path '*"+c.unit+"*' 2>/dev/null", "")

			// The failure must not stand in the way of a good token.
			good := s.invite(t, c.invite)
			b.Run(t, good+c.flags+" --enable-service")
			expectUnit(t, b, c.unit, "active enabled")
			// A token is pa1.ROLE.NAMESPACE.NAME.SECRET and more.
			secret := strings.Split(framework.TokenIn(good), ".")[4]
			expect(t, b, "grep -rlsF -D skip "+secret+" /etc /run /var/lib/peer-* /proc/"+mainPID(t, b, c.unit)+"/{cmdline,environ}; journalctl | grep -F "+secret, "")
		})
	}
}

func TestEnableServiceAgain(t *testing.T) {
	s := newServingSite(t)
	a := s.first

	t.Run("passes any flag unchanged and keeps other variables", func(t *testing.T) {
		const flag = `--probe-command=true "a  b" 'c' $HOME ${HOME} %n \\ \n # ; ` + "`true`"
		a.WriteFile(t, "/root/flag", flag)
		a.Run(t, `echo KEPT=yes >>/etc/peer-agent/env; peer-agent --probe exec "$(cat flag)"`+agentFlags+" --enable-service")
		pid := mainPID(t, a, agent)
		expect(t, a, `tr '\0' '\n' </proc/`+pid+"/cmdline | grep probe-command", flag)
		expect(t, a, `tr '\0' '\n' </proc/`+pid+"/environ | grep KEPT", "KEPT=yes")
		s.awaitPeer(t, "a", "Ready")
	})

	t.Run("puts the former flags back after a failure", func(t *testing.T) {
		for _, c := range []struct{ unit, flags, cause string }{
			{server, "--standalone --bind-address 192.0.2.11 --secure-port 8080", "address already in use"},
			{balancer, "--state-dir /var/lib/elsewhere --join " + framework.TokenIn(s.invite(t, "balancer --provider edge")), "read-only file system"},
			{agent, "--port http=8080 --state-dir /root/state", "has not joined"},
		} {
			list := "cat /etc/" + c.unit + "/env /etc/systemd/system/peer-agent.service.d/*"
			settings := a.Run(t, list)
			refused(t, a, c.unit+" "+c.flags+" --enable-service", "keeps its former settings", c.cause)
			expect(t, a, list, settings)
			a.Await(t, "systemctl is-active "+c.unit)
		}
		awaitTraffic(t, floatingURL, "a")
	})

	for _, c := range []struct{ role, invite, flags string }{
		{"peer", "peer --labels app=web", agentFlags}, {"balancer", "balancer --provider edge", ""},
	} {
		t.Run("uses a token only after the revocation of a "+c.role, func(t *testing.T) {
			listKeys := kubectl + `get credentials -A -o jsonpath='{.items[*].spec}'`
			keys := a.Run(t, listKeys)
			a.Run(t, s.invite(t, c.invite)+c.flags+" --enable-service")
			expect(t, a, listKeys, keys)

			a.Run(t, kubectlPeering+"revoke a --role "+c.role)
			a.Run(t, s.invite(t, c.invite)+c.flags+" --enable-service")
			if a.Run(t, listKeys) == keys {
				t.Error("the machine has kept its revoked key")
			}
			s.awaitPeer(t, "a", "Ready")
			a.Await(t, kubectl+"get lbbinding web --no-headers", " 1/1 ", " Ready")
			awaitTraffic(t, floatingURL, "a")
		})
	}

	t.Run("refuses a token beside a kubeconfig that would hide the new key", func(t *testing.T) {
		const kubeconfig = "/etc/peer-agent/kubeconfig"
		pid := mainPID(t, a, agent)
		a.Run(t, "touch "+kubeconfig)
		defer a.Run(t, "rm "+kubeconfig)
		refused(t, a, s.invite(t, "peer")+agentFlags+" --enable-service", "delete "+kubeconfig)
		if mainPID(t, a, agent) != pid {
			t.Error("the agent was restarted")
		}
	})

	t.Run("drops a --beside-unit that is left out", func(t *testing.T) {
		a.Run(t, "peer-agent --port http=8080 --enable-service; systemctl stop app")
		expectUnit(t, a, agent, "active enabled")
		expect(t, a, "find /etc/systemd/system -not -type d -path '*peer-agent*'", "/etc/systemd/system/multi-user.target.wants/peer-agent.service")
	})
}

func TestAHangupUndoesEnableService(t *testing.T) {
	s := newSite(t, balancer)
	a, join := s.first, s.invite(t, "balancer --provider edge")
	a.Run(t, "systemctl stop peer-apiserver")
	a.Run(t, "systemd-run --unit session "+join+" --enable-service")
	a.Await(t, "test -e /run/peer-balancer.token; journalctl --unit peer-balancer", "Cannot join yet")
	a.Run(t, "kill -HUP "+mainPID(t, a, "session"))
	a.Await(t, "! systemctl is-active session")
	expectUnit(t, a, balancer, "inactive disabled")
	expect(t, a, "find /etc/peer-balancer /run/peer-* -type f 2>/dev/null", "")
}

// Two members of etcd need each other, so undoing this start would cost the first replica its quorum.
func TestAHangupKeepsAReplicaThatHasJoined(t *testing.T) {
	s := newSite(t)
	b := s.Boot(t, "b", "192.0.2.12", debian)
	install(t, b, server)
	// Without the socket, systemd never hears that the server is ready.
	b.WriteFile(t, "/etc/systemd/system/peer-apiserver.service.d/silent.conf", "[Service]\nUnsetEnvironment=NOTIFY_SOCKET\n")
	b.Run(t, "systemctl daemon-reload; systemd-run --unit session "+s.invite(t, "replica")+" --enable-service")
	b.Await(t, "cat /var/lib/peer-apiserver/pki/membership.json", "Voter")
	b.Run(t, "kill -HUP "+mainPID(t, b, "session"))
	b.Await(t, "! systemctl is-active session && journalctl --unit session", "stays enabled")
	expectUnit(t, b, server, "activating enabled")
	expect(t, b, "ls /run/peer-apiserver.token 2>/dev/null; grep -e --join /etc/peer-apiserver/env", "")
	applyBinding(t, s.first)
}

func TestABootstrapFileMustBeReadableByTheService(t *testing.T) {
	a := machine.NewNetwork(t).Boot(t, "a", "192.0.2.11", debian)
	install(t, a, balancer)
	startApp(t, a)
	const file = "/etc/peer-balancer/web.yaml"
	a.WriteFile(t, file, `apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: web}
spec:
  addresses: [`+floatingAddress+`]
  peerSelector:
    matchLabels: {app: web}
  ports: [{port: 80, targetPort: http}]
  healthCheck:
    tcpSocket: {port: http}
---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: a, labels: {app: web}}
spec:
  addresses: [192.0.2.11]
  ports: [{name: http, port: 8080}]
`)
	const enable = "peer-balancer --bootstrap " + file + " --enable-service"
	refused(t, a, "chmod 600 "+file+"; "+enable, "--bootstrap", file)
	expectUnit(t, a, balancer, "inactive disabled")
	a.Run(t, "chgrp peer-balancer "+file+"; chmod 640 "+file+"; "+enable)
	awaitTraffic(t, floatingURL, "a")
}

// People forget --enable-service, press Ctrl-C, and run the command again.
func TestEnableServiceAfterARunAsRoot(t *testing.T) {
	s := newSite(t, balancer, agent)
	a := s.first
	s.joinPeer(t, a)
	command := s.invite(t, "balancer --provider edge")
	a.Run(t, "systemd-run --unit terminal --property KillMode=process --property KillSignal=SIGINT "+command)
	s.bind(t)
	awaitTraffic(t, floatingURL, "a")
	a.Run(t, "systemctl stop terminal")

	kill := "kill " + a.Run(t, "cat /var/lib/peer-balancer/haproxy/haproxy.pid")
	refused(t, a, command+" --enable-service", "HAProxy is still running as root", kill)
	awaitTraffic(t, floatingURL, "a")
	a.Run(t, kill)
	a.Await(t, "! pgrep --full unix@master.soc[k]")
	a.Run(t, command+" --enable-service")
	awaitTraffic(t, floatingURL, "a")

	t.Log("Root's files in a directory that is the service's already.")
	for _, unit := range []string{agent, balancer} {
		a.Run(t, "systemctl stop "+unit+"; chown root: /var/lib/"+unit+"/machine.json; systemctl start "+unit)
	}
	s.awaitPeer(t, "a", "Ready")
	s.awaitPeer(t, "a --namespace peer-system", "Ready")
}
