package etcd

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/peer-apiserver/peer-apiserver/internal/discovery"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// nameFor names a member by its ID, since it has no name until it starts.
func nameFor(id uint64) string {
	return fmt.Sprintf("etcd-%x", id)
}

// describeAll works on all members at once, so that slow name look-ups do not add up.
func (s *source) describeAll(ctx context.Context, got answer, known []discovery.Member) []discovery.Member {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	members := make([]discovery.Member, len(got.members))
	var describing sync.WaitGroup
	for i, listed := range got.members {
		var stored []netip.Addr
		if k := slices.IndexFunc(known, func(m discovery.Member) bool { return m.Name == nameFor(listed.GetID()) }); k >= 0 {
			stored = known[k].Addresses
		}
		describing.Go(func() {
			members[i] = s.describe(ctx, listed, stored)
			members[i].Annotations[annotationClusterID] = got.clusterID
		})
	}
	describing.Wait()
	return members
}

// describe keeps the stored addresses if none can be found: a failure of DNS says
// nothing about the member.
func (s *source) describe(ctx context.Context, listed *etcdserverpb.Member, stored []netip.Addr) discovery.Member {
	member := discovery.Member{
		Name:        nameFor(listed.GetID()),
		Hostname:    discovery.ShortHostname(listed.GetName()),
		Annotations: map[string]string{},
	}
	if listed.GetName() != "" {
		member.Annotations[annotationMemberName] = listed.GetName()
	}
	client, clientAddresses := s.locate(ctx, listed.GetClientURLs(), stored)
	peer, peerAddresses := s.locate(ctx, listed.GetPeerURLs(), stored)
	member.Addresses = clientAddresses
	if len(member.Addresses) == 0 {
		// It has not started, or advertises 0.0.0.0.
		member.Addresses = peerAddresses
		if _, err := netip.ParseAddr(client.host); err == nil {
			client.host = peer.host
		}
	}
	if client.port != 0 {
		member.Ports = append(member.Ports, v1alpha1.PeerPort{Name: portClient, Port: int32(client.port), Protocol: v1alpha1.ProtocolTCP})
		member.Annotations[annotationClientURL] = client.String()
	}
	if peer.port != 0 {
		member.Ports = append(member.Ports, v1alpha1.PeerPort{Name: portPeer, Port: int32(peer.port), Protocol: v1alpha1.ProtocolTCP})
	}

	switch {
	case len(member.Addresses) == 0:
		member.NotReady = fmt.Sprintf("none of %q resolves to a usable address", slices.Concat(listed.GetClientURLs(), listed.GetPeerURLs()))
	case len(listed.GetClientURLs()) == 0:
		member.NotReady = "it has been added but has not started"
	case listed.GetIsLearner():
		member.NotReady = errLearner.Error()
	case client.port == 0:
		member.NotReady = "it has no HTTP or HTTPS client URL"
	}
	return member
}

// locate picks the URL that is of most use to other machines, and resolves it.
func (s *source) locate(ctx context.Context, urls []string, stored []netip.Addr) (best target, addresses []netip.Addr) {
	for _, text := range urls {
		t, err := parseURL(text)
		if err != nil {
			continue
		}
		var found []netip.Addr
		if address, err := netip.ParseAddr(t.host); err == nil {
			found = []netip.Addr{address}
		} else if found, err = s.resolve(ctx, t.host); err != nil {
			found = stored
		}
		if found = choose(found, stored); best.port == 0 || reach(found) > reach(addresses) {
			best, addresses = t, found
		}
	}
	return best, addresses
}

// reach ranks addresses by who can use them: nobody, their own machine, anybody.
func reach(addresses []netip.Addr) int {
	switch {
	case len(addresses) == 0:
		return 0
	case addresses[0].IsLoopback():
		return 1
	}
	return 2
}

// choose returns one address of each family, IPv4 first. It keeps to the stored
// ones while they are offered, so that rotating DNS answers cause no writes.
func choose(offered, stored []netip.Addr) []netip.Addr {
	var usable, loopback []netip.Addr
	for _, address := range offered {
		switch address = address.Unmap().WithZone(""); {
		case address.IsGlobalUnicast():
			usable = append(usable, address)
		case address.IsLoopback():
			loopback = append(loopback, address)
		}
	}
	if len(usable) == 0 {
		usable = loopback
	}
	slices.SortFunc(usable, netip.Addr.Compare)
	var chosen []netip.Addr
	for _, address := range usable {
		if last := len(chosen) - 1; last < 0 || chosen[last].Is4() != address.Is4() {
			chosen = append(chosen, address)
		} else if slices.Contains(stored, address) {
			chosen[last] = address
		}
	}
	return chosen
}
