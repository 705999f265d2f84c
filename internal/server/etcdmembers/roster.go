package etcdmembers

import "slices"

const (
	// dropAfter is how many checks another member must pass, while this one passes none, for
	// this one to be avoided. They take at most 0.8 s. That leaves time to renew the shortest lease,
	// which has 1.3 s left when its heartbeat is sent.
	dropAfter = 4
	// restoreAfter is how many checks an avoided member must pass to be used again.
	// They take 5 s, so that a member which comes and goes stays out.
	restoreAfter = 25
)

// roster decides which members are in use. It compares them with each other and reads no
// clock, so an election, a slow cluster or a stall of this process counts against none.
type roster map[string]*member

type member struct {
	avoided bool
	// answered is true once the member has passed a check.
	answered bool
	// behind counts, for each other member, the checks that it has passed since this one last did.
	behind map[string]int
	// streak counts the checks that this member has passed without falling behind.
	streak int
}

func newRoster(addresses []string) roster {
	r := roster{}
	for _, address := range addresses {
		r[address] = &member{behind: map[string]int{}}
	}
	return r
}

// inUse is true of an address outside the roster too, such as a server from --etcd-servers-overrides.
func (r roster) inUse(address string) bool {
	return r[address] == nil || !r[address].avoided
}

// untried returns the members that are in use although they have never passed a check.
func (r roster) untried() (addresses []string) {
	for address, m := range r {
		if !m.answered && !m.avoided {
			addresses = append(addresses, address)
		}
	}
	slices.Sort(addresses)
	return addresses
}

// passed notes that a member passed a check. It returns the others that this takes out
// of use, and whether the member itself is back in use. One member at least stays in use.
func (r roster) passed(address string) (dropped []string, restored bool) {
	othersInUse := false
	for name, other := range r {
		if name == address {
			continue
		}
		if other.behind[address]++; other.behind[address] >= dropAfter {
			if !other.avoided {
				dropped = append(dropped, name)
			}
			other.avoided, other.streak = true, 0
		}
		othersInUse = othersInUse || !other.avoided
	}
	m := r[address]
	clear(m.behind)
	m.answered = true
	m.streak++
	if m.avoided && (m.streak >= restoreAfter || !othersInUse) {
		m.avoided, restored = false, true
	}
	return dropped, restored
}
