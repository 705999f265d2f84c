package bootstrap

import (
	"cmp"
	"context"
	"net/netip"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Announcer is what announces the host's floating addresses.
type Announcer struct {
	// ProviderMode returns how the host's LBProvider announces, or "" if it does not.
	ProviderMode func() v1alpha1.AnnounceMode
	// SetBootstrapped is told the addresses of the balancers that no binding has adopted, at each change.
	SetBootstrapped func(map[netip.Addr]v1alpha1.AnnounceMode)
}

// Plane is a data plane that also runs a manifest's balancers, and lets bindings adopt them.
//
// An adopted balancer keeps its local ID, because to change that would cut its connections. Plane
// translates, so that its callers see only the server's ID.
type Plane struct {
	hostlb.Provider
	announcer Announcer
	path      string
	files     *statefile.Tracker

	ledger atomic.Pointer[ledger]
	// changing is held to change the ledger, or a balancer that is not adopted yet.
	changing sync.Mutex
}

// Open reads what the state directory has about earlier manifests. Call AnnounceWith next.
func Open(ctx context.Context, plane hostlb.Provider, stateDir string, files *statefile.Tracker) (*Plane, error) {
	p := &Plane{Provider: plane, path: filepath.Join(stateDir, ledgerFile), files: files}
	stored, err := readLedger(ctx, p.path, files)
	if err != nil {
		return nil, err
	}
	p.ledger.Store(stored)
	return p, nil
}

// AnnounceWith tells the announcer of the stored balancers' addresses, and from then on of each
// change. Call it once, before any balancer is changed.
func (p *Plane) AnnounceWith(ctx context.Context, announcer Announcer) {
	p.announcer = announcer
	p.announce(ctx)
}

func (p *Plane) announce(ctx context.Context) {
	mode := p.fileMode()
	addresses := map[netip.Addr]v1alpha1.AnnounceMode{}
	refs, _ := p.Provider.List(ctx) // An engine lists from memory.
	for _, ref := range refs {
		if spec := p.unadopted(ref.ID); spec != nil {
			for _, address := range spec.Floating {
				addresses[address] = mode
			}
		}
	}
	p.announcer.SetBootstrapped(addresses)
}

// record changes the ledger. The caller holds p.changing.
func (p *Plane) record(ctx context.Context, change func(*ledger)) {
	before, next := p.ledger.Load().clone(), p.ledger.Load().clone()
	if change(next); !reflect.DeepEqual(before, next) {
		p.ledger.Store(next)
		p.files.Write(ctx, p.path, next.encode())
	}
}

// unadopted returns the spec of a bootstrap balancer that no binding has adopted, or nil if id is not that of one.
func (p *Plane) unadopted(id string) *provider.Spec {
	if !protocol.IsBootstrapID(id) || p.ledger.Load().Entries[id].Adopted {
		return nil
	}
	return p.Provider.Spec(id)
}

// adoptable returns the local ID and the spec of the balancer that a binding would adopt. The spec is nil if there is none.
func (p *Plane) adoptable(ref provider.Ref) (string, *provider.Spec) {
	if p.Spec(ref.ID) != nil {
		return "", nil
	}
	local := localID(ref.Namespace, ref.Name)
	return local, p.unadopted(local)
}

func (p *Plane) toLocal(id string) string { return p.ledger.Load().toLocal(id) }

func (p *Plane) toServer(ref provider.Ref) provider.Ref {
	ref.ID = cmp.Or(p.ledger.Load().Entries[ref.ID].ServerID, ref.ID)
	return ref
}

// Get also finds a bootstrap balancer of the same namespace and name.
func (p *Plane) Get(ctx context.Context, wanted provider.Balancer) (provider.Status, error) {
	if local, spec := p.adoptable(wanted.Ref); spec != nil {
		wanted.ID = local
	} else {
		wanted.ID = p.toLocal(wanted.ID)
	}
	return p.Provider.Get(ctx, wanted)
}

// Ensure adopts a bootstrap balancer of the same namespace and name, if there is one.
func (p *Plane) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	if e, listed := p.ledger.Load().Entries[localID(request.Namespace, request.Name)]; listed && !e.Adopted {
		return p.adopt(ctx, request)
	}
	// A ledger that was damaged lists nothing.
	if _, spec := p.adoptable(request.Ref); spec != nil {
		return p.adopt(ctx, request)
	}
	request.ID = p.toLocal(request.ID)
	return p.Provider.Ensure(ctx, request)
}

