package haproxy

import (
	"errors"
	"fmt"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

// stateVersion changes only when an older release would misread the file. Every
// later release must go on reading this version.
const stateVersion = 1

func encodeState(all balancers) []byte {
	out := fmt.Appendf(nil, `{"version":%d,"balancers":[`, stateVersion)
	for i, b := range hostlb.Sorted(all) {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(append(out, '\n'), b.encoded...)
	}
	return append(out, "\n]}\n"...)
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
		b, err := newBalancer(stored)
		if err != nil {
			return nil, fmt.Errorf("balancer %q: %w", stored.ID, err)
		}
		all[b.ID] = b
	}
	return all, nil
}
