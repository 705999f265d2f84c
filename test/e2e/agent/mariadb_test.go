//go:build e2e

package agent

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// startMariaDB starts a server that blocks an address after three connections that do not log in.
func startMariaDB(t *testing.T, host, client *framework.Host) *framework.Process {
	dir := framework.TempDir(t)
	common := []string{"--no-defaults", "--datadir=" + dir, "--innodb-log-file-size=4M", "--innodb-buffer-pool-size=16M"}
	_, err := framework.Run(framework.Command{Path: framework.Tool(t, "mariadb-install-db", ""), Args: append(common, "--skip-test-db", "--force")}, "")
	framework.Must(t, err)
	socket := filepath.Join(dir, "socket")
	// MariaDB only blocks addresses whose reverse lookup works, so give it its own /etc/hosts.
	hosts := framework.WriteFile(t, "hosts", "127.0.0.1 localhost\n"+host.Address+" db\n"+client.Address+" client\n")
	db := framework.Start(t, framework.Command{Name: "mariadbd", Path: "unshare", Host: host, Args: slices.Concat(
		[]string{"--mount", "sh", "-c", `mount --bind "$0" /etc/hosts && exec "$@"`, hosts, framework.Tool(t, "mariadbd", "")},
		common, []string{"--user=root", "--socket=" + socket, "--max-connect-errors=3"},
	)})
	db.Await(t, "MariaDB to start", func() error {
		return query(t, nil, "CREATE USER IF NOT EXISTS app", "--user=root", "--socket="+socket)
	})
	return db
}

func query(t *testing.T, from *framework.Host, statement string, flags ...string) error {
	args := append([]string{"--no-defaults", "--execute=" + statement}, flags...)
	_, err := framework.Run(framework.Command{Path: framework.Tool(t, "mariadb", ""), Host: from, Args: args}, "")
	return err
}

func TestDefaultProbeNeverGetsAMachineBlockedByMariaDB(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{Address: framework.NewAddress(t)})
	machine, other := framework.NewHost(t), framework.NewHost(t)
	db := startMariaDB(t, machine, other)
	// A login that succeeded would reset the count of errors, so this gives a wrong password.
	blocked := func(from *framework.Host) error {
		err := query(t, from, "SELECT 1", "--user=app", "--password=wrong", "--host="+machine.Address)
		if err != nil && strings.Contains(err.Error(), "ERROR 1045") {
			return nil
		}
		return err
	}
	start := func(name string, host *framework.Host, flags ...string) *framework.Process {
		command := f.agentCommand(name, append(flags, "--name="+name, "--port=3306", "--probe-period=100ms", "--probe-timeout=10s")...)
		command.Host = host
		agent := framework.Start(t, command)
		f.expect(name, v1alpha1.ReasonReady)
		return agent
	}

	// An agent knows nothing of the service when it starts, so restarts must be safe too.
	beside := start("beside", machine)
	const restarts = 4
	for range restarts {
		beside.Stop(t)
		f.expect("beside", v1alpha1.ReasonReleased)
		beside.Start(t)
		f.expect("beside", v1alpha1.ReasonReady)
	}
	start("remote", other, "--address="+machine.Address)
	framework.Consistently(t, 3*time.Second, "both machines to be let in", func() error {
		return errors.Join(blocked(machine), blocked(other))
	})
	// Each start of the agent logs one aborted connection. On a busy machine the probe may also abandon one or
	// two handshakes too late.
	if count := strings.Count(db.Log(), "Aborted connection"); count == 0 || count > 1+restarts+2 {
		t.Errorf("MariaDB has logged %d aborted connections", count)
	}

	db.Kill(t)
	f.expect("beside", v1alpha1.ReasonNotReady)
	f.expect("remote", v1alpha1.ReasonNotReady)
	db.Start(t)
	f.expect("beside", v1alpha1.ReasonReady)
	f.expect("remote", v1alpha1.ReasonReady)

	// The docs warn that --probe=tcp gets the machine blocked. This also shows that blocking works in this
	// MariaDB.
	start("explicit", machine, "--probe=tcp")
	framework.Eventually(t, "--probe=tcp to get the machine blocked", func() error {
		if err := blocked(machine); err == nil || !strings.Contains(err.Error(), "1129") {
			return errors.Join(errors.New("it is not blocked"), err)
		}
		return nil
	})
}
