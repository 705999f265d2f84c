package haproxy

// In a balancer that fails open, each server has a twin: a backup server with the same address and
// weight, and no check. HAProxy turns to the twins by itself while no checked server is up.

import (
	"fmt"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

const twinSuffix = ":backup"

func (k serverKey) twin() serverKey { return serverKey{k.proxy, k.name + twinSuffix} }

// owner returns the server to which a twin's connections count. Any other server is its own.
func (k serverKey) owner() serverKey {
	return serverKey{k.proxy, strings.TrimSuffix(k.name, twinSuffix)}
}

// withTwin returns the servers of the current worker that carry a slot's connections.
func (b *balancer) withTwin(key serverKey) []serverKey {
	if b.Spec.FailsOpen() {
		return []serverKey{key.twin(), key}
	}
	return []serverKey{key}
}

// twinWords follows a twin's name, in the file and in "add server" alike.
func (b *balancer) twinWords(s *hostlb.Server) string {
	return fmt.Sprintf("%s id %d weight %d backup%s", s.Target, s.Number+backupNumbers, s.EffectiveWeight(), b.proxyHeaderOption())
}

func (b *balancer) addTwin(s slot) step {
	return step{fmt.Sprintf("add server %s %s", s.key.twin(), b.twinWords(s.Server)), set(s.key.twin(), "state ready")}
}

// add counts a twin's traffic with that of its owner.
func (r *statRow) add(twin statRow) {
	r.open += twin.open
	r.totals.Connections += twin.totals.Connections
	r.totals.Errors += twin.totals.Errors
	r.totals.BytesSent += twin.totals.BytesSent
	r.totals.BytesReceived += twin.totals.BytesReceived
}
