//go:build !linux

package hostlb

// AllowForeignAddress does nothing here, so a socket can bind only an address that the machine has.
func AllowForeignAddress(int) error { return nil }
