package announce

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
)

// sighting is a packet from another machine about an address.
type sighting struct {
	address netip.Addr
	from    rule.MAC
	// probe means that the machine asks everyone for the address. Otherwise it says that it has it.
	probe bool
}

// neighbours is ARP or IPv6 neighbour discovery on one interface.
type neighbours interface {
	probe(rule.Probe) error
	announce(netip.Addr) error
	// read returns false for an error, and for a packet that is no sighting.
	read() (sighting, bool)
	Close() error
}

// wireKey changes when an interface needs a new socket.
type wireKey struct {
	link int
	name string
	mac  rule.MAC
	ipv6 bool
}

func wireFor(ip netip.Addr, p *placement) wireKey {
	return wireKey{link: p.link.Index, name: p.link.Name, mac: p.mac(), ipv6: ip.Is6()}
}

// wire is a socket for one family on one interface, and the goroutine that reads it.
type wire struct {
	neighbours
	closed atomic.Bool
	reader sync.WaitGroup
}

func openWire(ifi net.Interface, ipv6 bool, saw func(sighting)) (w *wire, err error) {
	w = &wire{}
	if ipv6 {
		w.neighbours, err = openNDP(&ifi)
	} else {
		w.neighbours, err = openARP(&ifi)
	}
	if err != nil {
		return nil, err
	}
	w.reader.Go(func() {
		// An error is a malformed packet, or tells once that the link went down. Neither ends the socket.
		for !w.closed.Load() {
			if s, ok := w.read(); ok {
				saw(s)
			}
		}
	})
	return w, nil
}

func (w *wire) close() {
	w.closed.Store(true)
	_ = w.Close()
	w.reader.Wait()
}
