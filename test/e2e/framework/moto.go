//go:build e2e

package framework

import (
	"strconv"
	"testing"
)

// StartMoto starts moto, which stands in for AWS, and returns its host and port.
func StartMoto(t testing.TB) string {
	t.Helper()
	port := FreePort()
	address := HostPort(Loopback, port)
	process := Start(t, Command{
		Path: Tool(t, "moto_server", ""),
		Args: []string{"--host", Loopback, "--port", strconv.Itoa(port)},
		Env:  []string{"MOTO_EC2_LOAD_DEFAULT_AMIS=false"},
	})
	process.Await(t, "moto to listen", func() error { return Dial(address) })
	return address
}
