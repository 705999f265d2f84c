//go:build !linux

package haproxy

import "os/exec"

// runWithoutNetworkCapabilities is cmd.Run, since only Linux has capabilities.
func runWithoutNetworkCapabilities(cmd *exec.Cmd) error { return cmd.Run() }
