package streams

import "time"

// maxQuiet bounds the time between a peer's renewals while it skips some. It must notice a silent replica
// and move, within the life of the replica's keys and the hold that follows.
const maxQuiet = 3500 * time.Millisecond

// renewalsToSkip says how many renewals a peer may leave out, given how long the replica expects to stay overloaded.
// After a restart, the renewals of the peers that are back would otherwise take the CPU that the others
// need to come back. The leader holds expiries meanwhile, so the longer leases cost little.
func renewalsToSkip(overload, duration time.Duration) uint8 {
	interval := duration / 3
	if overload == 0 || 2*interval > maxQuiet {
		return 0
	}
	return uint8(max(min(overload, maxQuiet)/interval-1, 1))
}
