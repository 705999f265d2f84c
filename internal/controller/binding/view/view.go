// Package view builds the body of a binding's backends subresource. Every function is pure.
package view

import (
	"cmp"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Input is what is known of one binding's backends.
type Input struct {
	// Applied is nil if the binding has no balancer.
	Applied *plan.Applied
	// Selected are the backends that the binding selects at this moment, and Nodes says which kind they are.
	Selected []provider.Backend
	Nodes    bool
	// WaitReason and WaitMessage say why the balancer has yet to follow a change in Selected.
	WaitReason, WaitMessage string
	// PeerReady returns a peer's Ready condition, or nil if there is no such peer.
	PeerReady func(name string) *metav1.Condition

	// Hosts is the provider's report, and Verdicts is nil if those are unknown.
	Hosts    []provider.HostReport
	Verdicts map[string]verdict.Verdict
	// LastVerdicts, if set, says which backends count as ready while Verdicts is nil. They may be out of date.
	LastVerdicts map[string]verdict.Verdict
	// Connected names the backends with open connections, for a provider that does not count them.
	Connected []string
}

// Backends returns the backends in order of name, with all fields but DrainWaitsFor.
func Backends(in Input) []v1alpha1.BackendStatus {
	all := map[string]*v1alpha1.BackendStatus{}
	add := func(backend *provider.Backend, reason, message string) *v1alpha1.BackendStatus {
		status := &v1alpha1.BackendStatus{Name: backend.Name, Node: backend.Node, Reason: reason, Message: message}
		for _, address := range backend.Addresses {
			status.Addresses = append(status.Addresses, address.String())
		}
		all[backend.Name] = status
		return status
	}
	// Each loop knows better than those before it, and replaces what they added.
	for _, name := range in.Connected {
		add(&provider.Backend{Name: name, Node: in.Nodes}, v1alpha1.ReasonNotSelected, notSelected)
	}
	for _, host := range in.Hosts {
		for _, reported := range host.Backends {
			if backend := (&provider.Backend{Name: reported.Name, Node: in.Nodes}); in.adopted() && reported.Check != "" {
				add(backend, v1alpha1.ReasonAdopted, adopted)
			} else if reported.Connections > 0 {
				add(backend, v1alpha1.ReasonNotSelected, notSelected)
			}
		}
	}
	for i := range in.Selected {
		reason, message := in.whyNotOffered(&in.Selected[i])
		add(&in.Selected[i], reason, message)
	}
	if in.Applied != nil {
		failingOpen, idle := in.failingOpen(), in.Applied.IdleStandbys(in.admitted())
		for i := range in.Applied.Backends {
			status := add(&in.Applied.Backends[i], "", "")
			status.Ready, status.Reason, status.Message = in.judge(&in.Applied.Backends[i], failingOpen)
			if status.Ready && idle(&in.Applied.Backends[i]) {
				status.Ready, status.Reason, status.Message = false, v1alpha1.ReasonStandby, "It gets traffic only while no other backend does."
			}
		}
		for _, skipped := range in.Applied.Skipped() {
			if status := all[skipped.Name]; status != nil {
				status.Ready, status.Reason, status.Message = false, skipped.Reason, skipped.Message
			}
		}
	}
	for _, host := range in.Hosts {
		addHost(all, host)
	}
	backends := make([]v1alpha1.BackendStatus, 0, len(all))
	for _, name := range slices.Sorted(maps.Keys(all)) {
		all[name].Check = in.Verdicts[name].Check
		backends = append(backends, *all[name])
	}
	return backends
}

const (
	notSelected = "It is gone or no longer selected."
	adopted     = "The balancer keeps the backends that it had until a peer is Ready."
)

func (in *Input) adopted() bool { return in.Applied != nil && in.Applied.Adopted }

func (in *Input) failingOpen() bool {
	if in.Verdicts == nil {
		return verdict.FailingOpen(in.Applied, in.LastVerdicts)
	}
	return verdict.FailingOpen(in.Applied, in.Verdicts)
}

func (in *Input) admitted() plan.Admitted {
	switch {
	case in.Applied.Spec.EffectiveHealthCheck() == nil:
	case in.Verdicts != nil:
		return verdict.Admitted(in.Verdicts)
	case in.LastVerdicts != nil:
		return verdict.Admitted(in.LastVerdicts)
	}
	return plan.Unchecked
}

// judge says whether a backend of the applied plan gets new connections, unless it is skipped.
func (in *Input) judge(backend *provider.Backend, failingOpen bool) (ready bool, reason, message string) {
	if !in.Applied.Offers(backend) {
		reason, message = in.whyNotOffered(backend)
		return false, reason, message
	}
	switch v := in.Verdicts[backend.Name]; {
	case failingOpen && v.Fails():
		return true, v1alpha1.ReasonAllNodesFailing, "It gets traffic because no Node passes the default health check: " + v.Error
	case failingOpen:
	case in.LastVerdicts != nil && !in.LastVerdicts[backend.Name].Admits():
		return false, v1alpha1.ReasonChecksUnknown, "It did not pass the health check when the balancer last reported."
	case in.Verdicts == nil || in.Applied.Spec.EffectiveHealthCheck() == nil || v.Admits():
	case v.Fails():
		return false, v1alpha1.ReasonChecksFailing, v.Error
	default:
		return false, v1alpha1.ReasonChecksPending, "It has yet to pass the health check."
	}
	if peer := in.peerReady(backend); peer != nil && (peer.Reason == v1alpha1.ReasonLeaseExpired || peer.Reason == v1alpha1.ReasonUnreachable) {
		return true, peer.Reason, "It is lost, and onLivenessLoss keeps it."
	}
	return true, "", ""
}

// whyNotOffered explains a backend to which the balancer has not been told to send connections.
func (in *Input) whyNotOffered(backend *provider.Backend) (reason, message string) {
	switch peer := in.peerReady(backend); {
	case backend.State == provider.BackendReady && backend.Weight == 0:
		return v1alpha1.ReasonZeroWeight, "Its weight is 0."
	case peer == nil && !backend.Node:
		return v1alpha1.ReasonNotSelected, notSelected
	case peer != nil && peer.Status != metav1.ConditionTrue:
		return peer.Reason, peer.Message
	case backend.State == provider.BackendDraining:
		return v1alpha1.ReasonDraining, "It is leaving the balancer."
	}
	return cmp.Or(in.WaitReason, v1alpha1.ReasonPending), cmp.Or(in.WaitMessage, "Waiting for the provider.")
}

func (in *Input) peerReady(backend *provider.Backend) *metav1.Condition {
	if backend.Node {
		return nil
	}
	return in.PeerReady(backend.Name)
}

// addHost adds what one balancer host says to every backend.
func addHost(all map[string]*v1alpha1.BackendStatus, host provider.HostReport) {
	reports := make(map[string]provider.BackendReport, len(host.Backends))
	for _, report := range host.Backends {
		reports[report.Name] = report
	}
	for name, status := range all {
		onHost := v1alpha1.BackendOnHost{Name: host.Host, Message: host.Unknown}
		if report := reports[name]; host.Unknown == "" {
			onHost.Check, onHost.Message, onHost.Connections = report.Check, report.Message, new(report.Connections)
			status.Connections = new(ptr.Deref(status.Connections, 0) + report.Connections)
		}
		status.Hosts = append(status.Hosts, onHost)
	}
}
