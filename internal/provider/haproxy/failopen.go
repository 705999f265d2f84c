package haproxy

// In a balancer that fails open, each server has a fallback: a backup server with the same address and
// weight, and no check. HAProxy turns to the fallbacks by itself while no checked server is up.

import (
	"fmt"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

const fallbackSuffix = ":backup"

func (k serverKey) fallback() serverKey { return serverKey{k.proxy, k.name + fallbackSuffix} }

// owner returns the server to which a fallback's connections count. Any other server is its own.
func (k serverKey) owner() serverKey {
	return serverKey{k.proxy, strings.TrimSuffix(k.name, fallbackSuffix)}
}

// withFallback returns the servers of the current worker that carry a slot's connections.
func (b *balancer) withFallback(key serverKey) []serverKey {
	if b.Spec.FailsOpen() {
		return []serverKey{key.fallback(), key}
	}
	return []serverKey{key}
}

// fallbackWords follows a fallback's name, in the file and in "add server" alike.
func (b *balancer) fallbackWords(s *hostlb.Server) string {
	return fmt.Sprintf("%s id %d weight %d backup%s", s.Target, s.Number+backupNumbers, s.EffectiveWeight(), b.proxyHeaderOption())
}

func (b *balancer) addFallback(s slot) step {
	return step{fmt.Sprintf("add server %s %s", s.key.fallback(), b.fallbackWords(s.Server)), set(s.key.fallback(), "state ready")}
}

// add counts a fallback's traffic with that of its owner.
func (r *statRow) add(fallback statRow) {
	r.open += fallback.open
	r.totals.Connections += fallback.totals.Connections
	r.totals.Errors += fallback.totals.Errors
	r.totals.BytesSent += fallback.totals.BytesSent
	r.totals.BytesReceived += fallback.totals.BytesReceived
}
