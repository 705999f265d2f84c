package haproxy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"reflect"
	"slices"
	"sort"
	"strings"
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
	// stored is the rest of its entry in the state file, besides that of the slots.
	stored storedParts
	// sectionHeads has each listener's section of the configuration, up to its servers.
	sectionHeads []string
	// static is its configuration without what the runtime API can change, so a change to it needs a reload.
	static string
	// heading is the comment above its sections.
	heading string
}

// slot is a server with the text that is derived from it.
type slot struct {
	*hostlb.Server
	*serverText
}

// serverText is immutable, and passes from one snapshot to the next while the server and the spec stay the same.
type serverText struct {
	// key is the server's name in HAProxy, and standIn that of the stand-in that checkSteps may give it.
	key, standIn serverKey
	// line is its part of the configuration, and encoded that of the state file.
	line    string
	encoded []byte
}

// balancers maps IDs to balancers.
type balancers map[string]*balancer

// newBalancer renders a snapshot. It reuses what has not changed since previous, which may be nil.
func newBalancer(snapshot hostlb.Balancer, previous *balancer) (*balancer, error) {
	if previous == nil || !reflect.DeepEqual(&previous.Spec, &snapshot.Spec) {
		previous = &balancer{}
	}
	b := &balancer{Balancer: snapshot, heading: fmt.Sprintf("\n# Binding %s/%s\n", escapeName(snapshot.Namespace), escapeName(snapshot.Name))}
	b.Servers = numbered(b.Servers)
	b.replaced = b.keepReplacedServers()
	var err error
	if b.check, err = newHealthCheck(b.Spec.HealthCheck, b.Spec.KeepsFailedConnections()); err != nil {
		return nil, err
	}
	if b.slots, err = b.makeSlots(previous.slots); err != nil {
		return nil, err
	}
	if b.stored, err = b.encodeParts(previous); err != nil {
		return nil, err
	}
	b.sectionHeads, b.static, err = b.renderHeads()
	return b, err
}

func (b *balancer) makeSlots(before []slot) ([]slot, error) {
	slots := make([]slot, len(b.Servers))
	for i := range b.Servers {
		s := &b.Servers[i]
		for len(before) > 0 && configOrder(before[0].Server, s) < 0 {
			before = before[1:]
		}
		if len(before) > 0 && *before[0].Server == *s {
			slots[i], before = slot{s, before[0].serverText}, before[1:]
			continue
		}
		encoded, err := json.Marshal(s)
		if err != nil {
			return nil, err
		}
		key := b.key(s)
		slots[i] = slot{s, &serverText{
			key: key, standIn: serverKey{key.proxy, key.name + ":check"},
			line: b.serverLines(key, s), encoded: encoded,
		}}
	}
	return slots, nil
}

// keepReplacedServers calls off the drains that the first release began by mistake. When a check's port changed,
// it unlisted the server and added another with the same ServerID. The old one keeps its sessions for
// as long as the new one is Ready. The result maps each such old server to the new one.
func (b *balancer) keepReplacedServers() map[serverKey]serverKey {
	if !slices.ContainsFunc(b.Servers, func(s hostlb.Server) bool { return s.State == hostlb.Unlisted }) {
		return nil
	}
	// An earlier snapshot may share them.
	b.Servers = slices.Clone(b.Servers)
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
	done := true
	for i := 0; done && i < len(servers); i++ {
		done = servers[i].Number != 0 && (i == 0 || configOrder(&servers[i-1], &servers[i]) <= 0)
	}
	if done {
		return servers
	}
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
	sort.Slice(servers, func(i, j int) bool { return configOrder(&servers[i], &servers[j]) < 0 })
	return servers
}

func configOrder(a, b *hostlb.Server) int {
	return cmp.Or(cmp.Compare(a.Listener, b.Listener), strings.Compare(a.Backend, b.Backend), cmp.Compare(a.Number, b.Number))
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
