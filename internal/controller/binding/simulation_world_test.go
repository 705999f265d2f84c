package binding

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	clienttesting "k8s.io/client-go/testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/fake"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var (
	bindingsResource = v1alpha1.SchemeGroupVersion.WithResource("lbbindings")
	peersResource    = v1alpha1.SchemeGroupVersion.WithResource("peerendpoints")
)

type object interface {
	runtime.Object
	metav1.Object
}

// world is what the simulated Controller talks to: an API server and a provider, both unreliable.
type world struct {
	t      *testing.T
	client *fake.Clientset
	seed   uint64

	mu sync.Mutex
	// faulty says that some calls and writes go wrong.
	faulty bool
	// version is the last resourceVersion.
	version  int
	bindings map[string]*v1alpha1.LBBinding
	peers    map[string]*v1alpha1.PeerEndpoint
	// balancers, retained and calling are keyed by the name of the binding.
	balancers         map[string]provider.Request
	retained, calling map[string]bool
	// changes lists the controller's writes, and its calls other than resyncs.
	changes []string

	checks
	// beforeEnsure, if set, runs first in each Ensure, and may fail it.
	beforeEnsure func() error
}

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{
		t: t, client: fake.NewSimpleClientset(), seed: seed, faulty: true,
		bindings: map[string]*v1alpha1.LBBinding{}, peers: map[string]*v1alpha1.PeerEndpoint{},
		balancers: map[string]provider.Request{}, retained: map[string]bool{}, calling: map[string]bool{},
		checks: checks{failsOn: map[string]string{}},
	}
	w.client.PrependReactor("update", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		written := action.(clienttesting.UpdateAction).GetObject().DeepCopyObject().(object)
		return true, written, w.update(action.GetResource(), action.GetSubresource(), written)
	})
	return w
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

// dice returns random numbers that depend only on the seed, the subject and the time. One shared
// source would make a call's faults depend on which other calls the scheduler ran first.
func (w *world) dice(subject string) *rand.Rand {
	return rand.New(rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, w.seed, subject, time.Now().UnixNano()))))
}

// oneIn decides whether a fault strikes the subject now.
func (w *world) oneIn(n int, fault, subject string) bool {
	return w.faulty && w.dice(fault+subject).IntN(n) == 0
}

// store writes an object, or removes it if it is deleted and has no finalizer.
func store[T object](w *world, resource schema.GroupVersionResource, all map[string]T, o T) {
	w.version++
	o.SetResourceVersion(strconv.Itoa(w.version))
	_, exists := all[o.GetName()]
	all[o.GetName()] = o
	var err error
	switch tracker := w.client.Tracker(); {
	case o.GetDeletionTimestamp() != nil && len(o.GetFinalizers()) == 0:
		delete(all, o.GetName())
		err = tracker.Delete(resource, o.GetNamespace(), o.GetName())
	case exists:
		err = tracker.Update(resource, o, o.GetNamespace())
	default:
		err = tracker.Create(resource, o, o.GetNamespace())
	}
	if err != nil {
		w.t.Error(err)
	}
}

// update takes a write of the controller. One in ten fails, before or after it is stored.
func (w *world) update(resource schema.GroupVersionResource, subresource string, written object) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	name := written.GetName()
	w.changes = append(w.changes, fmt.Sprint("update ", resource.Resource, "/", name, " ", subresource))
	current, err := w.client.Tracker().Get(resource, written.GetNamespace(), name)
	switch {
	case err != nil:
		return err
	case current.(object).GetResourceVersion() != written.GetResourceVersion():
		return errConflict
	case w.oneIn(20, "write fails", name):
		return apierrors.NewInternalError(errAway)
	}
	switch o := written.(type) {
	case *v1alpha1.LBBinding:
		store(w, resource, w.bindings, o)
		w.checkNeverGreen(o)
		if w.bindings[name] == nil {
			w.retained[name] = o.Spec.DeletionPolicy == v1alpha1.DeletionPolicyRetain
		}
	case *v1alpha1.PeerEndpoint:
		store(w, resource, w.peers, o)
		w.checkDrains()
	}
	if w.oneIn(20, "answer to write is lost", name) {
		return apierrors.NewInternalError(errAway)
	}
	return nil
}

