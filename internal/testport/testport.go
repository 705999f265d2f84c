// Package testport gives tests ports below the ephemeral range. A test can close such a port
// and listen on it again, without an outgoing connection taking it in between.
package testport

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
)

// Range is the first of 10,000 ports. Suites that run side by side each have their own.
type Range uint32

// The ranges in use.
const (
	Conformance Range = 10000
	Integration Range = 20000
)

// counter gives parallel tests in one process different ports. The random start makes it
// unlikely that parallel processes try the same ones.
var (
	counter atomic.Uint32
	start   = rand.Uint32N(10000)
)

// Listen listens on the next free port of loopback. The caller closes the listener.
func (r Range) Listen(t testing.TB) (net.Listener, uint16) {
	t.Helper()
	for range 100 {
		port := uint16(uint32(r) + (start+counter.Add(1))%10000)
		if listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port)); err == nil {
			return listener, port
		}
	}
	t.Fatal("found no free port")
	return nil, 0
}
