package binding

import (
	"errors"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	check, get, ensure, remove = providerconfig.Check, providerconfig.Get, providerconfig.Ensure, providerconfig.Delete

	isReady   = "status Accepted Programmed Ready"
	isFailing = "status Accepted !Programmed:ProviderError !Ready:ProviderError"
)

var (
	errAway     = errors.New("away")
	errConflict = apierrors.NewConflict(v1alpha1.Resource("lbbindings"), "web", errAway)
	errRefused  = provider.Unsupported("no")
)

// stepTests each change the healthy fixture, and give the exact trace of the sync that follows.
type stepTests map[string]struct {
	change func(*fixture)
	want   string
}

func (tests stepTests) run(t *testing.T) {
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			f := healthyFixture()
			test.change(f)
			if got := f.sync(); got != test.want {
				t.Errorf("\n got %s\nwant %s", got, test.want)
			}
		})
	}
}

func TestStepCallsTheProviderOnlyWhenNeeded(t *testing.T) {
	stepTests{
		"nothing changed":  {func(*fixture) {}, "plan; wake 1m30s"},
		"a peer joined":    {func(f *fixture) { f.ready = "abc" }, "plan; ensure 80 abc; wake 1m30s"},
		"all peers left":   {func(f *fixture) { f.ready = "" }, "plan; ensure 80; status Accepted Programmed !Ready:NoReadyBackends; wake 1m30s"},
		"the port changed": {func(f *fixture) { f.setPort(81) }, "check 81; plan; ensure 81 ab was 80; wake 1m30s"},
		"an edit that no provider sees": {func(f *fixture) {
			f.edit(func(spec *v1alpha1.LBBindingSpec) { spec.OnLivenessLoss = v1alpha1.LivenessLossRemoveBackends })
		}, "check 80; plan; wake 1m30s"},
		"a resync is due":                             {func(f *fixture) { f.wait(90 * time.Second) }, "check 80; plan; ensure 80 ab resync; wake 1m30s"},
		"the provider asks for a resync":              {func(f *fixture) { f.resync = true }, "check 80; plan; ensure 80 ab resync; wake 1m30s"},
		"a new leader":                                {(*fixture).newLeader, "check 80; plan; ensure 80 ab resync; wake 1m30s"},
		"the plan must wait":                          {func(f *fixture) { f.ready, f.planAt = "a", at(1) }, "plan; wake 1s"},
		"the plan must wait, and a resync is overdue": {func(f *fixture) { f.now, f.planAt = at(200), at(201) }, "check 80; plan; wake 1s"},
		"the term is over":                            {func(f *fixture) { f.ready = "a"; f.fail(ensure, providerconfig.ErrNotLeader) }, "plan; ensure 80 a; wake 500ms"},
	}.run(t)
}

func TestStepRetriesFailures(t *testing.T) {
	failOnce := func(f *fixture) { f.ready = "a"; f.fail(ensure, errAway); f.sync() }
	stepTests{
		"a failure":        {func(f *fixture) { f.ready = "a"; f.fail(ensure, errAway) }, "plan; ensure 80 a; stuck; " + isFailing + "; wake 500ms"},
		"a second failure": {func(f *fixture) { failOnce(f); f.wait(time.Second); f.fail(ensure, errAway) }, "plan; ensure 80 a; stuck; wake 1s"},
		"work under way": {func(f *fixture) { f.setPort(81); f.fail(ensure, &provider.RetryError{After: time.Hour}) },
			"check 81; plan; ensure 81 ab was 80; stuck; status Accepted !Programmed:Pending !Ready:Pending; wake 1h0m0s"},
		"a peer change does not end the backoff": {func(f *fixture) { failOnce(f); f.ready = "c" }, "history; wake 500ms"},
		"an edit ends the backoff":               {func(f *fixture) { failOnce(f); f.setPort(81) }, "check 81; plan; ensure 81 a was 80; " + isReady + "; wake 1m30s"},
		"a resync ends the backoff":              {func(f *fixture) { failOnce(f); f.resync = true }, "check 80; plan; ensure 80 a resync; " + isReady + "; wake 1m30s"},
		"the failed call may have half worked":   {func(f *fixture) { failOnce(f); f.wait(time.Second); f.ready = "ab" }, "plan; ensure 80 ab; " + isReady + "; wake 1m29s"},
	}.run(t)
}

