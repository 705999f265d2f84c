package flap

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// tracker decides which peers of one namespace are marked. It does no I/O, has no lock and reads no clock.
type tracker struct {
	// recheck is called with the name of each peer for which decide should be called.
	recheck func(peer string)

	peers    map[string]*peer
	bindings map[string]*binding
	index    labelIndex

	// ready counts the Ready peers.
	ready int
	// lost has, for each peer that was lost within the window and has not returned, when it was lost.
	lost map[string]time.Time
	// lastOutage is the time of the latest loss that left several peers lost, and more than are Ready.
	lastOutage time.Time
}

func newTracker(recheck func(peer string)) *tracker {
	return &tracker{
		recheck: recheck, peers: map[string]*peer{}, bindings: map[string]*binding{},
		index: newLabelIndex(), lost: map[string]time.Time{},
	}
}

func (t *tracker) isEmpty() bool { return len(t.peers) == 0 && len(t.bindings) == 0 }

// putPeer takes a new or changed peer.
func (t *tracker) putPeer(object *v1alpha1.PeerEndpoint, now time.Time) {
	name := object.Name
	p := t.peers[name]
	if p == nil || p.object.UID != object.UID {
		t.removePeer(name)
		p = &peer{object: &v1alpha1.PeerEndpoint{}, history: historyOf(object.Status.Flapping, now)}
		t.peers[name] = p
		t.index.addPeer(name, nil)
	}
	before, wasReady := p.object, p.isReady()
	p.object = object
	switch {
	case p.isReady() && !wasReady:
		t.ready++
		p.readySince = now
	case wasReady && !p.isReady():
		t.ready--
	}
	t.countFall(p, before, now)
	if !maps.Equal(before.Labels, object.Labels) {
		t.index.removePeer(name, before.Labels)
		t.index.addPeer(name, object.Labels)
		t.updateBindings(name, before.Labels)
	}
	t.updateBindings(name, object.Labels)
	if _, lost := t.lost[name]; lost || p.flaps() || object.Status.Flapping != nil {
		t.recheck(name)
	}
}

// countFall updates the history of a peer that has just changed.
func (t *tracker) countFall(p *peer, before *v1alpha1.PeerEndpoint, now time.Time) {
	name, wasReady := p.object.Name, reasonOf(before) == v1alpha1.ReasonReady
	lostAt, wasLost := t.lost[name]
	switch {
	case isExempt(p.object) || isPlanned(before, p.object):
		p.history = history{}
		delete(t.lost, name)
	case wasReady && saysNotReady(p.object):
		p.addFall(now)
	case wasReady && isLost(p.object):
		if t.lost[name] = now; len(t.lost) > max(t.ready, 1) {
			t.lastOutage = now
		}
	case wasLost && !isLost(p.object):
		// A loss is judged at its end, when it is known whether it was part of an outage.
		delete(t.lost, name)
		if t.lastOutage.Before(lostAt) && !t.isTrusted(p) {
			p.addFall(lostAt)
		}
	}
}

// isTrusted tells whether a binding keeps the peer through its losses. Holding it out on its return
// would then cause the very break that damping is to prevent.
func (t *tracker) isTrusted(p *peer) bool {
	for b := range t.index.bindingsFor(p.object.Labels) {
		if b.trustsHealthCheck() && b.maySelect(p) {
			return true
		}
	}
	return false
}

func (t *tracker) removePeer(name string) {
	p := t.peers[name]
	if p == nil {
		return
	}
	if p.isReady() {
		t.ready--
	}
	delete(t.peers, name)
	delete(t.lost, name)
	t.index.removePeer(name, p.object.Labels)
	t.updateBindings(name, p.object.Labels)
}

