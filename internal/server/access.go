package server

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// Access is how clients reach a server, as it last ran. The issue and backup
// commands read it, so that they need none of the server's flags.
type Access struct {
	URL string `json:"url"`
	// CA verifies the serving certificate.
	CA           []byte `json:"ca"`
	Standalone   bool   `json:"standalone"`
	ExternalEtcd bool   `json:"externalEtcd"`
}

func accessPath(dataDir string) string { return filepath.Join(dataDir, "run", "access.json") }

// ReadAccess reads what a server left in its data directory.
func ReadAccess(dataDir string) (Access, error) {
	var access Access
	data, err := os.ReadFile(accessPath(dataDir))
	if err != nil {
		return access, err
	}
	if err := json.Unmarshal(data, &access); err != nil {
		return access, fmt.Errorf("%s: %w", accessPath(dataDir), err)
	}
	return access, nil
}

// writeAccess must wait until the port is known.
func (s *Server) writeAccess() error {
	data, err := json.Marshal(Access{URL: s.options.localURL(), CA: s.servingCA, Standalone: s.options.Standalone, ExternalEtcd: s.store.embedded == nil})
	if err != nil {
		return err
	}
	return atomicfile.Write(accessPath(s.options.DataDir), data, 0o600)
}