func TestStepKeepsTheAppliedSpecWhileAnEditIsRefused(t *testing.T) {
	const isRefused = "status !Accepted:Unsupported !Programmed:Unsupported !Ready:Unsupported Stalled:Unsupported"
	refuseEdit := func(f *fixture) { f.setPort(81); f.fail(ensure, errRefused); f.sync() }
	stepTests{
		"Check refuses":              {func(f *fixture) { f.setPort(81); f.fail(check, errRefused) }, "check 81; plan*; " + isRefused + "; wake 500ms"},
		"Ensure refuses":             {func(f *fixture) { f.setPort(81); f.fail(ensure, errRefused) }, "check 81; plan; ensure 81 ab was 80; stuck; plan*; " + isRefused + "; wake 500ms"},
		"a peer joins":               {func(f *fixture) { refuseEdit(f); f.ready = "abc" }, "plan*; ensure* 80 abc; wake 500ms"},
		"the edit is accepted later": {func(f *fixture) { refuseEdit(f); f.wait(time.Second) }, "check 81; plan; ensure 81 ab was 80; " + isReady + "; wake 1m29s"},
		"the edit is undone":         {func(f *fixture) { refuseEdit(f); f.setPort(80) }, "check 80; plan; " + isReady + "; wake 1m30s"},
		"the next offer must wait":   {func(f *fixture) { refuseEdit(f); f.now, f.planAt = at(1), at(3) }, "check 81; plan; plan*; wake 2s"},
		"the applied spec fails too": {func(f *fixture) { refuseEdit(f); f.ready = "a"; f.fail(ensure, errAway) },
			"plan*; ensure* 80 a; stuck; status !Accepted:Unsupported !Programmed:ProviderError !Ready:ProviderError Stalled:Unsupported; wake 500ms"},
		"no spec was ever applied": {func(f *fixture) { f.recreate(); f.fail(check, errRefused) },
			"check 80; absent; status !Accepted:Unsupported Stalled:Unsupported !Programmed:Unsupported !Ready:Unsupported; wake 500ms"},
		"a standalone server has no Nodes": {func(f *fixture) {
			f.env.standalone = true
			f.edit(func(spec *v1alpha1.LBBindingSpec) { spec.NodeSelector, spec.PeerSelector = spec.PeerSelector, nil })
		}, "plan*; " + isRefused + "; wake 500ms"},
		"the provider is no longer configured": {func(f *fixture) { f.env.allow = nil; f.newLeader() },
			"stuck; status !Accepted:UnknownProvider !Programmed:UnknownProvider !Ready:UnknownProvider Stalled:UnknownProvider; wake 500ms"},
	}.run(t)
}

func TestStepFollowsAnAllowListThatChanges(t *testing.T) {
	const isDisallowed = "status !Accepted:NotAllowed Programmed Ready Degraded:NoLongerAllowed Stalled:NotAllowed"
	allow := func(f *fixture, ports ...providerconfig.PortRange) { f.env.allow.Ports, f.recheck = ports, true }
	narrow := func(f *fixture) { allow(f, "443"); f.sync() }
	selectGold := func(f *fixture) {
		f.env.allow.NamespaceSelector, f.recheck = &metav1.LabelSelector{MatchLabels: map[string]string{"tier": "gold"}}, true
	}
	label := func(f *fixture, tier string) { f.labels, f.recheck = labels.Set{"tier": tier}, true }
	stepTests{
		"it still admits the balancer": {func(f *fixture) { allow(f, "80") }, "check 80; plan; wake 1m30s"},
		"it no longer does":            {func(f *fixture) { allow(f, "443") }, "check 80; plan*; " + isDisallowed + "; wake 500ms"},
		"then a peer joins":            {func(f *fixture) { narrow(f); f.ready = "abc" }, "plan*; ensure* 80 abc; wake 500ms"},
		"then a new leader starts":     {func(f *fixture) { narrow(f); f.newLeader() }, "check 80; plan*; ensure* 80 ab resync; wake 500ms"},
		"then it widens":               {func(f *fixture) { narrow(f); allow(f, "80") }, "check 80; plan; " + isReady + "; wake 1m30s"},
		"then the binding complies":    {func(f *fixture) { narrow(f); f.setPort(443) }, "check 443; plan; ensure 443 ab was 80; " + isReady + "; wake 1m30s"},
		"then an edit is refused too": {func(f *fixture) { narrow(f); f.setPort(81) },
			"check 81; plan*; status !Accepted:NotAllowed !Programmed:NotAllowed !Ready:NotAllowed Degraded:NoLongerAllowed Stalled:NotAllowed; wake 500ms"},
		"it refuses only an edit": {func(f *fixture) { allow(f, "80"); f.setPort(81) },
			"check 81; plan*; status !Accepted:NotAllowed !Programmed:NotAllowed !Ready:NotAllowed Stalled:NotAllowed; wake 500ms"},

		"the namespace matches":        {func(f *fixture) { selectGold(f); label(f, "gold") }, "check 80; plan; wake 1m30s"},
		"the namespace does not match": {func(f *fixture) { selectGold(f); label(f, "tin") }, "check 80; plan*; " + isDisallowed + "; wake 500ms"},
		"an empty selector needs no labels": {func(f *fixture) { f.env.allow.NamespaceSelector, f.recheck = &metav1.LabelSelector{}, true },
			"check 80; plan; wake 1m30s"},
		"unknown labels refuse nothing": {func(f *fixture) { selectGold(f); f.newLeader(); f.ready = "a" }, "plan*; ensure* 80 a resync; wake 1m30s"},
		"unknown labels admit nothing":  {func(f *fixture) { selectGold(f); f.recreate() }, "status !Programmed:Pending !Ready:Pending"},
		"unknown labels lift no refusal": {func(f *fixture) { selectGold(f); label(f, "tin"); f.sync(); f.newLeader(); f.labels = nil },
			"plan*; ensure* 80 ab resync; wake 1m30s"},
		"the labels arrive": {func(f *fixture) { selectGold(f); f.recreate(); f.sync(); label(f, "gold") },
			"check 80; plan; ownership; ensure 80 ab resync; status Programmed Ready Accepted; wake 1m30s"},
	}.run(t)
}

