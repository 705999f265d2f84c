package balancer

import (
	"bytes"
	"context"
	"encoding/json"
	"net/netip"
	"path/filepath"
	"sync"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

const addressFileVersion = 1

// addressState lets a host announce after a reboot with no server in reach. It has the keys of the heartbeats.
type addressState struct {
	Version int `json:"version"`
	// Orders is the server's last call of announce.
	Orders protocol.Announce `json:"orders"`
	// Applied says how current the host's balancers are.
	Applied rule.Version `json:"applied,omitzero"`
	// Addresses are those that the host may hold, so that the next process can remove what it no longer wants.
	Addresses []netip.Addr `json:"addresses,omitempty"`
}

// addressFile is addresses.json in the state directory.
type addressFile struct {
	path  string
	files *statefile.Tracker

	mu    sync.Mutex
	saved []byte
}

func openAddressFile(ctx context.Context, stateDir string, files *statefile.Tracker) (*addressFile, addressState, error) {
	f := &addressFile{path: filepath.Join(stateDir, "addresses.json"), files: files}
	state, err := statefile.Load(ctx, files, f.path, addressFileVersion, func(s *addressState) error { return validateOrders(&s.Orders) })
	if err != nil {
		return nil, state, err
	}
	f.saved = state.encode()
	return f, state, nil
}

func (s addressState) encode() []byte {
	s.Version = addressFileVersion
	if len(s.Addresses) == 0 {
		// It matters only beside addresses, and would make every host write the file for each change.
		s.Applied = rule.Version{}
	}
	content, _ := json.Marshal(s) // These types cannot fail.
	return append(content, '\n')
}

// save writes the state if it has changed. It reads the state under its own lock, so that an older one never comes last.
func (f *addressFile) save(ctx context.Context, current func() addressState) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if content := current().encode(); !bytes.Equal(content, f.saved) {
		f.saved = content
		f.files.Write(ctx, f.path, content)
	}
}
