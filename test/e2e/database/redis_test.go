//go:build e2e

package database

import (
	"context"
	"fmt"
	"io"
	"net"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const redisPort = 6379

var redisExample = manifest{file: "redis.yaml", app: "redis", port: redisPort, agentFlags: []string{"--port=redis=6379"}}

func TestDatabaseRedis(t *testing.T) {
	t.Parallel()
	c := startCluster(newSite(t), redis{}, redisExample, 100)
	c.addReplica()
	c.runScenario()
}

func TestDatabaseRedisWithAPassword(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := &member{name: "redis-1", address: framework.NewAddress(t)}
	redis{}.start(t, m, nil)
	framework.Must(t, tell(m, "ACL SETUSER balancer on >check +info", "+OK"))
	framework.Must(t, tell(m, "CONFIG SET requirepass secret", "+OK"))
	framework.Start(t, s.agentCommand(m.name, "redis", m.address, redisExample.agentFlags...))

	manifest := example(t, redisExample.file)
	s.apply(manifest)
	s.awaitStatus("redis-primary", v1alpha1.ReasonChecksFailing, v1alpha1.BackendCounts{Total: 1, Failing: 1})
	s.apply(strings.Replace(manifest, `send: "`, `send: "AUTH balancer check\r\n`, 1))
	s.awaitStatus("redis-primary", v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 1, Ready: 1})
	for _, provider := range providers {
		for login, want := range map[string]string{"secret": ":1\r\n", "balancer check": "-NOPERM"} {
			if reply, err := askRedis(t.Context(), s.at(provider, redisPort), "AUTH "+login, "INCR "+provider); !strings.Contains(reply, want) {
				t.Errorf("through %s, a write after AUTH %s got %q, want %q (error: %v)", provider, login, reply, want, err)
			}
		}
	}
}

// askRedis sends commands over a new connection, and returns their replies as they came.
func askRedis(ctx context.Context, hostPort string, commands ...string) (string, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", hostPort)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	if _, err := io.WriteString(conn, strings.Join(commands, "\r\n")+"\r\nQUIT\r\n"); err != nil {
		return "", err
	}
	reply, err := io.ReadAll(conn)
	return string(reply), err
}

// tell returns nil if a member's reply to the command has the expected text.
func tell(m *member, command, expected string) error {
	// The reply to QUIT is +OK too, and must not count.
	reply, err := askRedis(context.Background(), framework.HostPort(m.address, redisPort), command)
	if err == nil && !strings.Contains(strings.TrimSuffix(reply, "+OK\r\n"), expected) {
		return fmt.Errorf("%s answers %s with %q", m.name, command, reply)
	}
	return err
}

type redis struct{}

func (r redis) start(t *testing.T, m, primary *member) *framework.Process {
	// A primary knows a replica by the address that it connects from, and FAILOVER names it by that.
	args := []string{
		"--bind", m.address, "--bind-source-addr", m.address, "--protected-mode", "no",
		"--dir", framework.TempDir(t), "--save", "", "--repl-diskless-sync-delay", "0",
	}
	serves := r.isPrimary
	if primary != nil {
		args, serves = append(args, "--replicaof", primary.address, strconv.Itoa(redisPort)), r.replicates
	}
	process := framework.Start(t, framework.Command{Name: m.name, Path: framework.Tool(t, "redis-server", ""), Args: args})
	process.Await(t, m.name+" to serve", func() error { return serves(m) })
	return process
}

func (redis) isPrimary(m *member) error { return tell(m, "INFO replication", "role:master") }

func (redis) replicates(m *member) error { return tell(m, "INFO replication", "master_link_status:up") }

func (redis) switchover(from, to *member) error {
	return tell(from, fmt.Sprintf("FAILOVER TO %s %d", to.address, redisPort), "+OK")
}

func (redis) promote(m *member) error { return tell(m, "REPLICAOF NO ONE", "+OK") }

var (
	localAddress = regexp.MustCompile(` laddr=([\d.]+):`)
	incremented  = regexp.MustCompile(`\r\n:\d+\r\n`)
)

func (redis) write(ctx context.Context, hostPort string) (reached string, err error) {
	reply, err := askRedis(ctx, hostPort, "CLIENT INFO", "INCR writes")
	if match := localAddress.FindStringSubmatch(reply); match != nil {
		reached = match[1]
	}
	if err == nil && !incremented.MatchString(reply) {
		err = fmt.Errorf("the reply ends in %q", reply[max(0, len(reply)-70):])
	}
	return reached, err
}
