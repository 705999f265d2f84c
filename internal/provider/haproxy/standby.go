package haproxy

// A standby is one of HAProxy's backup servers, so HAProxy turns to it by itself. No command
// turns a server into a backup or back, so a backend that changes sides costs a reload.

import (
	"fmt"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// backupNumbers is added to the number of a backup server, since "show servers state" tells it apart in no other
// way. That is above the stand-ins' numbers, and a whole number of turns of the hash ring, so that ClientIP clients stay.
const backupNumbers = 2 * (ringSize + 1)

// idOf returns the "id" of a server in HAProxy.
func idOf(s *hostlb.Server) int {
	if s.Standby {
		return s.Number + backupNumbers
	}
	return s.Number
}

// checkStandbysMatch returns errRefused, which leads to a reload, if a server is on the wrong side.
func checkStandbysMatch(b *balancer, live liveServers) error {
	for _, s := range b.slots {
		if l := live[s.key]; l.exists && s.State != hostlb.Unlisted && l.backup != s.Standby {
			return fmt.Errorf("%w to change whether %s is a backup", errRefused, l.key)
		}
	}
	return nil
}
