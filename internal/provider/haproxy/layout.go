package haproxy

import (
	"crypto/sha256"
	"fmt"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// layout is the balancers in the order of the files, with their fingerprint.
type layout struct {
	sorted      []*balancer
	fingerprint string
}

// fingerprint changes with everything that only a reload can change. HAProxy gives
// it back as its description, which tells what a running worker has loaded.
func fingerprint(all balancers) string { return layoutOf(all).fingerprint }

func layoutOf(all balancers) layout {
	sorted, sum := hostlb.Sorted(all), sha256.New()
	sum.Write([]byte(preamble))
	for _, b := range sorted {
		if b.Parked == nil {
			sum.Write([]byte(b.static))
		}
	}
	return layout{sorted, fmt.Sprintf("%x", sum.Sum(nil)[:12])}
}

// update makes l the layout of all. After a change that needed no reload, it neither sorts nor hashes.
func (l *layout) update(all balancers) {
	same := len(all) > 0 && len(all) == len(l.sorted)
	for i := 0; same && i < len(l.sorted); i++ {
		old, b := l.sorted[i], all[l.sorted[i].ID]
		same = b != nil && b.static == old.static && (b.Parked == nil) == (old.Parked == nil)
		l.sorted[i] = b
	}
	if !same {
		*l = layoutOf(all)
	}
}