// adopt ends the manifest's say over the request's namespace and name, unless the request fails.
func (p *Plane) adopt(ctx context.Context, request provider.Request) (provider.Status, error) {
	p.changing.Lock()
	defer p.changing.Unlock()
	adopted := entry{Binding: bindingName(request.Ref), Adopted: true}
	local, spec := p.adoptable(request.Ref)
	if spec == nil {
		// The manifest's balancer could not be made, so the binding gets one of its own.
		request.ID = p.toLocal(request.ID)
		status, err := p.Provider.Ensure(ctx, request)
		if local = localID(request.Namespace, request.Name); err == nil && p.Provider.Spec(local) == nil {
			p.record(ctx, func(l *ledger) { l.Entries[local] = adopted })
		}
		return status, err
	}
	if err := checkAdoption(spec.Floating, request.Spec, p.fileMode(), p.announcer.ProviderMode()); err != nil {
		return provider.Status{}, err
	}
	adopted.ServerID, request.ID = request.ID, local
	status, err := p.Provider.Ensure(ctx, request)
	if err != nil {
		return status, err
	}
	p.record(ctx, func(l *ledger) { l.Entries[local] = adopted })
	p.announce(ctx)
	klog.FromContext(ctx).Info("A binding has adopted a balancer of --bootstrap; its entry in the file is ignored from now on", "binding", adopted.Binding)
	return status, nil
}

func (p *Plane) fileMode() v1alpha1.AnnounceMode {
	return cmp.Or(p.ledger.Load().Announce, v1alpha1.AnnounceLayer2)
}

// checkAdoption refuses a spec under which the host would stop announcing one of the addresses.
// The server itself may be reachable only there.
func checkAdoption(addresses []netip.Addr, spec provider.Spec, fileMode, mode v1alpha1.AnnounceMode) error {
	const prefix = "the balancer from peer-balancer's --bootstrap would lose its address %s"
	for _, address := range addresses {
		switch {
		case !slices.Contains(spec.Addresses, address):
			return provider.Conflict(prefix+"; add that to the binding's spec.addresses", address)
		case !slices.Contains(spec.Floating, address):
			return provider.Conflict(prefix+", which is in no pool; add it to the LBProvider's spec.addresses", address)
		case mode == "":
			return provider.Conflict(prefix+", because the LBProvider announces nothing; set its spec.announce", address)
		case mode != fileMode:
			return provider.Conflict(prefix+", which the file announces as %s and the LBProvider as %s; make them agree", address, fileMode, mode)
		}
	}
	return nil
}

// Delete does not match by name, so a binding whose adoption was refused takes nothing with it.
func (p *Plane) Delete(ctx context.Context, unwanted provider.Balancer) error {
	serverID := unwanted.ID
	unwanted.ID = p.toLocal(serverID)
	if err := p.Provider.Delete(ctx, unwanted); err != nil || unwanted.ID == serverID {
		return err
	}
	p.changing.Lock()
	defer p.changing.Unlock()
	p.record(ctx, func(l *ledger) {
		l.Entries[unwanted.ID] = entry{Binding: l.Entries[unwanted.ID].Binding, Adopted: true}
	})
	return nil
}

// List gives a balancer that is not adopted under its local ID. It is in order of ID.
func (p *Plane) List(ctx context.Context) ([]provider.Ref, error) {
	refs, err := p.Provider.List(ctx)
	for i := range refs {
		refs[i] = p.toServer(refs[i])
	}
	slices.SortFunc(refs, func(a, b provider.Ref) int { return cmp.Compare(a.ID, b.ID) })
	return refs, err
}

// Spec implements hostlb.Provider.
func (p *Plane) Spec(id string) *provider.Spec { return p.Provider.Spec(p.toLocal(id)) }

// Observe implements hostlb.Provider.
func (p *Plane) Observe(ctx context.Context, id string) ([]hostlb.Observation, error) {
	return p.Provider.Observe(ctx, p.toLocal(id))
}

// Connected implements provider.ConnectionReporter.
func (p *Plane) Connected(ctx context.Context, ref provider.Ref) ([]string, error) {
	ref.ID = p.toLocal(ref.ID)
	return p.Provider.Connected(ctx, ref)
}

// ReportBackends implements provider.BackendReporter.
func (p *Plane) ReportBackends(ctx context.Context, ref provider.Ref) ([]provider.HostReport, error) {
	ref.ID = p.toLocal(ref.ID)
	return p.Provider.ReportBackends(ctx, ref)
}

// Watch implements provider.Watcher.
func (p *Plane) Watch(ctx context.Context, changed func(provider.Ref)) {
	p.Provider.Watch(ctx, func(ref provider.Ref) { changed(p.toServer(ref)) })
}

// WatchBackends implements provider.BackendReporter.
func (p *Plane) WatchBackends(ctx context.Context, changed func(provider.Ref)) {
	p.Provider.WatchBackends(ctx, func(ref provider.Ref) { changed(p.toServer(ref)) })
}

func bindingName(ref provider.Ref) string { return ref.Namespace + "/" + ref.Name }
