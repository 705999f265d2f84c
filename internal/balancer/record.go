package balancer

import (
	"context"
	"encoding/json"
	"net/netip"
	"path/filepath"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

const recordVersion = 1

// record is what a joined host remembers about itself. It is apart from the key, so that it outlasts
// starting afresh, as the balancers do.
type record struct {
	Version int `json:"version"`
	// Address is the one from which the host reaches the server. After a reboot it is needed before there is a route.
	Address netip.Addr `json:"address,omitzero"`
	// Provider is the LBProvider that the stored balancers are from.
	Provider string `json:"provider,omitempty"`
	// Installation is the key ID of the balancer CA of the installation that the stored term is from.
	Installation []byte `json:"installation,omitempty"`

	path  string
	files *statefile.Tracker
}

func openRecord(ctx context.Context, stateDir string, files *statefile.Tracker) (*record, error) {
	path := filepath.Join(stateDir, "host.json")
	r, err := statefile.Load[record](ctx, files, path, recordVersion, nil)
	if err != nil {
		return nil, err
	}
	r.Version, r.path, r.files = recordVersion, path, files
	return &r, nil
}

func (r *record) save(ctx context.Context) {
	content, _ := json.Marshal(r) // These types cannot fail.
	r.files.Write(ctx, r.path, append(content, '\n'))
}
