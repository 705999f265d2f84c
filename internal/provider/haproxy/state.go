package haproxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/backends"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

// stateVersion changes only when an older release would misread the file. Every
// later release must go on reading this version.
const stateVersion = 1

// stateHead and stateTail enclose the entries of the state file.
var stateHead, stateTail = fmt.Sprintf(`{"version":%d,"balancers":[`, stateVersion), "\n]}\n"

// storedParts is a balancer's JSON in pieces, so that a change encodes only the backends that it touches.
type storedParts struct {
	// head has the fields before the backends, and no closing brace.
	head     []byte
	backends [][]byte
	skipped  []byte
}

func (b *balancer) encodeParts(previous *balancer) (parts storedParts, err error) {
	head := b.Balancer
	head.Backends, head.Servers, head.Skipped = nil, nil, nil
	if parts.head, err = json.Marshal(head); err != nil {
		return parts, err
	}
	parts.head, parts.backends = bytes.TrimSuffix(parts.head, []byte("}")), make([][]byte, len(b.Backends))
	before, j := previous.Backends, 0
	for i := range b.Backends {
		for j < len(before) && before[j].Name < b.Backends[i].Name {
			j++
		}
		// Without addresses, the JSON tells nil from empty.
		if j < len(before) && len(before[j].Addresses) > 0 && backends.Equal(&before[j], &b.Backends[i]) {
			parts.backends[i] = previous.stored.backends[j]
			j++
		} else if parts.backends[i], err = json.Marshal(&b.Backends[i]); err != nil {
			return parts, err
		}
	}
	if len(b.Skipped) > 0 {
		parts.skipped, err = json.Marshal(b.Skipped)
	}
	return parts, err
}

// appendEntry adds the balancer's entry of the state file, which is the JSON of its hostlb.Balancer.
func (b *balancer) appendEntry(out []byte) []byte {
	out = append(out, b.stored.head...)
	out = appendList(out, "backends", len(b.Backends), func(i int) []byte { return b.stored.backends[i] })
	out = appendList(out, "servers", len(b.slots), func(i int) []byte { return b.slots[i].encoded })
	if b.stored.skipped != nil {
		out = append(append(out, `,"skipped":`...), b.stored.skipped...)
	}
	return append(out, '}')
}

// appendList adds a field to a JSON object, unless its list is empty.
func appendList(out []byte, field string, length int, item func(int) []byte) []byte {
	if length == 0 {
		return out
	}
	out = append(append(append(out, `,"`...), field...), `":[`...)
	for i := range length {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(out, item(i)...)
	}
	return append(out, ']')
}

// beforeEntry returns what precedes an entry of the state file.
func beforeEntry(index int) string {
	if index == 0 {
		return "\n"
	}
	return ",\n"
}

func encodeState(all balancers) []byte {
	out := []byte(stateHead)
	for i, b := range hostlb.Sorted(all) {
		out = b.appendEntry(append(out, beforeEntry(i)...))
	}
	return append(out, stateTail...)
}

func decodeState(content []byte) (balancers, error) {
	var file struct {
		Balancers []hostlb.Balancer `json:"balancers"`
	}
	if err := statefile.Decode(content, stateVersion, &file); err != nil {
		return nil, err
	}
	all := balancers{}
	for _, stored := range file.Balancers {
		if stored.ID == "" || all[stored.ID] != nil {
			return nil, errors.New("a balancer's ID is missing or repeated")
		}
		b, err := newBalancer(stored, nil)
		if err != nil {
			return nil, fmt.Errorf("balancer %q: %w", stored.ID, err)
		}
		all[b.ID] = b
	}
	return all, nil
}
