package hostlb

import "golang.org/x/sys/unix"

// AllowForeignAddress lets a socket of either family bind an address that the machine does not have.
func AllowForeignAddress(fd int) error {
	return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1)
}
