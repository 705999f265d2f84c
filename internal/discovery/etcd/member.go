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

// nameFor names a member's PeerEndpoint by the member's ID, since an etcd member has no name until
// it starts.
func nameFor(id uint64) string {
	return fmt.Sprintf("etcd-%x", id)
}

// describeAll describes the members concurrently, so that slow DNS look-ups do not add up.
func (s *source) describeAll(ctx context.Context, got memberList, known []discovery.Member) []discovery.Member {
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

// describe converts an entry of etcd's member list. If DNS fails it keeps the stored addresses,
// since that says nothing about the member. A peer URL is etcd's term for where a member listens to
// the other members.
func (s *source) describe(ctx context.Context, listed *etcdserverpb.Member, stored []netip.Addr) discovery.Member {
	member := discovery.Member{
		Name:        nameFor(listed.GetID()),
		Hostname:    discovery.ShortHostname(listed.GetName()),
		Annotations: map[string]string{},
	}
	if listed.GetName() != "" {
		member.Annotations[annotationMemberName] = listed.GetName()
	}
	clientURL, clientURLAddresses := s.bestURL(ctx, listed.GetClientURLs(), stored)
	peerURL, peerURLAddresses := s.bestURL(ctx, listed.GetPeerURLs(), stored)
	member.Addresses = clientURLAddresses
	if len(member.Addresses) == 0 {
		// The member has not started, or advertises 0.0.0.0 to clients. Use the host of its peer
		// URL.
		member.Addresses = peerURLAddresses
		if _, err := netip.ParseAddr(clientURL.host); err == nil {
			clientURL.host = peerURL.host
		}
	}
	if clientURL.port != 0 {
		member.Ports = append(member.Ports, v1alpha1.PeerPort{Name: portClient, Port: int32(clientURL.port), Protocol: v1alpha1.ProtocolTCP})
		member.Annotations[annotationClientURL] = clientURL.String()
	}
	if peerURL.port != 0 {
		member.Ports = append(member.Ports, v1alpha1.PeerPort{Name: portPeer, Port: int32(peerURL.port), Protocol: v1alpha1.ProtocolTCP})
	}

	switch {
	case len(member.Addresses) == 0:
		member.NotReady = fmt.Sprintf("none of %q resolves to a usable address", slices.Concat(listed.GetClientURLs(), listed.GetPeerURLs()))
	case len(listed.GetClientURLs()) == 0:
		member.NotReady = "it has been added but has not started"
	case listed.GetIsLearner():
		member.NotReady = errLearner.Error()
	case clientURL.port == 0:
		member.NotReady = "it has no HTTP or HTTPS client URL"
	}
	return member
}

// bestURL returns the first of the URLs with the highest reachRank, and its addresses.
func (s *source) bestURL(ctx context.Context, urls []string, stored []netip.Addr) (best target, addresses []netip.Addr) {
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
		if found = chooseAddresses(found, stored); best.port == 0 || reachRank(found) > reachRank(addresses) {
			best, addresses = t, found
		}
	}
	return best, addresses
}

// reachRank ranks addresses by who can reach them: 0 for nobody, 1 for their own machine, and 2 for
// other machines.
func reachRank(addresses []netip.Addr) int {
	switch {
	case len(addresses) == 0:
		return 0
	case addresses[0].IsLoopback():
		return 1
	}
	return 2
}

// chooseAddresses returns one address of each family, IPv4 first. It prefers the stored ones while
// they are offered, so that rotating DNS answers cause no writes.
func chooseAddresses(offered, stored []netip.Addr) []netip.Addr {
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
