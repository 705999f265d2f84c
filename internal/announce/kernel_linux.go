package announce

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ourFlags, on a /32 or /128, mark an address as ours across restarts. Neither keepalived nor kube-vip sets both.
// It is also passed over as a connection's source: in IPv4 because it has no subnet, and in IPv6 because it is deprecated.
const ourFlags = unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_DEPRECATED

// timeWait is how long Linux keeps a connection that it has closed.
const timeWait = time.Minute

// kernel reads and changes the machine's addresses.
type kernel struct{ handle *netlink.Handle }

func (k *kernel) close() {
	if k.handle != nil {
		k.handle.Close()
	}
}

func (k *kernel) survey() (s *survey, err error) {
	if k.handle == nil {
		if k.handle, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
			return nil, fmt.Errorf("open a netlink socket: %w", err)
		}
	}
	links, err := dump(k.handle.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the interfaces: %w", err)
	}
	addresses, err := dump(func() ([]netlink.Addr, error) { return k.handle.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the addresses: %w", err)
	}
	s = &survey{
		links: map[int]link{}, ours: map[netip.Addr]ourAddress{}, others: map[netip.Addr]ownAddress{},
		mayChangeAddresses: hasCapability(unix.CAP_NET_ADMIN), maySendPackets: hasCapability(unix.CAP_NET_RAW),
		arpIgnore: arpSysctl("arp_ignore"), arpAnnounce: arpSysctl("arp_announce"),
	}
	for _, l := range links {
		a := l.Attrs()
		// IFF_RUNNING can follow the carrier a second late.
		flags := a.Flags &^ net.FlagRunning
		if a.RawFlags&unix.IFF_LOWER_UP != 0 && a.RawFlags&unix.IFF_DORMANT == 0 {
			flags |= net.FlagRunning
		}
		s.links[a.Index] = link{
			Interface: net.Interface{Index: a.Index, MTU: a.MTU, Name: a.Name, HardwareAddr: a.HardwareAddr, Flags: flags},
			speaksARP: a.EncapType == "ether" && a.RawFlags&unix.IFF_NOARP == 0,
		}
	}
	for _, a := range addresses {
		if a.IPNet == nil {
			continue
		}
		ip, _ := netip.AddrFromSlice(a.IP)
		bits, _ := a.Mask.Size()
		own := ownAddress{netip.PrefixFrom(ip, bits), a.LinkIndex}
		if own.IsSingleIP() && a.Flags&ourFlags == ourFlags {
			s.ours[ip] = ourAddress{link: a.LinkIndex, left: time.Duration(a.ValidLft) * time.Second}
		} else {
			s.addOther(own)
		}
	}
	return s, nil
}

// dump repeats a listing that a change has interrupted, since it may have left something out.
func dump[T any](list func() ([]T, error)) (all []T, err error) {
	for range 5 {
		if all, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return all, err
}

func hasCapability(capability uint) bool {
	var sets [2]unix.CapUserData
	return unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) == nil && sets[0].Effective&(1<<capability) != 0
}

// arpSysctl returns 0, the default, if the setting cannot be read.
func arpSysctl(name string) int {
	text, _ := os.ReadFile("/proc/sys/net/ipv4/conf/all/" + name)
	value, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return value
}

// add fails if the interface has the address already, which may be someone else's.
func (k *kernel) add(ip netip.Addr, link int, lifetime time.Duration) error {
	return k.handle.AddrAdd(nil, floating(ip, link, lifetime))
}

// renew adds the address again if it has lapsed.
func (k *kernel) renew(ip netip.Addr, link int, lifetime time.Duration) error {
	return k.handle.AddrReplace(nil, floating(ip, link, lifetime))
}

func (k *kernel) remove(ip netip.Addr, link int) error {
	if err := k.handle.AddrDel(nil, floating(ip, link, forever)); !errors.Is(err, unix.EADDRNOTAVAIL) && !errors.Is(err, unix.ENODEV) {
		return err
	}
	return nil
}

// floating leaves the preferred lifetime at 0, which makes the address deprecated.
func floating(ip netip.Addr, link int, lifetime time.Duration) *netlink.Addr {
	seconds := uint32(math.MaxUint32)
	if lifetime != forever {
		seconds = uint32(lifetime.Seconds())
	}
	a := &netlink.Addr{
		IPNet:     &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(ip.BitLen(), ip.BitLen())},
		LinkIndex: link, Flags: unix.IFA_F_NOPREFIXROUTE, ValidLft: int(seconds),
	}
	if ip.Is6() {
		// We have probed already, and the kernel's own check takes longer than the lifetime.
		a.Flags |= unix.IFA_F_NODAD
	}
	return a
}

// lastClients returns, for each local address with TCP connections from other machines, when one was last heard from.
func lastClients(now time.Time, isLocal func(netip.Addr) bool) (last map[netip.Addr]time.Time, failure error) {
	last = map[netip.Addr]time.Time{}
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, err := netlink.SocketDiagTCPInfo(family)
		failure = errors.Join(failure, err)
		for _, socket := range sockets {
			info := socket.InetDiagMsg
			local, _ := netip.AddrFromSlice(info.ID.Source)
			remote, _ := netip.AddrFromSlice(info.ID.Destination)
			if info.State == netlink.TCP_LISTEN || isLocal(remote.Unmap()) {
				continue
			}
			var silence time.Duration
			switch {
			case socket.TCPInfo != nil:
				silence = time.Duration(min(socket.TCPInfo.Last_ack_recv, socket.TCPInfo.Last_data_recv)) * time.Millisecond
			case info.State == netlink.TCP_TIME_WAIT:
				silence = timeWait - time.Duration(info.Expires)*time.Millisecond
			default:
				continue
			}
			if heard := now.Add(-silence); heard.After(last[local.Unmap()]) {
				last[local.Unmap()] = heard
			}
		}
	}
	return last, failure
}
