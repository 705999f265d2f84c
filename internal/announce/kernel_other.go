//go:build !linux

package announce

import (
	"errors"
	"net/netip"
	"time"
)

var errNotLinux = errors.New("floating addresses need Linux")

type kernel struct{}

func (*kernel) close()                                     {}
func (*kernel) survey() (*survey, error)                   { return nil, errNotLinux }
func (*kernel) add(netip.Addr, int, time.Duration) error   { return errNotLinux }
func (*kernel) renew(netip.Addr, int, time.Duration) error { return errNotLinux }
func (*kernel) remove(netip.Addr, int) error               { return errNotLinux }

func lastClients(time.Time, func(netip.Addr) bool) (map[netip.Addr]time.Time, error) {
	return nil, errNotLinux
}
