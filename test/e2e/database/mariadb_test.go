//go:build e2e

package database

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestDatabaseMariaDBDoesNotBlockTheBalancerHost(t *testing.T) {
	t.Parallel()
	const binding, wrongPassword, hostBlocked = "mariadb-primary", "ERROR 1045", "1129"
	serverHost, balancerHost, machine := framework.NewHost(t), framework.NewHost(t), framework.NewHost(t)
	s := newSiteOn(t, serverHost, balancerHost)
	db := framework.StartMariaDB(t, machine, serverHost, balancerHost)
	agent := s.agentCommand("mariadb-1", "mariadb", machine.Address, "--port=mariadb=3306")
	agent.Host = machine
	framework.Start(t, agent)
	s.awaitPeer("mariadb-1", v1alpha1.ReasonReady)
	for _, provider := range providers {
		db.Query(t, fmt.Sprintf("CREATE USER balancer@'%s'", s.addresses[provider]))
	}
	query := func(provider string, flags ...string) error {
		_, err := framework.QueryMariaDB(t, nil, "SELECT 1", append(flags, "--user=app", "--host="+s.addresses[provider])...)
		return err
	}
	count := func(variable string) int {
		n, err := strconv.Atoi(db.Query(t, "SELECT variable_value FROM information_schema.global_status WHERE variable_name = '"+variable+"'"))
		framework.Must(t, err)
		return n
	}
	db.Query(t, "SET GLOBAL userstat = ON")

	manifest := example(t, "mariadb.yaml")
	s.apply(manifest)
	s.awaitStatus(binding, v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 1, Ready: 1})
	abortedBefore := count("ABORTED_CLIENTS")
	// No client logs in meanwhile, because that would reset the host's count of errors.
	framework.Eventually(t, "each host to make more checks than it takes to be blocked", func() error {
		const busy = "SELECT COUNT(*) FROM information_schema.client_statistics WHERE client != 'localhost' AND total_connections >= 8"
		if hosts := db.Query(t, busy); hosts != strconv.Itoa(len(providers)) {
			return fmt.Errorf("%s hosts have", hosts)
		}
		return nil
	})
	for _, provider := range providers {
		framework.Must(t, query(provider))
	}
	if aborted := count("ABORTED_CLIENTS") - abortedBefore; aborted > 0 {
		t.Errorf("MariaDB counts %d checks as aborted", aborted)
	}

	db.Query(t, "SET GLOBAL read_only = ON")
	s.awaitStatus(binding, v1alpha1.ReasonChecksFailing, v1alpha1.BackendCounts{Total: 1, Failing: 1})
	db.Query(t, "SET GLOBAL read_only = OFF")
	s.awaitStatus(binding, v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 1, Ready: 1})
	for _, provider := range providers {
		framework.Must(t, failsWith(query(provider, "--password=wrong"), wrongPassword))
	}

	// The controls: checks that do not log in get the host blocked, and every client with it. For a check that
	// only connects, HAProxy resets the connection before MariaDB can accept it, so its control reads the greeting.
	for _, control := range []struct{ provider, check string }{
		{proxy, "tcpSocket: {}"},
		{haproxy, "tcpSocket: {expect: mysql_native_password}"},
	} {
		s.apply(regexp.MustCompile(`(?s)tcpSocket:.*expect: "[^"]*"`).ReplaceAllString(manifest, control.check))
		framework.Eventually(t, control.check+" to get "+control.provider+" blocked", func() error {
			return failsWith(query(control.provider, "--password=wrong"), hostBlocked)
		})
	}
}
