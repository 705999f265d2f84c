//go:build e2e

// Package address_test tests the addresses of an LBProvider's pool. Each test has a network segment of its
// own, on which the balancer hosts and a client are network namespaces.
package address_test

import (
	"flag"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them fit than there are cores.
	_ = flag.Set("test.parallel", "4")
	framework.Main(m)
}
