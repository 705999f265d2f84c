package balancer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// storedVersion changes only when an older release would misread a file.
const storedVersion = 1

// storedProxy is the proxy provider with a file for each balancer.
type storedProxy struct {
	*proxy.Provider
	dir   string
	files *statefile.Tracker

	mu        sync.Mutex
	balancers map[string]*stored
}

type stored struct {
	Version           int `json:"version"`
	provider.Balancer `json:",inline"`

	// parked, if set, says why the balancer has not been served since the start.
	parked error
}

func openStoredProxy(ctx context.Context, config proxy.Config, dir string, files *statefile.Tracker) (*storedProxy, error) {
	if err := errors.Join(os.MkdirAll(dir, 0o700), atomicfile.Sweep(dir), files.FindDamaged(dir)); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	p := &storedProxy{dir: dir, files: files, balancers: map[string]*stored{}}
	if p.Provider, err = proxy.New(config); err != nil {
		return nil, err
	}
	for _, entry := range entries {
		id, ok := strings.CutSuffix(entry.Name(), ".json")
		if !ok {
			continue
		}
		b, err := p.read(id)
		switch {
		case statefile.IsIntact(err):
			// The file is not damaged, and will serve again once the cause has gone.
			klog.FromContext(ctx).Error(err, "Cannot read a stored balancer; it stays down until the server sends it", "file", p.file(id))
			continue
		case err != nil:
			files.SetAside(ctx, p.file(id), err)
			continue
		}
		p.balancers[id] = b
		if _, b.parked = p.Provider.Ensure(ctx, provider.Request{Balancer: b.Balancer}); b.parked != nil {
			klog.FromContext(ctx).Error(b.parked, "Leaving a balancer out until it can listen", "binding", klog.KRef(b.Namespace, b.Name))
		}
	}
	return p, nil
}

func (p *storedProxy) file(id string) string { return filepath.Join(p.dir, id+".json") }

func (p *storedProxy) read(id string) (*stored, error) {
	content, err := os.ReadFile(p.file(id))
	if err != nil {
		return nil, err
	}
	var b stored
	// The version is read even if the rest has another shape.
	err = json.Unmarshal(bytes.TrimPrefix(content, []byte("\ufeff")), &b)
	switch {
	case b.Version > storedVersion:
		return nil, statefile.LaterVersion(b.Version, storedVersion)
	case err != nil:
		return nil, err
	case b.Version != storedVersion || b.ID != id:
		return nil, fmt.Errorf("it holds balancer %q in version %d, and this release reads version %d", b.ID, b.Version, storedVersion)
	}
	b.Backends, _, err = usableBackends(b.Backends)
	return &b, errors.Join(err, validateRef(b.Ref), validateSpec(b.Spec, nil))
}

// Watch serves each parked balancer as soon as it can listen.
func (p *storedProxy) Watch(ctx context.Context, changed func(provider.Ref)) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, b := range p.balancers {
			if b.parked == nil {
				continue
			}
			if _, b.parked = p.Provider.Ensure(ctx, provider.Request{Balancer: b.Balancer}); b.parked == nil {
				changed(b.Ref)
			}
		}
	}, retryPeriod)
}

func (p *storedProxy) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	p.mu.Lock()
	if old := p.balancers[request.ID]; old != nil && request.PreserveBackends {
		request.Backends = old.Backends
	}
	b := &stored{Version: storedVersion, Balancer: request.Balancer}
	status, err := p.Provider.Ensure(ctx, request)
	if err == nil {
		p.balancers[request.ID] = b
	}
	p.mu.Unlock()
	if err != nil {
		return status, err
	}

	// Traffic first, and then the disk, for which other balancers need not wait.
	content, err := json.Marshal(b)
	if err != nil {
		return status, err
	}
	p.files.Write(ctx, p.file(b.ID), content)
	return status, nil
}

// Delete ends the traffic whatever the disk does, but fails while a restart would bring the balancer back.
func (p *storedProxy) Delete(ctx context.Context, unwanted provider.Balancer) error {
	removeErr := p.files.Remove(ctx, p.file(unwanted.ID))
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.balancers, unwanted.ID)
	return errors.Join(p.Provider.Delete(ctx, unwanted), removeErr)
}

func (p *storedProxy) Get(ctx context.Context, wanted provider.Balancer) (provider.Status, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b := p.balancers[wanted.ID]; b != nil && b.parked != nil {
		return provider.Status{Degraded: "cannot listen: " + b.parked.Error()}, nil
	}
	return p.Provider.Get(ctx, wanted)
}

func (p *storedProxy) List(context.Context) ([]provider.Ref, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var refs []provider.Ref
	for _, b := range p.balancers {
		refs = append(refs, b.Ref)
	}
	return refs, nil
}

func (p *storedProxy) Spec(id string) *provider.Spec {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b := p.balancers[id]; b != nil {
		return &b.Spec
	}
	return nil
}
