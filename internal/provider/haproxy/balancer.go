package haproxy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"slices"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// ringSize is how many server numbers HAProxy's consistent hash tells apart.
const ringSize = 1<<20 - 1

// balancer is the engine's snapshot with its rendering, so that a change renders only one balancer.
type balancer struct {
	hostlb.Balancer
	check healthCheck
	// slots has an entry for each of Servers.
	slots []slot
	// replaced is the result of keepReplacedServers.
	replaced map[serverKey]serverKey
	// encoded is its entry in the state file.
	encoded json.RawMessage
	// sections is its part of the configuration. static is the
	// same without what the runtime API can change, so a change to it needs a reload.
	sections, static string
}

// slot is a server with its names in HAProxy: its own, and that of the stand-in that checkSteps may give it.
type slot struct {
	*hostlb.Server
	key, standIn serverKey
}

// balancers maps IDs to balancers.
type balancers map[string]*balancer

func newBalancer(snapshot hostlb.Balancer) (*balancer, error) {
	b := &balancer{Balancer: snapshot}
	b.Servers = numbered(b.Servers)
	b.replaced = b.keepReplacedServers()
	for i := range b.Servers {
		key := b.key(&b.Servers[i])
		b.slots = append(b.slots, slot{&b.Servers[i], key, serverKey{key.proxy, key.name + ":check"}})
	}
	var err error
	if b.check, err = newHealthCheck(b.Spec.HealthCheck); err != nil {
		return nil, err
	}
	if b.encoded, err = json.Marshal(b.Balancer); err != nil {
		return nil, err
	}
	b.sections, b.static, err = b.render()
	return b, err
}

// keepReplacedServers calls off the drains that the first release began by mistake. When a check's port changed,
// it unlisted the server and added another with the same ServerID. The old one keeps its sessions for
// as long as the new one is Ready. The result maps each such old server to the new one.
func (b *balancer) keepReplacedServers() map[serverKey]serverKey {
	replaced := map[serverKey]serverKey{}
	unlisted := map[hostlb.ServerID][]*hostlb.Server{}
	for i := range b.Servers {
		if s := &b.Servers[i]; s.State == hostlb.Unlisted {
			unlisted[s.ServerID] = append(unlisted[s.ServerID], s)
		}
	}
	for i := range b.Servers {
		if s := &b.Servers[i]; s.State == provider.BackendReady {
			for _, old := range unlisted[s.ServerID] {
				old.DrainingSince, replaced[b.key(old)] = time.Time{}, b.key(s)
			}
		}
	}
	return replaced
}

// serverName is what HAProxy lists a server's sessions under, in old workers too. It must never change
// for a server, and must be what the first release would give it, which hashed the check's port too.
func serverName(s *hostlb.Server) string {
	return fmt.Sprintf("%s:%08x", escapeName(s.Backend), hash(fmt.Sprint(s.Target, cmp.Or(s.FirstCheckPort, s.CheckPort))))
}

// numbered returns the servers in the order of the configuration, with a number for each new one.
//
// A server's number (HAProxy's "id") and weight alone decide which clients hash to it. Left to itself,
// HAProxy would number servers by position, and so move clients at each reload and disagree with other
// balancer hosts. The number comes from the name, as in the first release, so that both versions agree.
func numbered(servers []hostlb.Server) []hostlb.Server {
	type place struct {
		listener uint16
		number   int
	}
	taken := make(map[place]bool, len(servers))
	for _, s := range servers {
		taken[place{s.Listener, s.Number}] = true
	}
	servers = slices.Clone(servers)
	for i := range servers {
		if s := &servers[i]; s.Number == 0 {
			s.Number = int(hash(serverName(s))%ringSize) + 1
			for taken[place{s.Listener, s.Number}] {
				s.Number = s.Number%ringSize + 1
			}
			taken[place{s.Listener, s.Number}] = true
		}
	}
	slices.SortFunc(servers, func(a, b hostlb.Server) int {
		return cmp.Or(cmp.Compare(a.Listener, b.Listener), cmp.Compare(a.Backend, b.Backend), cmp.Compare(a.Number, b.Number))
	})
	return servers
}

func hash(text string) uint32 {
	h := fnv.New32a()
	h.Write([]byte(text))
	return h.Sum32()
}

// proxyName names the HAProxy section of one listener.
func (b *balancer) proxyName(listener uint16) string {
	return fmt.Sprintf("%s:%d", escapeName(b.ID), listener)
}

func (b *balancer) key(s *hostlb.Server) serverKey {
	return serverKey{proxy: b.proxyName(s.Listener), name: serverName(s)}
}
