package haproxy

import (
	"errors"
	"fmt"
	"os/exec"
	"runtime"

	"golang.org/x/sys/unix"
)

// runWithoutNetworkCapabilities is cmd.Run for a program that must not inherit CAP_NET_ADMIN or
// CAP_NET_RAW. This process has them to announce addresses, and HAProxy faces the network.
func runWithoutNetworkCapabilities(cmd *exec.Cmd) error {
	result := make(chan error)
	go func() {
		// Capabilities belong to a thread. This one is never unlocked, so no other goroutine will run on it.
		runtime.LockOSThread()
		if err := withholdFromChildren(unix.CAP_NET_ADMIN, unix.CAP_NET_RAW); err != nil {
			result <- fmt.Errorf("keep CAP_NET_ADMIN and CAP_NET_RAW from HAProxy: %w", err)
			return
		}
		result <- cmd.Run()
	}()
	return <-result
}

// withholdFromChildren keeps capabilities, which must be below 32, from the programs that this thread starts.
func withholdFromChildren(capabilities ...uintptr) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	before := sets
	for _, capability := range capabilities {
		// A capability that is not inheritable leaves the ambient set too.
		sets[0].Inheritable &^= 1 << capability
		// A child of root gets the whole bounding set. To change that takes CAP_SETPCAP, which other users lack.
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); err != nil && !errors.Is(err, unix.EPERM) {
			return err
		}
	}
	if sets == before {
		return nil
	}
	return unix.Capset(&header, &sets[0])
}
