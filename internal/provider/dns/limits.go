package dns

import "github.com/miekg/dns"

const (
	// maxMembers is BIND's default for max-records-per-type. It fails any update that gives a name more.
	maxMembers = 100

	// maxWriteSize bounds the bytes that it takes to write all of a balancer. An update must fit in
	// one message of 64 KiB, and may also have to remove all that was there before, which takes at
	// most two thirds as much as writing it did.
	maxWriteSize = 36 << 10
)

// writeSize is an upper bound on the bytes in an update that writes all these names and records.
func (r records) writeSize() int {
	size := r.recordsSize()
	for name := range r {
		size += nameSize(name)
	}
	return size
}

// nameSize is for the five times that an update can mention a name besides its records: in the
// new marker, and in four prerequisites or deletions. The marker's entry is the longest of these.
func nameSize(name relativeName) int {
	const lengthAndEqualsSign = 2
	return 5 * (len(name) + lengthAndEqualsSign + 2*digestBytes)
}

// recordsSize counts on compression to replace the domain in each record's own name with a pointer.
func (r records) recordsSize() int {
	const lengthAndPointer = 3
	size := 0
	for name, set := range r {
		for _, record := range set {
			size += dns.Len(record) - len(record.Header().Name) + len(name) + lengthAndPointer
		}
	}
	return size
}
