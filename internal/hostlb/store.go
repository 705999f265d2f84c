package hostlb

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// storedVersion changes only when an older release would misread a file.
const storedVersion = 1

// Store keeps each balancer in a file of its own. It saves no servers or
// drains, and so suits a data plane whose connections end with this process.
type Store struct {
	Dir   string
	Files *statefile.Tracker
	// Validate, if set, checks a balancer that was read from a file. It may remove backends.
	Validate func(*provider.Balancer) error
}

// Stored is the content of a Store's file.
type Stored struct {
	Version           int `json:"version"`
	provider.Balancer `json:",inline"`
}

// Path returns the path of a balancer's file.
func (s *Store) Path(id string) string { return filepath.Join(s.Dir, id+".json") }

// Restore adds every balancer that can be read from a store, and sets damaged files aside.
// From then on, the engine saves each change there, and the state uses the store's Files.
func (s *State[B]) Restore(ctx context.Context, store *Store) error {
	s.store, s.Files = store, store.Files
	entries, err := os.ReadDir(store.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		// The first save makes the directory, so that a full disk does not prevent a start.
		return nil
	}
	if err := errors.Join(err, atomicfile.Sweep(store.Dir), s.Files.FindDamaged(store.Dir)); err != nil {
		return err
	}
	for _, entry := range entries {
		id, ok := strings.CutSuffix(entry.Name(), ".json")
		if !ok {
			continue
		}
		stored, err := store.Read(id)
		if err == nil {
			err = s.Build(s.host.Next(nil, &provider.Request{Balancer: stored.Balancer}, time.Now()))
		}
		if err := s.Files.SetAsideIfDamaged(ctx, store.Path(id), err); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot read a stored balancer; it stays down until the server sends it", "file", store.Path(id))
		}
	}
	return nil
}

// Read reads and validates one balancer's file.
func (s *Store) Read(id string) (stored Stored, err error) {
	content, err := os.ReadFile(s.Path(id))
	if err == nil {
		err = statefile.Decode(content, storedVersion, &stored)
	}
	if err != nil {
		return stored, err
	}
	if stored.ID != id {
		return stored, fmt.Errorf("it contains another balancer, %q", stored.ID)
	}
	if s.Validate != nil {
		err = s.Validate(&stored.Balancer)
	}
	return stored, err
}

func (s *Store) save(ctx context.Context, b *Balancer) {
	s.Files.Save(ctx, s.Path(b.ID), func() error {
		content, err := json.Marshal(Stored{storedVersion, provider.Balancer{Ref: b.Ref, Spec: b.Spec, Backends: b.Backends}})
		if err := cmp.Or(err, os.MkdirAll(s.Dir, 0o700)); err != nil {
			return err
		}
		return atomicfile.Update(s.Path(b.ID), content, 0o600)
	})
}
