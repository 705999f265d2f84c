package haproxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

// stateVersion changes only when an older release would misread the file. Every
// later release must go on reading this version.
const stateVersion = 1

func encodeState(all balancers) []byte {
	out := fmt.Appendf(nil, `{"version":%d,"balancers":[`, stateVersion)
	for i, b := range all.sorted() {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(append(out, '\n'), b.encoded...)
	}
	return append(out, "\n]}\n"...)
}

func decodeState(content []byte) (balancers, error) {
	var file struct {
		Version   int               `json:"version"`
		Balancers []json.RawMessage `json:"balancers"`
	}
	// The version is read even if the rest has another shape.
	err := json.Unmarshal(bytes.TrimPrefix(content, []byte("\ufeff")), &file)
	switch {
	case file.Version > stateVersion:
		return nil, statefile.LaterVersion(file.Version, stateVersion)
	case err != nil:
		return nil, err
	case file.Version != stateVersion:
		return nil, errors.New("it has no version")
	}
	all := balancers{}
	for _, encoded := range file.Balancers {
		var r record
		if err := json.Unmarshal(encoded, &r); err != nil {
			return nil, err
		}
		if r.ID == "" || all[r.ID] != nil {
			return nil, errors.New("a balancer's ID is missing or repeated")
		}
		b, err := newBalancer(r)
		if err != nil {
			return nil, fmt.Errorf("balancer %q: %w", r.ID, err)
		}
		all[r.ID] = b
	}
	return all, nil
}
