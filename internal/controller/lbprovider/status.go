package lbprovider

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// status returns the status that the object should have. Tenants can read it, so it names no binding and no URL of the file.
func (s *snapshot) status(now metav1.Time) v1alpha1.LBProviderStatus {
	old := &s.object.Status
	status := v1alpha1.LBProviderStatus{ObservedGeneration: s.object.Generation, Default: s.isDefault, Conditions: slices.Clone(old.Conditions)}
	if s.leftFile() && !s.object.Spec.Default {
		// This leader cannot tell, and nextWrite needs the answer of the last one that could.
		status.Default = old.Default
	}
	for _, peer := range s.hosts {
		status.Hosts = append(status.Hosts, s.hostStatus(peer))
	}
	status.Pool = s.poolStatus()
	if s.file != nil && s.file.awaitsPings() && isMirror(s.object) && old.ObservedGeneration == s.object.Generation {
		// A new leader has yet to ping the file's hosts, and must not change the conditions on a guess.
		return status
	}
	set := func(kind string, value metav1.ConditionStatus, reason, message string) {
		meta.SetStatusCondition(&status.Conditions, metav1.Condition{
			Type: kind, Status: value, Reason: reason, Message: bounds.Clip(message, bounds.Message),
			ObservedGeneration: s.object.Generation, LastTransitionTime: now,
		})
	}
	if reason, message := s.notReady(status.Hosts); reason != "" {
		set(v1alpha1.ConditionReady, metav1.ConditionFalse, reason, message)
	} else {
		set(v1alpha1.ConditionReady, metav1.ConditionTrue, v1alpha1.ReasonReady, "")
	}
	if reason, message := s.degraded(&status); reason != "" {
		set(v1alpha1.ConditionDegraded, metav1.ConditionTrue, reason, message)
	} else {
		meta.RemoveStatusCondition(&status.Conditions, v1alpha1.ConditionDegraded)
	}
	return status
}

func (s *snapshot) hostStatus(peer *v1alpha1.PeerEndpoint) v1alpha1.ProviderHost {
	host := v1alpha1.ProviderHost{Name: peer.Name, Address: peer.Spec.Addresses[0]}
	ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady)
	pinged := slices.IndexFunc(s.health, func(h remote.HostHealth) bool { return h.Name == peer.Name })
	was := findHost(s.object.Status.Hosts, peer.Name)
	switch {
	case meta.IsStatusConditionTrue(peer.Status.Conditions, v1alpha1.ConditionDrained):
		host.Reason, host.Message = v1alpha1.ReasonDrained, "The drain has finished."
	case ready != nil && ready.Status != metav1.ConditionTrue:
		host.Reason, host.Message = ready.Reason, ready.Message
	case pinged < 0 && was != nil && was.Address == host.Address && (was.Ready || was.Reason == v1alpha1.ReasonUnreachable):
		// The last leader's finding stands until this one has its own.
		return *was
	case pinged < 0:
		host.Reason, host.Message = v1alpha1.ReasonPending, "The leader has yet to hear from the host."
	case !s.health[pinged].Up:
		host.Reason, host.Message = v1alpha1.ReasonUnreachable, "The leader cannot use the host: "+s.health[pinged].Problem
	case s.health[pinged].Problem != "":
		// The problem names a binding, which may be another tenant's.
		host.Ready, host.Message = true, "A balancer fails on this host. Its binding says why."
	default:
		host.Ready = true
	}
	host.Message = bounds.Clip(host.Message, bounds.Message)
	return host
}

func findHost(hosts []v1alpha1.ProviderHost, name string) *v1alpha1.ProviderHost {
	if i := slices.IndexFunc(hosts, func(h v1alpha1.ProviderHost) bool { return h.Name == name }); i >= 0 {
		return &hosts[i]
	}
	return nil
}

// isFailing is false of a host that is out of service on purpose, or has only just joined.
func isFailing(host v1alpha1.ProviderHost) bool {
	if host.Ready {
		return host.Message != ""
	}
	return !slices.Contains([]string{v1alpha1.ReasonDraining, v1alpha1.ReasonDrained, v1alpha1.ReasonPending}, host.Reason)
}

func (s *snapshot) notReady(hosts []v1alpha1.ProviderHost) (reason, message string) {
	switch {
	case s.file != nil && !isMirror(s.object):
		return v1alpha1.ReasonShadowed, "The server's configuration has a provider of this name, which bindings use instead. " +
			"This spec and these hosts apply once that is removed from --provider-config."
	case s.file != nil && s.file.urls > 0 && s.file.down() == s.file.urls:
		return v1alpha1.ReasonNoReadyHosts, "No host in the server's configuration answers."
	case s.file != nil:
	case s.leftFile() && len(hosts) == 0:
		return v1alpha1.ReasonNotConfigured, "The leader's configuration has no provider of this name. Add it to --provider-config again, " +
			"invite a balancer host to make this a real LBProvider, or delete its bindings."
	case len(hosts) == 0:
		return v1alpha1.ReasonNoHosts, "No balancer host has joined. Add one with: kubectl peering invite balancer --provider " + s.name
	case !slices.ContainsFunc(hosts, func(h v1alpha1.ProviderHost) bool { return h.Ready }):
		return v1alpha1.ReasonNoReadyHosts, "No host is ready."
	}
	return "", ""
}

// degraded has one reason, and a message with all that is wrong.
func (s *snapshot) degraded(status *v1alpha1.LBProviderStatus) (reason, message string) {
	var failing, problems []string
	for _, host := range status.Hosts {
		if isFailing(host) {
			failing = append(failing, host.Name)
		}
	}
	if s.disallowed > 0 {
		reason = v1alpha1.ReasonNoLongerAllowed
		problems = append(problems, fmt.Sprintf("The allow list no longer admits %d of the balancers, which go on serving. "+
			"Find them with: kubectl get lbbindings -A -o wide --field-selector spec.provider=%s", s.disallowed, s.name))
	}
	for _, problem := range slices.Backward(s.poolProblems(status)) {
		reason, problems = problem.Reason, append(problems, problem.Message)
	}
	if len(failing) > 0 {
		reason = v1alpha1.ReasonHostsFailing
		problems = append(problems, "Failing hosts: "+strings.Join(failing, ", ")+".")
	}
	if s.file != nil && s.file.down() > 0 {
		reason = v1alpha1.ReasonHostsFailing
		problems = append(problems, fmt.Sprintf("No answer from %d of the %d hosts in the server's configuration.", s.file.down(), s.file.urls))
	}
	// The count comes last so that its command ends the message.
	slices.Reverse(problems)
	return reason, strings.Join(problems, " ")
}

func (f *fileProvider) awaitsPings() bool { return len(f.health) < f.urls }

func (f *fileProvider) down() (count int) {
	for _, host := range f.health {
		if !host.Up {
			count++
		}
	}
	return count
}
