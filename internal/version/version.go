// Package version tells which release a binary was built from.
package version

import "runtime/debug"

// stamp is set by the linker in release builds.
var stamp string

// String returns the version that the linker set, or else the module version that the Go toolchain
// recorded, as a plain go install does.
func String() string {
	if stamp != "" {
		return stamp
	}
	const module = "github.com/peer-apiserver/peer-apiserver"
	if info, ok := debug.ReadBuildInfo(); ok {
		// A server built for another cloud has this module as a dependency.
		for _, m := range append([]*debug.Module{&info.Main}, info.Deps...) {
			if m.Path == module && m.Version != "" && m.Version != "(devel)" {
				return m.Version
			}
		}
	}
	return "v0.0.0-devel"
}