// updateBindings brings the bindings that select the labels up to date with one peer, which may be
// gone or have other labels by now.
func (t *tracker) updateBindings(name string, labels map[string]string) {
	p := t.peers[name]
	for b := range t.index.bindingsFor(labels) {
		setMember(b.flapping, name, p != nil && p.flaps() && b.maySelect(p))
		if t.trackSteadyPeers(b); b.steady == nil {
			continue
		}
		if steady := p != nil && b.reliesOn(p); steady != b.steady.Has(name) {
			t.change(b, func() { setMember(b.steady, name, steady) })
		}
	}
}

// trackSteadyPeers fills b.steady when the binding gets its first flapping peer, and drops it after the last.
func (t *tracker) trackSteadyPeers(b *binding) {
	if len(b.flapping) == 0 {
		b.steady = nil
	} else if b.steady == nil {
		b.steady = sets.New[string]()
		for name := range t.index.peersFor(b) {
			setMember(b.steady, name, b.reliesOn(t.peers[name]))
		}
	}
}

// change edits a binding, and rechecks its flapping peers if it gains its first steady backend or loses its last.
func (t *tracker) change(b *binding, edit func()) {
	had := b.hasSteadyBackend()
	if edit(); b.hasSteadyBackend() != had {
		t.recheckAll(b)
	}
}

func (t *tracker) recheckAll(b *binding) {
	for name := range b.flapping {
		t.recheck(name)
	}
}

// putBinding takes a new or changed binding.
func (t *tracker) putBinding(object *v1alpha1.LBBinding) {
	selectors := selectorsOf(object)
	if b := t.bindings[object.Name]; b != nil && slices.EqualFunc(b.selectors, selectors, sameSelector) {
		t.change(b, func() { b.object = object })
		return
	}
	t.removeBinding(object.Name)
	b := &binding{object: object, selectors: selectors, flapping: sets.New[string]()}
	t.bindings[object.Name] = b
	t.index.addBinding(b)
	for name := range t.index.peersFor(b) {
		p := t.peers[name]
		setMember(b.flapping, name, p.flaps() && b.maySelect(p))
	}
	t.trackSteadyPeers(b)
	t.recheckAll(b)
}

func (t *tracker) removeBinding(name string) {
	if b := t.bindings[name]; b != nil {
		delete(t.bindings, name)
		t.index.removeBinding(b)
		t.recheckAll(b)
	}
}

// decision is what should become of one peer's mark.
type decision struct {
	// peer is nil if there is no such peer.
	peer *v1alpha1.PeerEndpoint
	// mark is what status.flapping should be.
	mark *v1alpha1.FlappingStatus
	// neededBy names a binding for whose sake a flapping peer has no mark.
	neededBy string
	// recheckAt, unless it is zero, is when to decide again even if nothing changes.
	recheckAt time.Time
}

func (d *decision) recheckBy(at time.Time) {
	if d.recheckAt.IsZero() || at.Before(d.recheckAt) {
		d.recheckAt = at
	}
}

// decide returns what should become of a peer's mark. It first forgets a loss or a history that has become too old.
func (t *tracker) decide(name string, now time.Time) decision {
	p := t.peers[name]
	if p == nil {
		return decision{}
	}
	d := decision{peer: p.object}
	if lostAt, lost := t.lost[name]; lost && now.Sub(lostAt) < window {
		d.recheckBy(lostAt.Add(window))
	} else {
		delete(t.lost, name)
	}
	if p.flaps() && p.isReady() {
		if now.Sub(p.readySince) < window {
			d.recheckBy(p.readySince.Add(window))
		} else {
			p.history = history{}
			t.updateBindings(name, p.object.Labels)
		}
	}
	if d.mark = p.mark(p.object.Status.Flapping, now); d.mark == nil {
		return d
	}
	for b := range t.index.bindingsFor(p.object.Labels) {
		if b.flapping.Has(name) && !b.hasSteadyBackend() {
			d.mark, d.neededBy = nil, b.object.Name
			return d
		}
	}
	d.recheckBy(d.mark.EndTime.Time)
	return d
}

func setMember[T comparable](set sets.Set[T], item T, member bool) {
	if member {
		set.Insert(item)
	} else {
		set.Delete(item)
	}
}
