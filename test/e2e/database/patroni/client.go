//go:build e2e

package patroni

import (
	"context"
	"database/sql/driver"
	"fmt"

	"github.com/lib/pq"
)

// connection is what lib/pq's connections can do. They are used without database/sql, which would hide a failed
// connection by trying another.
type connection interface {
	driver.Conn
	driver.QueryerContext
	driver.ExecerContext
}

func connect(ctx context.Context, hostPort string) (connection, error) {
	connector, err := pq.NewConnector("postgres://postgres@" + hostPort + "/postgres?sslmode=disable&connect_timeout=10")
	if err != nil {
		return nil, err
	}
	conn, err := connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return conn.(connection), nil
}

func createTable(ctx context.Context, hostPort string) error {
	conn, err := connect(ctx, hostPort)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	_, err = conn.ExecContext(ctx, "CREATE TABLE writes (at timestamptz)", nil)
	return err
}

// Write inserts a row over a new connection. It returns the IP of the member that the connection reached, even
// if that member refuses the row.
func Write(ctx context.Context, hostPort string) (reached string, err error) {
	conn, err := connect(ctx, hostPort)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	rows, err := conn.QueryContext(ctx, "SELECT host(inet_server_addr())", nil)
	if err != nil {
		return "", err
	}
	row := make([]driver.Value, 1)
	if err := rows.Next(row); err != nil {
		return "", err
	}
	reached = fmt.Sprintf("%s", row[0])
	if err := rows.Close(); err != nil {
		return reached, err
	}
	_, err = conn.ExecContext(ctx, "INSERT INTO writes VALUES (now())", nil)
	return reached, err
}
