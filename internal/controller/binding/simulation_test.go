package binding

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/informers"
)

const (
	simulatedCallTimeout = 2 * time.Second
	simulatedResync      = time.Minute
	// settleTime outlasts the longest backoff, and then a drain timeout.
	settleTime = maxRetryDelay + 2*time.Minute
)

var seeds = flag.Uint64("seeds", 40, "how many seeds TestSimulation runs")

// TestSimulation runs real Controllers, one term after another, on the fake clock of synctest,
// which also fails the test if a goroutine is left. The seed fixes the edits, the changes of leader and
// the faults. Goroutines that are due at the same instant still run in any order, so replay a seed with
//
//	go test -run 'TestSimulation/seed=7$' -count 20
func TestSimulation(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { simulate(t, seed) })
		})
	}
}

func simulate(t *testing.T, seed uint64) {
	random, w := rand.New(rand.NewPCG(seed, 0)), newWorld(t, seed)
	p := &providerconfig.Provider{Provider: w, CallTimeout: simulatedCallTimeout, StartsEmpty: seed%2 == 0}
	w.allFail = seed%4 == 3
	_, stop := lead(w, p)
	defer func() { stop() }()
	for range 150 {
		switch n := random.IntN(36); {
		case n == 0:
			stop()
			_, stop = lead(w, p)
		case n < 12:
			w.locked(func() { editBinding(w, random) })
		case n >= 30:
			w.setFailsOn(string(rune('a'+random.IntN(6))), []string{"", "1", "12"}[random.IntN(3)])
		default:
			w.locked(func() { editPeer(w, random) })
		}
		time.Sleep([]time.Duration{time.Microsecond, 20 * time.Millisecond, time.Second, 4 * time.Second}[random.IntN(4)])
		// What the controller has due at this instant comes before the next edit.
		synctest.Wait()
	}

	w.locked(func() { w.faulty = false })
	time.Sleep(settleTime)
	w.locked(func() {
		checkConverged(w)
		checkNoBalancerLeaked(w)
		// Events that change nothing must cost nothing, and so must resyncs and a change of leader.
		w.changes, w.events = nil, nil
		for _, peer := range w.peers {
			store(w, peersResource, w.peers, peer.DeepCopy())
		}
		for _, binding := range w.bindings {
			store(w, bindingsResource, w.bindings, binding.DeepCopy())
		}
	})
	time.Sleep(3 * simulatedResync)
	stop()
	c, stop := lead(w, p)
	time.Sleep(simulatedResync)
	checkViewsAgreeWithStatus(w, c)
	w.locked(func() {
		if len(w.changes)+len(w.events) > 0 {
			t.Errorf("nothing changed, and yet: %q, %q", w.changes, w.events)
		}
		for _, binding := range w.bindings {
			store(w, bindingsResource, w.bindings, deleted(binding.DeepCopy()))
		}
		for _, peer := range w.peers {
			store(w, peersResource, w.peers, deleted(peer.DeepCopy()))
		}
	})
	time.Sleep(time.Minute)
	w.locked(func() {
		checkConverged(w)
		checkNoBalancerLeaked(w)
	})
	checkNoStateLeaked(t, c)
}

// lead starts a term. stop ends it, and may leave calls running that ignore their deadline.
func lead(w *world, p *providerconfig.Provider) (_ *Controller, stop func()) {
	return leadWith(w, map[string]*providerconfig.Provider{"fake": p}, nil)
}

