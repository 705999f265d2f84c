//go:build e2e

package agent

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestDefaultProbeNeverGetsAMachineBlockedByMariaDB(t *testing.T) {
	t.Parallel()
	f := newFixture(t, framework.ServerOptions{Address: framework.NewAddress(t)})
	machine, other := framework.NewHost(t), framework.NewHost(t)
	db := framework.StartMariaDB(t, machine, other)
	// A login that succeeded would reset the count of errors, so this gives a wrong password.
	blocked := func(from *framework.Host) error {
		_, err := framework.QueryMariaDB(t, from, "SELECT 1", "--user=app", "--password=wrong", "--host="+machine.Address)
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