func TestStepWaitsForTheFirstHost(t *testing.T) {
	setHosts := func(f *fixture, some bool) { f.env.noHosts, f.resync = !some, true }
	const hasNoHosts = "status Accepted !Programmed:NoHosts !Ready:NoHosts"
	stepTests{
		"a new binding":          {func(f *fixture) { setHosts(f, false); f.recreate() }, "check 80; plan; absent; " + hasNoHosts + "; wake 500ms"},
		"the last host leaves":   {func(f *fixture) { setHosts(f, false) }, "check 80; plan; absent; " + hasNoHosts + "; wake 500ms"},
		"a host joins":           {func(f *fixture) { setHosts(f, false); f.sync(); setHosts(f, true) }, "check 80; plan; ensure 80 ab resync; " + isReady + "; wake 1m30s"},
		"the binding is deleted": {func(f *fixture) { setHosts(f, false); f.sync(); f.delete() }, "absent; finalizer"},
		"the allow list speaks first": {func(f *fixture) { setHosts(f, false); f.recreate(); f.env.allow.Namespaces = []string{} },
			"check 80; absent; status !Accepted:NotAllowed Stalled:NotAllowed !Programmed:NotAllowed !Ready:NotAllowed; wake 500ms"},
	}.run(t)
}

func TestStepAdoptsOnlyABalancerThatWasThereBefore(t *testing.T) {
	adopt := func(f *fixture) { f.recreate(); f.ready = "" }
	stepTests{
		"a new binding":                     {(*fixture).recreate, "check 80; plan; ownership; ensure 80 ab resync; " + isReady + "; wake 1m30s"},
		"Nodes need no record of ownership": {func(f *fixture) { f.recreate(); f.nodes = true }, "check 80; plan; ensure 80 ab resync; " + isReady + "; wake 1m30s"},
		"recording ownership loses a race":  {func(f *fixture) { f.recreate(); f.fail(recordOwnership, errConflict) }, "check 80; plan; ownership; wake 100ms"},
		"recording ownership fails":         {func(f *fixture) { f.recreate(); f.fail(recordOwnership, errAway) }, "check 80; plan; ownership; wake 1s"},
		"no peers and no balancer": {func(f *fixture) { adopt(f); f.fail(get, provider.ErrNotFound) },
			"check 80; plan; get 80; ownership; ensure 80 resync; status Accepted Programmed !Ready:NoReadyBackends; wake 1m30s"},
		"no peers and no answer": {func(f *fixture) { adopt(f); f.fail(get, errAway) }, "check 80; plan; get 80; " + isFailing + "; wake 500ms"},
		"no peers and a balancer": {adopt,
			"check 80; plan; get 80; ensure 80 resync preserve; status Degraded:Adopted Accepted Programmed !Ready:NoReadyBackends; wake 1m30s"},
		"a new leader goes on adopting": {func(f *fixture) { adopt(f); f.sync(); f.newLeader() }, "check 80; plan; ensure 80 resync preserve; wake 1m30s"},
		"a Ready peer ends adoption":    {func(f *fixture) { adopt(f); f.sync(); f.ready = "c" }, "plan; ensure 80 c; " + isReady + "; wake 1m30s"},
		"a new leader finds ownership recorded": {func(f *fixture) { adopt(f); f.binding.Status.Backends = &v1alpha1.BackendCounts{}; f.newLeader() },
			"check 80; plan; ensure 80 resync; status Accepted Programmed !Ready:NoReadyBackends; wake 1m30s"},
	}.run(t)
}

