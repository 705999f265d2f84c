//go:build linux

// Command peer-agent makes an unmodified server a peer: it registers the server,
// probes it, holds its lease, and drains it before it stops.
package main

import (
	"os"

	"github.com/peer-apiserver/peer-apiserver/internal/agent"
)

func main() {
	os.Exit(agent.Main(os.Args[1:], os.Stdout, os.Stderr))
}
