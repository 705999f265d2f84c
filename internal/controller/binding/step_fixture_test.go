package binding

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/dump"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// fixture runs step with scripted results, in place of the executor.
type fixture struct {
	env     environment
	state   state
	binding *v1alpha1.LBBinding
	// ready has one letter for each Ready backend.
	ready string
	nodes bool
	// results are what the next calls of each verb return. Further ones succeed.
	results         map[providerconfig.Verb][]error
	planAt          time.Time
	resync, restore bool
	// recheck lasts for one sync.
	recheck bool
	labels  labels.Set
	now     time.Time
}

func newBinding(name string) *v1alpha1.LBBinding {
	return &v1alpha1.LBBinding{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, Generation: 1, Finalizers: []string{v1alpha1.FinalizerLoadBalancer}},
		Spec: v1alpha1.LBBindingSpec{
			Provider: "fake", Ports: []v1alpha1.BindingPort{{Port: 80}}, PeerSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "0"}},
		},
	}
}

// healthyFixture is a binding on port 80 whose balancer has just been given a and b. Its next resync is in 90 s.
func healthyFixture() *fixture {
	f := &fixture{
		env:   environment{allow: &providerconfig.Allow{}, resyncPeriod: 100 * time.Second},
		ready: "ab", results: map[providerconfig.Verb][]error{}, now: at(0),
	}
	f.recreate()
	f.sync()
	return f
}

// recreate replaces the binding with one that has no status.
func (f *fixture) recreate() {
	f.binding = newBinding("web")
	f.newLeader()
}

func (f *fixture) newLeader() {
	f.binding = f.binding.DeepCopy()
	f.state = newState(&f.env, provider.Ref{ID: "id", Namespace: "ns"}, f.binding)
}

func (f *fixture) edit(change func(*v1alpha1.LBBindingSpec)) {
	f.binding = f.binding.DeepCopy()
	f.binding.Generation++
	change(&f.binding.Spec)
}

func (f *fixture) setPort(port int32) {
	f.edit(func(spec *v1alpha1.LBBindingSpec) { spec.Ports[0].Port = port })
}

func (f *fixture) retain() {
	f.edit(func(spec *v1alpha1.LBBindingSpec) { spec.DeletionPolicy = v1alpha1.DeletionPolicyRetain })
	f.sync()
}

func (f *fixture) delete() {
	f.edit(func(*v1alpha1.LBBindingSpec) {})
	f.binding.DeletionTimestamp = new(metav1.NewTime(f.now))
}

func (f *fixture) fail(verb providerconfig.Verb, errs ...error) { f.results[verb] = errs }

func (f *fixture) wait(d time.Duration) { f.now = f.now.Add(d) }

// sync returns the calls and writes of one sync, and when the next is due.
func (f *fixture) sync() string {
	in := &input{binding: f.binding, resync: f.resync, restore: f.restore, recheck: f.recheck, namespaceLabels: f.labels, now: f.now}
	f.recheck = false
	var trace []string
	var was decision
	for {
		var d decision
		old, before := f.state, dump.ForHash([]any{f.state, in})
		if f.state, d = step(old, in); dump.ForHash([]any{old, in}) != before {
			trace = append(trace, "step changed its arguments")
		}
		if d.noBalancer && !was.noBalancer {
			trace = append(trace, "absent")
		} else if d.cannotApply && !d.noBalancer && !was.cannotApply {
			trace = append(trace, "stuck")
		}
		if was.cannotApply, was.noBalancer = was.cannotApply || d.cannotApply, d.noBalancer; d.call.Verb == "" {
			return strings.Join(append(trace, f.end(d)...), "; ")
		}
		trace = append(trace, describe(d))
		in.last, in.err = d.call, nil
		if d.call.Verb == providerconfig.Check && !d.call.AllowedBefore {
			in.err = d.call.Allow.Check(d.call.Namespace, d.call.Source)
		}
		if results := f.results[d.call.Verb]; len(results) > 0 {
			in.err, f.results[d.call.Verb] = results[0], results[1:]
		}
		if d.call.Verb == makePlan || d.call.Verb == updateHistory {
			in.plan, in.planAt = f.plan(d.call), f.planAt
		}
	}
}

func (f *fixture) plan(call providerconfig.Call) *plan.Plan {
	if call.Verb == updateHistory || !f.planAt.IsZero() {
		return nil
	}
	var members []*membership.Member
	for _, name := range f.ready {
		members = append(members, &membership.Member{Backend: provider.Backend{Name: string(name), State: provider.BackendReady, Weight: 1, Node: f.nodes}})
	}
	return plan.Make(membership.NewSnapshot(members), v1alpha1.LivenessLossKeepBackends, plan.History{}, f.now).For(call.Source, false)
}

// end stores the status that the decision leads to, and describes it if it has changed.
func (f *fixture) end(d decision) (trace []string) {
	if d.outcome != nil {
		old := f.binding.Status
		f.binding = f.binding.DeepCopy()
		f.binding.Status = d.outcome.status(&old, metav1.NewTime(f.now))
		if now := summarize(f.binding.Status.Conditions); now != summarize(old.Conditions) {
			trace = append(trace, "status "+now)
		}
	}
	if !d.wake.IsZero() {
		trace = append(trace, fmt.Sprint("wake ", d.wake.Sub(f.now).Round(time.Millisecond)))
	}
	return trace
}

// describe writes a call as its verb, port, backends and flags. A * marks one that skips the allow list.
func describe(d decision) string {
	call, text := d.call, string(d.call.Verb)
	if call.AllowedBefore {
		text += "*"
	}
	if len(call.Spec.Listeners) > 0 {
		text += fmt.Sprint(" ", call.Spec.Listeners[0].Port)
	}
	for _, word := range append(slices.Sorted(maps.Keys(call.Spec.Parameters)), readyNames(call.Backends)) {
		text = strings.TrimSpace(text + " " + word)
	}
	if call.Previous != nil {
		text += fmt.Sprint(" was ", call.Previous.Listeners[0].Port)
	}
	if call.Resync {
		text += " resync"
	}
	if call.PreserveBackends {
		text += " preserve"
	}
	if d.outcome != nil {
		text += " announced"
	}
	return text
}

func readyNames(backends []provider.Backend) (names string) {
	for _, backend := range backends {
		if backend.State == provider.BackendReady {
			names += backend.Name
		}
	}
	return names
}
