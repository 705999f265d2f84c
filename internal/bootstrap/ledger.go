package bootstrap

import (
	"context"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"

	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	ledgerFile    = "bootstrap.json"
	ledgerVersion = 1
)

// HasState tells whether a manifest was ever applied with this state directory.
func HasState(stateDir string) bool {
	_, err := os.Stat(filepath.Join(stateDir, ledgerFile))
	return err == nil
}

// ledger is what a host remembers of its manifests. The data plane keeps the balancers themselves.
// Its JSON is a stored format. Once a Plane has published a ledger, that never changes.
type ledger struct {
	Version int `json:"version"`
	// Announce is the mode of the last manifest that could be read.
	Announce v1alpha1.AnnounceMode `json:"announce,omitempty"`
	// Entries is by local ID. An adopted one stays for good.
	Entries map[string]entry `json:"entries,omitempty"`
}

// entry is one binding of a manifest.
type entry struct {
	// Binding is its namespace and name, for those who read the file.
	Binding string `json:"binding"`
	// Adopted means that the manifest no longer has a say.
	Adopted bool `json:"adopted,omitempty"`
	// ServerID is set while the balancer under the local ID is the server's balancer of this ID.
	ServerID string `json:"serverID,omitempty"`
}

func readLedger(ctx context.Context, path string, files *statefile.Tracker) (*ledger, error) {
	stored, err := statefile.Load[ledger](ctx, files, path, ledgerVersion, nil)
	if err != nil {
		return nil, err
	}
	stored.Version = ledgerVersion
	return &stored, nil
}

func (l *ledger) clone() *ledger {
	next := &ledger{Version: l.Version, Announce: l.Announce, Entries: map[string]entry{}}
	maps.Copy(next.Entries, l.Entries)
	return next
}

func (l *ledger) encode() []byte {
	content, _ := json.MarshalIndent(l, "", "  ") // These types cannot fail.
	return append(content, '\n')
}

// toLocal returns the data plane's ID for one of the server's.
func (l *ledger) toLocal(id string) string {
	for local, e := range l.Entries {
		if e.ServerID == id && id != "" {
			return local
		}
	}
	return id
}