func leadWith(w *world, inFile map[string]*providerconfig.Provider, others LBProviders) (_ *Controller, stop func()) {
	// The zero Logger discards the errors that the faults cause.
	ctx, cancel := context.WithCancel(klog.NewContext(w.t.Context(), klog.Logger{}))
	factory := informers.NewSharedInformerFactory(w.client, 0)
	c, err := New(Config{
		Client: w.client, Peers: factory.Peering().V1alpha1().PeerEndpoints(), Bindings: factory.Peering().V1alpha1().LBBindings(),
		Providers: inFile, LBProviders: others, ResyncPeriod: simulatedResync, Events: eventLog{w: w},
		Metrics: NewMetrics(metrics.NewKubeRegistry().MustRegister, nil), Leading: func() bool { return ctx.Err() == nil },
	})
	if err != nil {
		w.t.Fatal(err)
	}
	c.jitter = func() float64 { return w.dice("jitter").Float64() }
	factory.StartWithContext(ctx)
	done := make(chan error)
	go func() { done <- c.Run(ctx) }()
	// The fake client would miss a deletion between an informer's list and its watch.
	synctest.Wait()
	return c, func() {
		cancel()
		factory.Shutdown()
		if err := <-done; err != nil {
			w.t.Error(err)
		}
	}
}

func deleted[T object](o T) T {
	o.SetDeletionTimestamp(new(metav1.Now()))
	o.SetGeneration(o.GetGeneration() + 1)
	return o
}

func editBinding(w *world, random *rand.Rand) {
	name, n, value := fmt.Sprint("web", random.IntN(4)), random.IntN(8), random.IntN(2)
	binding := w.bindings[name].DeepCopy()
	switch {
	case binding == nil:
		binding = newBinding(name)
		binding.UID = types.UID(fmt.Sprint(w.version))
		if binding.Spec.OnLivenessLoss = v1alpha1.LivenessLossRemoveBackends; value == 0 || w.allFail {
			trustCheck(&binding.Spec)
		}
	case deleting(binding):
		return
	case n == 0:
		deleted(binding)
	case n == 1:
		binding.Spec.PeerSelector.MatchLabels["app"] = fmt.Sprint(value)
	case n == 2:
		binding.Spec.Algorithm = []v1alpha1.Algorithm{"", "Refused"}[value]
	case n == 3:
		binding.Spec.DeletionPolicy = []v1alpha1.DeletionPolicy{"", v1alpha1.DeletionPolicyRetain}[value]
	case n == 4:
		trustCheck(&binding.Spec)
	case n == 5:
		if binding.Spec.OnLivenessLoss = v1alpha1.LivenessLossRemoveBackends; value == 0 && !w.allFail {
			binding.Spec.HealthCheck = nil
		}
	default:
		binding.Spec.Ports[0].Port++
	}
	binding.Generation++
	store(w, bindingsResource, w.bindings, binding)
}

// newPeer returns a Ready peer, whose name is one letter.
func newPeer(name, app string) *v1alpha1.PeerEndpoint {
	peer := &v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, Labels: map[string]string{"app": app}}}
	peer.Spec.Addresses, peer.Status.Lease = []string{fmt.Sprint("192.0.2.", name[0])}, &v1alpha1.LeaseRecord{}
	return become(peer, v1alpha1.ReasonReady)
}

func become(peer *v1alpha1.PeerEndpoint, reason string) *v1alpha1.PeerEndpoint {
	peer.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, LastTransitionTime: metav1.Now()}}
	if reason == v1alpha1.ReasonReady {
		peer.Status.Conditions[0].Status = metav1.ConditionTrue
	}
	return peer
}

func editPeer(w *world, random *rand.Rand) {
	i, n, app := random.IntN(6), random.IntN(8), fmt.Sprint(random.IntN(2))
	name := string(rune('a' + i))
	peer := w.peers[name].DeepCopy()
	switch {
	case peer == nil:
		peer = newPeer(name, app)
	case n == 0:
		deleted(peer)
	case n < 3:
		become(peer, v1alpha1.ReasonReady)
	case meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionDrained) != nil:
		return
	case n == 3:
		peer.Labels["app"] = app
	case n == 4:
		become(peer, v1alpha1.ReasonNotReady)
	case n == 5:
		become(peer, v1alpha1.ReasonLeaseExpired)
	default:
		become(peer, v1alpha1.ReasonDraining)
		meta.SetStatusCondition(&peer.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionDrained, Status: metav1.ConditionFalse, Reason: v1alpha1.ReasonDraining})
	}
	store(w, peersResource, w.peers, peer)
}
