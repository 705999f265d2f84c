//go:build e2e

// Command etcd is the etcd server at the version in go.mod. The builds that distributions package are too old
// for the API server's watch cache.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() {
	etcdmain.Main(os.Args)
}
