// Command peer-balancer runs load balancers on this machine for a peer-apiserver on another.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/peer-apiserver/peer-apiserver/internal/balancer"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	status := balancer.Main(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}
