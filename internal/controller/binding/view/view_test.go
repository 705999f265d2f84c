package view

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// healthy has one Ready peer, a, that passes on the host lb1 with two connections.
func healthy() Input {
	backends := []provider.Backend{{Name: "a", State: provider.BackendReady, Weight: 1, Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}}
	return Input{
		Applied:  &plan.Applied{Plan: &plan.Plan{Backends: backends, Spec: provider.Spec{HealthCheck: &v1alpha1.Probe{}}}},
		Selected: backends,
		PeerReady: func(string) *metav1.Condition {
			return &metav1.Condition{Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonReady}
		},
		Hosts: []provider.HostReport{{Host: "lb1", Backends: []provider.BackendReport{{Name: "a", Check: v1alpha1.CheckPassing, Connections: 2}}}},
	}
}

func (in *Input) setPeer(state provider.BackendState, reason string) {
	in.Selected[0].State = state
	in.PeerReady = func(string) *metav1.Condition {
		return &metav1.Condition{Status: metav1.ConditionFalse, Reason: reason}
	}
}

// addStandby adds the Ready standby b, which passes.
func (in *Input) addStandby() {
	in.Selected = append(in.Selected, provider.Backend{Name: "b", State: provider.BackendReady, Weight: 1, Standby: true})
	in.Applied.Backends, in.Applied.Spec.BackupSelector = in.Selected, &metav1.LabelSelector{}
	in.Hosts[0].Backends = append(in.Hosts[0].Backends, provider.BackendReport{Name: "b", Check: v1alpha1.CheckPassing})
}

func TestTheViewSaysWhoGetsConnectionsAndWhyNot(t *testing.T) {
	report := func(backends ...provider.BackendReport) func(*Input) {
		return func(in *Input) { in.Hosts[0].Backends = append(in.Hosts[0].Backends, backends...) }
	}
	for name, test := range map[string]struct {
		change func(*Input)
		want   string
	}{
		"healthy":                  {func(*Input) {}, "a true"},
		"failing":                  {func(in *Input) { in.Hosts[0].Backends[0].Check = v1alpha1.CheckFailing }, "a false ChecksFailing"},
		"not checked yet":          {func(in *Input) { in.Hosts[0].Backends = nil }, "a false ChecksPending"},
		"no check":                 {func(in *Input) { in.Hosts[0].Backends, in.Applied.Spec.HealthCheck = nil, nil }, "a true"},
		"no report":                {func(in *Input) { in.Hosts, in.Connected = nil, []string{"a", "b"} }, "a true; b false NotSelected"},
		"weight 0":                 {func(in *Input) { in.Selected[0].Weight = 0 }, "a false ZeroWeight"},
		"draining":                 {func(in *Input) { in.setPeer(provider.BackendDraining, v1alpha1.ReasonReleased) }, "a false Released"},
		"drain not applied":        {func(in *Input) { in.setPeer(provider.BackendReady, v1alpha1.ReasonDraining) }, "a true"},
		"lost and kept":            {func(in *Input) { in.setPeer(provider.BackendReady, v1alpha1.ReasonLeaseExpired) }, "a true LeaseExpired"},
		"Ready not applied":        {func(in *Input) { in.Selected[0].State = provider.BackendNotReady }, "a false Pending"},
		"a Node":                   {func(in *Input) { in.Selected[0].Node, in.PeerReady = true, nil }, "a true"},
		"an idle standby":          {(*Input).addStandby, "a true; b false Standby"},
		"a standby with no report": {func(in *Input) { in.addStandby(); in.Hosts = nil }, "a true; b false Standby"},
		"a standby in use":         {func(in *Input) { in.addStandby(); in.Hosts[0].Backends[0].Check = v1alpha1.CheckFailing }, "a false ChecksFailing; b true"},
		"a failing standby":        {func(in *Input) { in.addStandby(); in.Hosts[0].Backends[1].Check = v1alpha1.CheckFailing }, "a true; b false ChecksFailing"},
		"skipped": {func(in *Input) {
			in.Applied.Status.Skipped = []v1alpha1.SkippedBackend{{Name: "a", Reason: v1alpha1.ReasonNoTargetPort}}
		},
			"a false NoTargetPort"},
		"every Node fails the default check": {func(in *Input) {
			in.Applied.Spec.Service, in.Hosts[0].Backends[0].Check = &v1alpha1.ServiceOrigin{DefaultHealthCheck: true}, v1alpha1.CheckFailing
		}, "a true AllNodesFailing"},
		"a Node with no pod of a Local Service": {func(in *Input) {
			in.Applied.Spec = provider.Spec{Service: &v1alpha1.ServiceOrigin{ExternalTrafficPolicy: v1alpha1.ExternalTrafficPolicyLocal, HealthCheckNodePort: 31000}}
			in.Hosts[0].Backends[0].Check = v1alpha1.CheckFailing
		}, "a false ChecksFailing"},
		"no longer selected": {report(provider.BackendReport{Name: "b", Connections: 1}, provider.BackendReport{Name: "c"}), "a true; b false NotSelected"},
		"no balancer":        {func(in *Input) { in.Applied, in.Hosts, in.WaitReason = nil, nil, v1alpha1.ReasonConflict }, "a false Conflict"},
		"adopted": {func(in *Input) {
			in.Applied.Adopted = true
			in.setPeer(provider.BackendNotReady, v1alpha1.ReasonPending)
			report(provider.BackendReport{Name: "b", Check: v1alpha1.CheckPassing})(in)
		}, "a false Pending; b false Adopted"},
	} {
		in := healthy()
		test.change(&in)
		in.Verdicts = verdict.Merge(in.Hosts)
		var rows []string
		for _, backend := range Backends(in) {
			rows = append(rows, strings.TrimSpace(fmt.Sprintln(backend.Name, backend.Ready, backend.Reason)))
		}
		if got := strings.Join(rows, "; "); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestTheViewShowsEachHost(t *testing.T) {
	in := healthy()
	in.Hosts = append(in.Hosts, provider.HostReport{Host: "lb2", Unknown: "away"},
		provider.HostReport{Host: "lb3", Backends: []provider.BackendReport{{Name: "a", Check: v1alpha1.CheckFailing, Message: "refused", Connections: 1}}})
	in.Verdicts = verdict.Merge(in.Hosts)
	want := []v1alpha1.BackendStatus{{
		Name: "a", Addresses: []string{"192.0.2.1"}, Ready: true, Check: v1alpha1.CheckPassing, Connections: new(int32(3)),
		Hosts: []v1alpha1.BackendOnHost{
			{Name: "lb1", Check: v1alpha1.CheckPassing, Connections: new(int32(2))},
			{Name: "lb2", Message: "away"},
			{Name: "lb3", Check: v1alpha1.CheckFailing, Message: "refused", Connections: new(int32(1))},
		},
	}}
	if diff := cmp.Diff(want, Backends(in)); diff != "" {
		t.Error(diff)
	}
}
