package service

import (
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestEventsMarkTransitionsAndNothingElse(t *testing.T) {
	type edit = func(*v1alpha1.LBBinding)
	condition := func(kind string, status metav1.ConditionStatus, reason string) edit {
		return func(b *v1alpha1.LBBinding) {
			b.Status.Conditions = []metav1.Condition{{Type: kind, Status: status, Reason: reason, Message: reason, ObservedGeneration: b.Generation}}
		}
	}
	programmed := func(nodes int32) edit {
		return func(b *v1alpha1.LBBinding) {
			condition(v1alpha1.ConditionProgrammed, metav1.ConditionTrue, v1alpha1.ReasonProgrammed)(b)
			b.Status.AppliedSpec, b.Status.Backends = b.Spec.DeepCopy(), &v1alpha1.BackendCounts{Ready: nodes}
		}
	}
	pending := condition(v1alpha1.ConditionProgrammed, metav1.ConditionFalse, v1alpha1.ReasonPending)
	failing := condition(v1alpha1.ConditionProgrammed, metav1.ConditionFalse, v1alpha1.ReasonProviderError)
	refused := condition(v1alpha1.ConditionAccepted, metav1.ConditionFalse, v1alpha1.ReasonUnsupported)
	implementedElsewhere := condition(v1alpha1.ConditionAccepted, metav1.ConditionFalse, cloud.ReasonImplementedElsewhere)
	edited := func(b *v1alpha1.LBBinding) { b.Generation++; b.Spec.Service.SpecHash += "x" }
	noNodePort := func(b *v1alpha1.LBBinding) { b.Spec.Ports[0].TargetPort = nil }
	mode := func(mode v1alpha1.IPMode) edit {
		return func(b *v1alpha1.LBBinding) { b.Status.Ingress = []v1alpha1.Ingress{{IP: "192.0.2.1", IPMode: mode}} }
	}
	allFailing := func(b *v1alpha1.LBBinding) {
		b.Status.Conditions = append(b.Status.Conditions, metav1.Condition{
			Type: v1alpha1.ConditionDegraded, Reason: v1alpha1.ReasonAllNodesFailing, Message: "refused", ObservedGeneration: b.Generation,
		})
	}
	deleted := func(b *v1alpha1.LBBinding) { b.Generation++; b.DeletionTimestamp = new(metav1.Now()) }

	for name, test := range map[string]struct {
		history []edit
		want    []string
	}{
		"provisioning":     {[]edit{pending, pending, programmed(2), programmed(2)}, []string{eventEnsured}},
		"no nodes":         {[]edit{programmed(0), programmed(1)}, []string{eventUnavailable, eventEnsured, eventUpdated}},
		"a failure, twice": {[]edit{failing, failing, programmed(1)}, []string{eventSyncFailed, eventEnsured}},
		"a failed update":  {[]edit{programmed(1), failing, programmed(2)}, []string{eventEnsured, eventUpdateFailed, eventUpdated}},
		"an edit":          {[]edit{programmed(1), edited, programmed(1)}, []string{eventEnsured, eventEnsured}},
		"a refused edit":   {[]edit{programmed(1), edited, refused}, []string{eventEnsured, eventSyncFailed}},
		"elsewhere":        {[]edit{implementedElsewhere}, nil},
		"a failed delete":  {[]edit{programmed(1), deleted, failing}, []string{eventEnsured, eventDeleting, eventDeleteFailed}},

		"every Node fails, twice": {
			[]edit{programmed(2), allFailing, allFailing, programmed(2), allFailing},
			[]string{eventEnsured, v1alpha1.ReasonAllNodesFailing, v1alpha1.ReasonAllNodesFailing},
		},
		"a proxy with node ports": {[]edit{mode(v1alpha1.IPModeProxy), programmed(1)}, []string{eventEnsured}},
		"a VIP with no node port": {[]edit{noNodePort, mode(v1alpha1.IPModeVIP), programmed(1)}, []string{eventEnsured}},
		"a proxy with no node port": {
			[]edit{noNodePort, mode(v1alpha1.IPModeProxy), programmed(1), programmed(2)},
			[]string{eventNoNodePort, eventEnsured, eventUpdated},
		},
		"a balancer host says that it is a proxy only once upgraded": {
			[]edit{noNodePort, mode(""), programmed(1), mode(v1alpha1.IPModeProxy)},
			[]string{eventEnsured, eventNoNodePort},
		},
	} {
		binding := bindingFor(t, healthyService())
		var reported bindingSummary
		var got []string
		for _, step := range test.history {
			step(binding)
			for _, event := range eventsBetween(reported, summarize(binding)) {
				got = append(got, event.reason)
			}
			reported = summarize(binding)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
