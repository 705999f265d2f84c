// Package conformance tests a provider.Provider against the contract. Call Run
// from a test; each rule is a subtest, so `go test -run` and `-skip` select them.
package conformance

import (
	"net/netip"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Config describes the provider under test.
type Config struct {
	// New returns a provider. It is called once for each subtest, and registers
	// its own cleanup with t. It may call t.Parallel. The suite's balancers are in
	// the namespace "default".
	New func(t *testing.T) provider.Provider

	// Restart returns a new provider for the same balancers, as after a restart of the server,
	// and stops the old one if necessary. Leave it nil only if the balancers stop when the
	// provider does.
	Restart func(t *testing.T, old provider.Provider) provider.Provider

	// Traffic says that the balancers carry TCP on this machine. They must listen
	// on an IPv4 loopback address by default, and on ::1 when asked. Clients
	// connect from several addresses of 127.0.0.0/8, which requires Linux.
	Traffic bool

	// Targets is for a provider that cannot set Traffic. It returns the addresses that a
	// balancer would send new connections to, read from the system behind the provider.
	// Backends then have addresses in 192.0.2.0/24, which the suite never dials. With neither
	// Traffic nor Targets, the suite checks only the results of the calls.
	Targets func(t *testing.T, ref provider.Ref) []netip.Addr

	// StrictChecks says that under a health check a backend gets no connection before its first
	// pass, and that no other change lets a failing one in. It needs Traffic.
	StrictChecks bool

	// SendExpect says that health checks honour tcpSocket.send, sendHex and expect. It needs Traffic.
	SendExpect bool

	// Reports says that the provider is a provider.BackendReporter. It needs Traffic.
	Reports bool

	// Services says that the provider checks the Nodes of a Service as Spec.EffectiveHealthCheck, FailsOpen
	// and KeepsFailedConnections say, and reaches them in the Service's IP families. It needs Reports.
	Services bool

	// Standbys says that the provider honours Spec.BackupSelector and Backend.Standby. It needs StrictChecks.
	Standbys bool

	// ConnectionLimits says that the provider honours Spec.MaxConnectionsPerBackend. It needs Traffic.
	ConnectionLimits bool

	// UDP says that the balancers also carry UDP, as they carry TCP under Traffic. It needs StrictChecks.
	UDP bool
}

// Run runs every test that applies to the provider.
func Run(t *testing.T, config Config) {
	if (config.StrictChecks || config.SendExpect || config.Reports || config.ConnectionLimits) && !config.Traffic {
		t.Fatal("Config.StrictChecks, SendExpect, Reports and ConnectionLimits need Config.Traffic")
	}
	if (config.Standbys || config.UDP) && !config.StrictChecks {
		t.Fatal("Config.Standbys and UDP need Config.StrictChecks")
	}
	if config.Services && !config.Reports {
		t.Fatal("Config.Services needs Config.Reports")
	}
	canSeeTargets := config.Traffic || config.Targets != nil
	for _, test := range []struct {
		name    string
		applies bool
		run     func(*fixture)
	}{
		{"AbsentBalancer", true, absentBalancer},
		{"Idempotence", true, idempotence},
		{"EmptySet", true, emptySet},
		{"MissingTargetPort", true, missingTargetPort},
		{"ConcurrentBalancers", true, concurrentBalancers},
		{"Adoption", true, adoption},
		{"BackendStates", canSeeTargets, backendStates},

		{"Weights", config.Traffic, weights},
		{"LeastConnections", config.Traffic, leastConnections},
		{"Affinity", config.Traffic, affinity},
		{"SourceRanges", config.Traffic, sourceRanges},
		{"ProxyProtocol", config.Traffic, proxyProtocol},
		{"HalfClose", config.Traffic, halfClose},
		{"IPv6", config.Traffic, ipv6},
		{"SeveralListeners", config.Traffic, severalListeners},
		{"ListenerConflict", config.Traffic, listenerConflict},
		{"DeadBackend", config.Traffic, deadBackend},
		{"MembershipChanges", config.Traffic, membershipChanges},
		{"Drain", config.Traffic, drain},
		{"DrainTimeout", config.Traffic, drainTimeout},
		{"HealthCheck", config.Traffic, healthCheck},
		{"IdleTimeout", config.Traffic, idleTimeout},

		{"FirstCheck", config.StrictChecks, firstCheck},
		{"FailingStaysOut", config.StrictChecks, failingStaysOut},
		{"AddedCheck", config.StrictChecks, addedCheck},

		{"SendExpect", config.SendExpect, sendExpect},
		{"SendAlone", config.SendExpect, sendAlone},

		{"ReportOfAbsentBalancer", config.Reports, reportOfAbsentBalancer},
		{"ReportedVerdicts", config.Reports, reportedVerdicts},
		{"ReportedConnections", config.Reports, reportedConnections},
		{"WatchBackends", config.Reports, watchBackends},

		{"DefaultCheck", config.Services, defaultCheck},
		{"DefaultCheckAdded", config.Services, defaultCheckAdded},
		{"DefaultCheckNeverPassed", config.Services, defaultCheckNeverPassed},
		{"ChosenCheck", config.Services, chosenCheck},
		{"LocalService", config.Services, localService},
		{"ServiceFamilies", config.Services, serviceFamilies},

		{"Standbys", config.Standbys, standbys},
		{"StandbyFollowsChecks", config.Standbys, standbyFollowsChecks},
		{"StandbyChangesSides", config.Standbys, standbyChangesSides},

		{"ConnectionLimit", config.ConnectionLimits, connectionLimit},
		{"ConnectionLimitWaitEnds", config.ConnectionLimits, connectionLimitWaitEnds},
		{"ConnectionLimitChanges", config.ConnectionLimits, connectionLimitChanges},
		{"WaitingClientsFollowChanges", config.ConnectionLimits, waitingClientsFollowChanges},
		{"ConnectionLimitWithStandby", config.ConnectionLimits && config.Standbys, connectionLimitWithStandby},
		{"WaitingClientFollowsChecks", config.ConnectionLimits && config.Standbys, waitingClientFollowsChecks},

		{"UDPWeights", config.UDP, udpWeights},
		{"UDPFlows", config.UDP, udpFlows},
		{"UDPDrain", config.UDP, udpDrain},
		{"UDPAffinity", config.UDP, udpAffinity},
		{"UDPSourceRanges", config.UDP, udpSourceRanges},
		{"UDPHealthCheck", config.UDP, udpHealthCheck},
		{"UDPIdleTimeout", config.UDP, udpIdleTimeout},
		{"UDPBesideTCP", config.UDP, udpBesideTCP},
		{"UDPConflict", config.UDP, udpConflict},
		{"UDPStandby", config.UDP && config.Standbys, udpStandby},
	} {
		if test.applies {
			t.Run(test.name, func(t *testing.T) {
				f := &fixture{T: t, config: config, provider: config.New(t), names: map[netip.Addr]string{}}
				defer f.removeAll()
				test.run(f)
			})
		}
	}
}
