//go:build e2e

package framework

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// MariaDB is a server on port 3306 of a Host. It has the user "app", with no password.
type MariaDB struct {
	*Process
	socket string
}

// StartMariaDB starts a server that blocks host, or one of the clients, after three connections in a row that
// do not log in.
func StartMariaDB(t testing.TB, host *Host, clients ...*Host) *MariaDB {
	t.Helper()
	dir := TempDir(t)
	common := []string{"--no-defaults", "--datadir=" + dir, "--innodb-log-file-size=4M", "--innodb-buffer-pool-size=16M"}
	_, err := Run(Command{Path: Tool(t, "mariadb-install-db", ""), Args: append(common, "--skip-test-db", "--force")}, "")
	Must(t, err)
	// MariaDB only blocks addresses whose reverse lookup works, so give it its own /etc/hosts.
	hosts := "127.0.0.1 localhost\n" + host.Address + " db\n"
	for i, client := range clients {
		hosts += fmt.Sprintf("%s client-%d\n", client.Address, i)
	}
	db := &MariaDB{socket: filepath.Join(dir, "socket")}
	db.Process = Start(t, Command{Name: "mariadbd", Path: "unshare", Host: host, Args: slices.Concat(
		[]string{"--mount", "sh", "-c", `mount --bind "$0" /etc/hosts && exec "$@"`, WriteFile(t, "hosts", hosts), Tool(t, "mariadbd", "")},
		common, []string{"--user=root", "--socket=" + db.socket, "--max-connect-errors=3"},
	)})
	db.Await(t, "MariaDB to start", func() error {
		_, err := QueryMariaDB(t, nil, "CREATE USER IF NOT EXISTS app", "--user=root", "--socket="+db.socket)
		return err
	})
	return db
}

// Query runs a statement as root, which must succeed, and returns its rows.
func (db *MariaDB) Query(t testing.TB, statement string) string {
	t.Helper()
	rows, err := QueryMariaDB(t, nil, statement, "--user=root", "--socket="+db.socket)
	Must(t, err)
	return rows
}

// QueryMariaDB runs a statement with MariaDB's client on a host, and returns its rows.
func QueryMariaDB(t testing.TB, from *Host, statement string, flags ...string) (string, error) {
	t.Helper()
	args := append([]string{"--no-defaults", "--skip-column-names", "--execute=" + statement}, flags...)
	rows, err := Run(Command{Path: Tool(t, "mariadb", ""), Host: from, Args: args}, "")
	return strings.TrimSpace(rows), err
}
