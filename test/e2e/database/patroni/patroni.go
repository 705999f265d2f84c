//go:build e2e

// Package patroni runs PostgreSQL under Patroni, for the database tests and the benchmark.
package patroni

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// The ports that every member listens on, at its own address.
const (
	PostgresPort = 5432
	APIPort      = 8008
)

// The TTL is the least that Patroni allows. The rest keeps a member small and quick to start.
const configuration = `
scope: e2e
name: %[1]s
restapi: {listen: "%[2]s:8008", connect_address: "%[2]s:8008"}
etcd3: {url: %[3]q}
watchdog: {mode: "off"}
bootstrap:
  dcs: {ttl: 20, loop_wait: 1, retry_timeout: 9}
  initdb: [no-sync, {locale: C}, {encoding: UTF8}, {wal-segsize: "1"}]
postgresql:
  listen: "%[2]s:5432"
  connect_address: "%[2]s:5432"
  data_dir: %[4]s/data
  pgpass: %[4]s/pgpass
  authentication:
    superuser: {username: postgres}
    replication: {username: replicator}
  pg_hba: [host all all all trust, host replication all all trust]
  basebackup: [no-sync, {checkpoint: fast}]
  parameters:
    unix_socket_directories: ""
    fsync: "off"
    shared_buffers: 16MB
    dynamic_shared_memory_type: sysv
`

// Cluster is a Patroni cluster with an etcd of its own.
type Cluster struct {
	// Callbacks, if set, returns a member's YAML for the key "postgresql", which has only its callbacks.
	Callbacks func(member string) string
	// Env is added to the environment of each member.
	Env []string

	etcd    *framework.Etcd
	started bool
}

// NewCluster starts a cluster with no members.
func NewCluster(t testing.TB) *Cluster {
	t.Helper()
	return &Cluster{etcd: framework.StartEtcd(t)}
}

// Add starts a member at an address of the tests' own network namespace, and waits until it serves. The first
// member is the primary, and later ones are replicas. Killing the process kills Patroni and PostgreSQL at once.
func (c *Cluster) Add(t testing.TB, name, address string) *framework.Process {
	t.Helper()
	settings := fmt.Sprintf(configuration, name, address, c.etcd.URLs()[0], framework.TempDir(t))
	if c.Callbacks != nil {
		// The configuration ends within that key.
		settings += strings.TrimPrefix(c.Callbacks(name), "postgresql:\n")
	}
	file := framework.WriteFile(t, "patroni.yaml", settings)
	// PostgreSQL does not run as root, so a user namespace gives it another user. It leaves Patroni's process
	// group and keeps shared memory, so PID and IPC namespaces make sure that both end with the member.
	member := framework.Start(t, framework.Command{Name: name, Env: c.Env, Path: "unshare", Args: []string{
		"--user", "--map-user=65534", "--map-group=65534", "--ipc", "--pid", "--mount-proc", "--kill-child",
		framework.Tool(t, "patroni", ""), file,
	}})
	if c.started {
		member.Await(t, name+" to replicate", func() error { return Replicates(address) })
		return member
	}
	member.Await(t, name+" to be the primary", func() error { return IsPrimary(address) })
	framework.Must(t, createTable(t.Context(), framework.HostPort(address, PostgresPort)))
	c.started = true
	return member
}

func url(address, path string) string { return "http://" + framework.HostPort(address, APIPort) + path }

// IsPrimary returns nil if the member at address passes Patroni's check for the primary.
func IsPrimary(address string) error {
	_, err := framework.Get(nil, url(address, "/primary"))
	return err
}

// Replicates returns nil if the member at address is a replica that streams from the primary.
func Replicates(address string) error {
	status, err := framework.Get(nil, url(address, "/replica"))
	if err == nil && !strings.Contains(status, `"replication_state": "streaming"`) {
		return fmt.Errorf("its status is %s", status)
	}
	return err
}

// Switchover asks the primary, at address, to hand over to the candidate, as patronictl does. It returns when
// Patroni reports the outcome.
func Switchover(address, primary, candidate string) error {
	client := &http.Client{Timeout: framework.Timeout}
	response, err := client.Post(url(address, "/switchover"), "application/json",
		strings.NewReader(fmt.Sprintf(`{"leader": %q, "candidate": %q}`, primary, candidate)))
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		return fmt.Errorf("switching over to %s: %s: %s", candidate, response.Status, answer)
	}
	return err
}
