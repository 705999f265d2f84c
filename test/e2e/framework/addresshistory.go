//go:build e2e

package framework

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// AddressChange is an address coming to a machine or leaving it. The renewal of a lifetime is no change.
type AddressChange struct {
	Time    time.Time
	Station string
	Added   bool
	// Holders are the machines that have the address after the change.
	Holders []string
}

func (c AddressChange) String() string {
	sign := "-"
	if c.Added {
		sign = "+"
	}
	return c.Time.Format("15:04:05.000 ") + sign + c.Station
}

// AddressChanges are the changes of one address, in the order in which the kernel made them.
type AddressChanges []AddressChange

// Changes returns what has happened to an address on the segment's machines since a time.
func (s *Segment) Changes(t testing.TB, address netip.Addr, since time.Time) AddressChanges {
	t.Helper()
	h := s.history
	h.mu.Lock()
	defer h.mu.Unlock()
	Must(t, errors.Join(h.err, h.readQueued()))
	return slices.DeleteFunc(slices.Clone(h.changes[address]), func(c AddressChange) bool { return c.Time.Before(since) })
}

// Holders returns the names of the machines that have the address now, in order. It goes by the record, so a
// change that it has shown is dated before any time that the caller takes next.
func (s *Segment) Holders(t testing.TB, address netip.Addr) []string {
	t.Helper()
	changes := s.Changes(t, address, time.Time{})
	if len(changes) == 0 {
		return nil
	}
	return slices.Sorted(slices.Values(changes[len(changes)-1].Holders))
}

// Shared reports whether any change left the address on two machines at once.
func (changes AddressChanges) Shared() bool {
	return slices.ContainsFunc(changes, func(c AddressChange) bool { return len(c.Holders) > 1 })
}

// SharedFor returns how long the address was on two machines, counted from the first change up to now.
func (changes AddressChanges) SharedFor() (total time.Duration) {
	end := time.Now()
	for _, change := range slices.Backward(changes) {
		if len(change.Holders) > 1 {
			total += end.Sub(change.Time)
		}
		end = change.Time
	}
	return total
}

// addressHistory records the kernel's notifications about addresses. One socket hears all the namespaces, so
// their order is exact however late they are read.
type addressHistory struct {
	socket syscall.RawConn

	mu sync.Mutex
	// stations has the machines' names, by the ID that their namespace has in that of the tests.
	stations map[int32]string
	changes  map[netip.Addr]AddressChanges
	err      error
}

func recordAddresses(t testing.TB) *addressHistory {
	t.Helper()
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	Must(t, err)
	file := os.NewFile(uintptr(fd), "netlink")
	t.Cleanup(func() { _ = file.Close() })
	// Only root may pass the machine's limit.
	const bufferBytes = 8 << 20
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferBytes) != nil {
		Must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, bufferBytes))
	}
	Must(t, unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_LISTEN_ALL_NSID, 1))
	Must(t, unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR}))

	h := &addressHistory{stations: map[int32]string{}, changes: map[netip.Addr]AddressChanges{}}
	h.socket, err = file.SyscallConn()
	Must(t, err)
	go func() {
		// Read calls this whenever the socket is readable, until it is closed.
		_ = h.socket.Read(func(uintptr) (done bool) {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.err = h.readQueued()
			return h.err != nil
		})
	}()
	return h
}

// follow adds a machine to the record. Listing its link is also what gives its namespace an ID.
func (h *addressHistory) follow(t testing.TB, m *Station) {
	t.Helper()
	var links []struct {
		Namespace int32 `json:"link_netnsid"`
	}
	Must(t, json.Unmarshal([]byte((*Host)(nil).IP(t, "-json link show "+m.link)), &links))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stations[links[0].Namespace] = m.Name
}

// readQueued records all that the socket has. The caller holds the lock.
func (h *addressHistory) readQueued() (readErr error) {
	var data [4096]byte
	var control [64]byte
	err := h.socket.Control(func(fd uintptr) {
		for readErr == nil {
			var n, controlLength int
			if n, controlLength, _, _, readErr = unix.Recvmsg(int(fd), data[:], control[:], 0); readErr == nil {
				readErr = h.record(data[:n], control[:controlLength])
			}
		}
	})
	if err != nil || errors.Is(readErr, unix.EAGAIN) {
		return err
	}
	return fmt.Errorf("the record of addresses is incomplete: %w", readErr)
}

func (h *addressHistory) record(data, control []byte) error {
	// A notification from the tests' own namespace comes with no ID.
	ids, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(ids) == 0 {
		return err
	}
	station, onSegment := h.stations[int32(binary.NativeEndian.Uint32(ids[0].Data))]
	if !onSegment {
		return nil
	}
	messages, err := syscall.ParseNetlinkMessage(data)
	if err != nil {
		return err
	}
	for _, message := range messages {
		attributes, err := syscall.ParseNetlinkRouteAttr(&message)
		if err != nil {
			return err
		}
		for _, attribute := range attributes {
			if address, ok := netip.AddrFromSlice(attribute.Value); ok && attribute.Attr.Type == unix.IFA_ADDRESS {
				h.note(address, station, message.Header.Type == unix.RTM_NEWADDR)
			}
		}
	}
	return nil
}

func (h *addressHistory) note(address netip.Addr, station string, added bool) {
	var holders []string
	if past := h.changes[address]; len(past) > 0 {
		holders = slices.Clone(past[len(past)-1].Holders)
	}
	switch i := slices.Index(holders, station); {
	case added == (i >= 0):
		return
	case added:
		holders = append(holders, station)
	default:
		holders = slices.Delete(holders, i, i+1)
	}
	h.changes[address] = append(h.changes[address], AddressChange{Time: time.Now(), Station: station, Added: added, Holders: holders})
}
