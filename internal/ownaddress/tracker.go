// Package ownaddress finds the address that a machine registers, and follows it when it changes.
// It tells the machine's own address from a floating or a temporary one.
package ownaddress

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

// Tracker finds the machine's own address. It keeps an address for as long as the machine has it,
// so that a change of route or of server moves nothing. Use it from one goroutine at a time.
type Tracker struct {
	// Source returns the address from which the kernel reaches the server, and the server's.
	Source func(context.Context) (source, destination netip.Addr, err error)
	// InCertificate is the addresses in the machine's certificate, which are preferred.
	InCertificate []netip.Addr
	// Floating, if set, returns addresses that are known not to be the machine's own.
	Floating func() []netip.Addr
	// Flag and HowToMove are for messages: the flag that gives the address instead, and what a user
	// does to accept an address that the Tracker will not move to.
	Flag, HowToMove string

	current localAddress
	// lastAddresses is all the machine's addresses, from the last time that current was among them.
	lastAddresses []localAddress
	warnOnce      sync.Once
}

// Resume starts from the address that an earlier process had. If the machine has lost it, the
// Tracker moves only within that address's subnet.
func (t *Tracker) Resume(ip netip.Addr) {
	t.current = localAddress{prefix: netip.PrefixFrom(ip, ip.BitLen()), remembered: true}
}

// WaitForChange returns the next address, or an error when ctx ends.
func (t *Tracker) WaitForChange(ctx context.Context) (netip.Addr, error) {
	old := t.current.ip()
	var logged time.Time
	err := wait.PollUntilContextCancel(ctx, time.Second, false, func(ctx context.Context) (bool, error) {
		attempt, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		_, err := t.Refresh(attempt)
		if err != nil && ctx.Err() == nil && time.Since(logged) > 30*time.Second {
			klog.FromContext(ctx).Error(err, "The machine has lost its address; waiting for another", "address", old)
			logged = time.Now()
		}
		return t.current.ip() != old, nil
	})
	return t.current.ip(), err
}

// Refresh returns the address to register now.
func (t *Tracker) Refresh(ctx context.Context) (netip.Addr, error) {
	all, err := listAddresses()
	if err != nil {
		t.warnOnce.Do(func() {
			klog.FromContext(ctx).Error(err, "Cannot follow the machine's address, or tell it from a floating one; give "+t.Flag+", or under systemd add AF_NETLINK to RestrictAddressFamilies")
		})
		if t.current.ip().IsValid() {
			return t.current.ip(), nil
		}
	}
	err = t.update(ctx, all)
	return t.current.ip(), err
}

// update chooses among the addresses that the machine has now.
func (t *Tracker) update(ctx context.Context, all []localAddress) error {
	if present, ok := findAddress(all, t.current.ip()); ok {
		t.lastAddresses = all
		if t.current.remembered {
			t.current = present
		}
		if present.origin() != floating {
			t.current = present
		} else if better := choose(present, all, t.InCertificate); better.origin() != floating && t.looksOwn(better) {
			t.current = better
		}
		return nil
	}

	ip, server, err := t.Source(ctx)
	if err != nil {
		return err
	}
	source, _ := findAddress(all, ip)
	source.isServer = ip == server
	next := choose(source, all, t.InCertificate)
	switch {
	case next.ip().IsLinkLocalUnicast():
		return fmt.Errorf("the route to the server has only the link-local address %s", next.ip())
	case t.Floating != nil && slices.Contains(t.Floating(), next.ip()):
		return fmt.Errorf("%s is a floating address, and the route to the server shows no other; give %s", next.ip(), t.Flag)
	case t.current.ip().IsValid() && !t.looksOwn(next):
		return fmt.Errorf("%s looks like a floating address; if it is the machine's own, %s", next.ip(), t.HowToMove)
	case t.current.ip().IsValid() && !t.continuesNetwork(next):
		return fmt.Errorf("%s is on another network; to move there, %s", next.ip(), t.HowToMove)
	}
	t.current, t.lastAddresses = next, all
	return nil
}

// looksOwn reports whether next is probably the machine's own address. It prevents a
// move to a floating address while that is all the machine has left, as between two DHCP leases.
func (t *Tracker) looksOwn(next localAddress) bool {
	if next.origin() <= t.current.origin() || slices.Contains(t.InCertificate, next.ip()) {
		return true
	}
	_, wasThere := findAddress(t.lastAddresses, next.ip())
	return next.origin() != floating && !wasThere
}

// continuesNetwork reports whether next replaces the current address on the same network. It is
// false for an address that the route has only fallen back to, such as the public one while a VPN
// or a private network is down.
func (t *Tracker) continuesNetwork(next localAddress) bool {
	if t.current.remembered {
		return next.prefix.Contains(t.current.ip())
	}
	if next.prefix.Masked() == t.current.prefix.Masked() || slices.Contains(t.InCertificate, next.ip()) {
		return true
	}
	// A DHCP client may add the new address before it removes the old one.
	_, wasThere := findAddress(t.lastAddresses, next.ip())
	return next.link == t.current.link && (!wasThere || t.current.origin() == dynamic)
}
