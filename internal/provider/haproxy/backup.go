package haproxy

// In a balancer that fails open, each server has a backup: a second server with the same address and
// weight, and no check. HAProxy turns to the backups by itself while no checked server is up.

import (
	"fmt"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

const (
	backupSuffix = ":backup"
	// backupNumbers is added to a server's number to give its backup's. That is above those of
	// the stand-ins, and a whole number of turns of the hash ring, so that ClientIP clients stay.
	backupNumbers = 2 * (ringSize + 1)
)

func (k serverKey) backup() serverKey { return serverKey{k.proxy, k.name + backupSuffix} }

// owner returns the server to which a backup's connections count. Any other server is its own.
func (k serverKey) owner() serverKey {
	return serverKey{k.proxy, strings.TrimSuffix(k.name, backupSuffix)}
}

// withBackup returns the servers of the current worker that carry a slot's connections.
func (b *balancer) withBackup(key serverKey) []serverKey {
	if b.Spec.FailsOpen() {
		return []serverKey{key.backup(), key}
	}
	return []serverKey{key}
}

// backupWords follows a backup's name, in the file and in "add server" alike.
func (b *balancer) backupWords(s *hostlb.Server) string {
	return fmt.Sprintf("%s id %d weight %d backup%s", s.Target, s.Number+backupNumbers, s.EffectiveWeight(), b.proxyHeaderOption())
}

func (b *balancer) addBackup(s slot) step {
	return step{fmt.Sprintf("add server %s %s", s.key.backup(), b.backupWords(s.Server)), set(s.key.backup(), "state ready")}
}

// add counts a backup's traffic with that of its owner.
func (r *statRow) add(backup statRow) {
	r.open += backup.open
	r.totals.Connections += backup.totals.Connections
	r.totals.Errors += backup.totals.Errors
	r.totals.BytesSent += backup.totals.BytesSent
	r.totals.BytesReceived += backup.totals.BytesReceived
}