func TestStepDoesNotEmptyARetainedBalancerWithItsNamespace(t *testing.T) {
	stepTests{
		"a peer joins":                          {func(f *fixture) { f.retain(); f.ready = "abc" }, "plan; ensure 80 abc; wake 1m30s"},
		"a peer leaves":                         {func(f *fixture) { f.retain(); f.ready = "a" }, "plan; namespace; ensure 80 a; wake 1m30s"},
		"a peer leaves with the namespace":      {func(f *fixture) { f.retain(); f.ready = "a"; f.fail(checkNamespace, errTerminating) }, "plan; namespace; wake 1m30s"},
		"a new leader cannot tell who left":     {func(f *fixture) { f.retain(); f.newLeader() }, "check 80; plan; namespace; ensure 80 ab resync; wake 1m30s"},
		"a standalone server has no namespaces": {func(f *fixture) { f.retain(); f.ready, f.env.standalone = "a", true }, "plan; ensure 80 a; wake 1m30s"},
	}.run(t)
}

func TestStepRestoresOnlyTheAppliedSpec(t *testing.T) {
	restart := func(f *fixture) { f.newLeader(); f.restore = true }
	stepTests{
		"an edit is waiting":             {func(f *fixture) { f.setPort(81); restart(f) }, "plan*; ensure* 80 ab resync"},
		"nothing was applied":            {func(f *fixture) { f.recreate(); restart(f) }, ""},
		"the binding is being deleted":   {func(f *fixture) { f.delete(); restart(f) }, "stuck"},
		"the plan must wait":             {func(f *fixture) { restart(f); f.planAt = at(1) }, "plan*; wake 1s"},
		"the first sync after it":        {func(f *fixture) { restart(f); f.sync(); f.restore = false }, "check 80; plan; wake 1m30s"},
		"the first sync after it failed": {func(f *fixture) { restart(f); f.fail(ensure, errAway); f.sync(); f.restore = false }, "check 80; plan; ensure 80 ab resync; wake 1m30s"},
	}.run(t)
}

func TestStepDeletesTheBalancerBeforeTheBinding(t *testing.T) {
	const deleteApplied, release = "stuck; delete* 80 announced; ", "absent; finalizer"
	stepTests{
		"the usual way":                  {(*fixture).delete, deleteApplied + release},
		"it is retained":                 {func(f *fixture) { f.retain(); f.delete() }, release},
		"only other finalizers are left": {func(f *fixture) { f.delete(); f.binding.Finalizers = []string{"other"} }, "absent"},
		"an edit was not applied":        {func(f *fixture) { f.setPort(81); f.delete() }, deleteApplied + "delete 81 announced; " + release},
		"that edit is refused":           {func(f *fixture) { f.setPort(81); f.delete(); f.fail(remove, nil, errRefused) }, deleteApplied + "delete 81 announced; " + release},
		"the applied spec is refused": {func(f *fixture) { f.delete(); f.fail(remove, errRefused) },
			deleteApplied + "status Accepted !Programmed:Unsupported !Ready:Unsupported; wake 500ms"},
		"the provider fails":                              {func(f *fixture) { f.delete(); f.fail(remove, errAway) }, deleteApplied + isFailing + "; wake 500ms"},
		"during the backoff":                              {func(f *fixture) { f.delete(); f.fail(remove, errAway); f.sync() }, "stuck; wake 500ms"},
		"after the backoff":                               {func(f *fixture) { f.delete(); f.fail(remove, errAway); f.sync(); f.wait(time.Second) }, "stuck; delete* 80; " + release},
		"the write loses a race":                          {func(f *fixture) { f.delete(); f.fail(removeFinalizer, errConflict) }, deleteApplied + release + "; wake 100ms"},
		"only the write is repeated":                      {func(f *fixture) { f.delete(); f.fail(removeFinalizer, errAway); f.sync(); f.wait(time.Second) }, release},
		"it was never applied, so the allow list decides": {func(f *fixture) { f.recreate(); f.delete() }, "stuck; delete 80 announced; " + release},
		"it may be half made, and a parameter is forbidden since": {func(f *fixture) {
			f.recreate()
			f.edit(func(spec *v1alpha1.LBBindingSpec) {
				spec.Parameters = map[string]string{"allowed": "", "forbidden": ""}
			})
			f.fail(ensure, errAway)
			f.sync()
			f.env.allow.Parameters = []string{"allowed"}
			f.delete()
		}, "stuck; delete* 80 allowed announced; " + release},
		"the provider was never configured": {func(f *fixture) { f.env.allow = nil; f.recreate(); f.delete() }, release},
		"the provider is no longer configured": {func(f *fixture) { f.env.allow = nil; f.delete(); f.newLeader() },
			"stuck; status !Accepted:UnknownProvider !Programmed:UnknownProvider !Ready:UnknownProvider Stalled:UnknownProvider"},
	}.run(t)
}