// checkDrains fails if a balancer sends to a drained peer that its binding's applied spec selects.
func (w *world) checkDrains() {
	for name, balancer := range w.balancers {
		binding := w.bindings[name]
		if binding == nil || deleting(binding) || binding.Status.AppliedSpec == nil || balancer.PreserveBackends {
			continue
		}
		for _, backend := range balancer.Backends {
			peer := w.peers[backend.Name]
			if peer != nil && backend.State == provider.BackendReady && selects(binding.Status.AppliedSpec, peer) &&
				meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionDrained) {
				w.t.Errorf("drained too early: the balancer %s still sends to %s", name, peer.Name)
			}
		}
	}
}

func selects(spec *v1alpha1.LBBindingSpec, peer *v1alpha1.PeerEndpoint) bool {
	return spec.PeerSelector.MatchLabels["app"] == peer.Labels["app"]
}

// call runs one call of the provider. It may be slow, ignore its deadline, panic, or fail before or after its effect.
func (w *world) call(name string, effect func() error) (err error) {
	delay := 10 * time.Millisecond
	w.locked(func() {
		if w.calling[name] {
			w.t.Errorf("two calls at once for the balancer %s", name)
		}
		if w.calling[name] = true; w.oneIn(15, "hangs", name) {
			delay = 3 * simulatedCallTimeout
		} else if w.oneIn(3, "slow", name) {
			delay = simulatedCallTimeout / 2
		}
	})
	// A few more microseconds keep the calls that start together from ending together.
	time.Sleep(delay + time.Duration(w.dice(name).IntN(1e5)))
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.calling, name)
	switch {
	case w.oneIn(40, "panics", name):
		panic("nil map")
	case w.oneIn(15, "fails", name):
		return errAway
	case w.oneIn(15, "pending", name):
		return &provider.RetryError{After: time.Second}
	}
	if err = effect(); err == nil && w.oneIn(15, "answer is lost", name) {
		return errAway
	}
	return err
}

func (w *world) Check(_ context.Context, spec provider.Spec) error {
	if spec.Algorithm != "" {
		return errRefused
	}
	return nil
}

func (w *world) Get(_ context.Context, balancer provider.Balancer) (provider.Status, error) {
	return provider.Status{}, w.call(balancer.Name, func() error {
		if _, exists := w.balancers[balancer.Name]; !exists {
			return provider.ErrNotFound
		}
		return nil
	})
}

func (w *world) Ensure(_ context.Context, request provider.Request) (provider.Status, error) {
	var before func() error
	if w.locked(func() { before = w.beforeEnsure }); before != nil {
		if err := before(); err != nil {
			return provider.Status{}, err
		}
	}
	return provider.Status{}, w.call(request.Name, func() error {
		if w.oneIn(15, "conflict", request.Name) {
			return provider.Conflict("the port is taken")
		}
		if !request.Resync {
			w.changes = append(w.changes, "ensure "+request.Name)
		}
		if old, exists := w.balancers[request.Name]; exists && request.PreserveBackends {
			request.Backends = old.Backends
		}
		w.balancers[request.Name] = request
		w.checkDrains()
		return nil
	})
}

func (w *world) Delete(_ context.Context, balancer provider.Balancer) error {
	return w.call(balancer.Name, func() error {
		w.changes = append(w.changes, "delete "+balancer.Name)
		delete(w.balancers, balancer.Name)
		return nil
	})
}

// readyPeers returns the names of the Ready peers that a spec selects, and with lost also of the lost ones.
func (w *world) readyPeers(spec *v1alpha1.LBBindingSpec, lost bool) (names string) {
	for _, name := range slices.Sorted(maps.Keys(w.peers)) {
		peer := w.peers[name]
		if reason := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady).Reason; selects(spec, peer) &&
			(reason == v1alpha1.ReasonReady || lost && reason == v1alpha1.ReasonLeaseExpired) {
			names += name
		}
	}
	return names
}
