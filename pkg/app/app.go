// Package app is the whole of the peer-apiserver program, for building it with other clouds:
//
//	import (
//		"github.com/peer-apiserver/peer-apiserver/pkg/app"
//
//		_ "example.com/cloud-provider-example" // registers itself with k8s.io/cloud-provider
//	)
//
//	func main() { app.Main() }
package app

import (
	"fmt"
	"os"

	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/component-base/logs"

	"github.com/peer-apiserver/peer-apiserver/internal/command"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
)

// Main runs peer-apiserver with the process's arguments, and exits. It tunes the garbage collector,
// unless GOGC is set.
func Main() {
	tuneGC()
	logs.InitLogs()
	err := command.New().ExecuteContext(genericapiserver.SetupSignalContext())
	logs.FlushLogs()
	if err != nil {
		fmt.Fprintln(os.Stderr, "Error:", join.Redact(err.Error()))
		os.Exit(1)
	}
	os.Exit(0)
}
