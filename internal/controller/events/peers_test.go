package events

import (
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

type change = func(*v1alpha1.PeerEndpoint)

// peerWith returns a Ready peer whose lease "one" holds, after the changes.
func peerWith(changes ...change) *v1alpha1.PeerEndpoint {
	peer := &v1alpha1.PeerEndpoint{Status: v1alpha1.PeerEndpointStatus{
		Lease:      &v1alpha1.LeaseRecord{Holder: "one", State: v1alpha1.LeaseStateReady},
		Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonReady}},
	}}
	for _, change := range changes {
		change(peer)
	}
	return peer
}

func notReady(reason, message string) change {
	return func(p *v1alpha1.PeerEndpoint) {
		p.Status.Conditions[0] = metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, Message: message}
	}
}

func draining(status metav1.ConditionStatus) change {
	return func(p *v1alpha1.PeerEndpoint) {
		notReady(v1alpha1.ReasonDraining, "")(p)
		p.Status.Conditions = append(p.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionDrained, Status: status})
	}
}

func endedAt(second int64) change {
	return func(p *v1alpha1.PeerEndpoint) {
		p.Status.Lease.EndTime = new(metav1.NewMicroTime(time.Unix(second, 0)))
	}
}

func TestPeerTransitions(t *testing.T) {
	var (
		ended, lost      = endedAt(1), notReady(v1alpha1.ReasonLeaseExpired, "Heartbeats have stopped.")
		failing          = notReady(v1alpha1.ReasonNotReady, "It is replaying its log.")
		waiting, drained = draining(metav1.ConditionFalse), draining(metav1.ConditionTrue)
		byOperator       = func(p *v1alpha1.PeerEndpoint) { p.Spec.Drain = true }
		newHolder        = func(p *v1alpha1.PeerEndpoint) { p.Status.Lease.Holder = "two" }
		noLease          = func(p *v1alpha1.PeerEndpoint) { p.Status.Lease = nil }
		newPeer          = func(p *v1alpha1.PeerEndpoint) { p.UID = "another" }
		released         = func(p *v1alpha1.PeerEndpoint) {
			p.Status.Lease.State = v1alpha1.LeaseStateReleased
			ended(p)
			notReady(v1alpha1.ReasonReleased, "")(p)
		}
	)
	for name, test := range map[string]struct {
		before, after []change
		want, mention string
	}{
		"nothing":                       {},
		"still expired":                 {[]change{ended, lost}, []change{ended, lost}, "", ""},
		"still drained":                 {[]change{byOperator, drained}, []change{byOperator, drained}, "", ""},
		"another message":               {[]change{failing}, []change{notReady(v1alpha1.ReasonNotReady, "Other.")}, "", ""},
		"another peer of the same name": {nil, []change{newPeer, newHolder, failing}, "", ""},
		"first heartbeat":               {[]change{noLease, notReady(v1alpha1.ReasonPending, "")}, nil, "Normal/Ready", "is Ready"},
		"not ready":                     {nil, []change{failing}, "Warning/NotReady", "replaying its log"},
		"another reason":                {[]change{failing}, []change{notReady(v1alpha1.ReasonUnreachable, "")}, "Warning/Unreachable", ""},
		"expiry":                        {nil, []change{ended, lost}, "Warning/LeaseExpired", `"one"`},
		"expiry while not ready":        {[]change{failing}, []change{ended, lost}, "Warning/LeaseExpired", ""},
		"expiry while drained":          {[]change{byOperator, drained}, []change{byOperator, drained, ended}, "Warning/LeaseExpired", ""},
		"expiry of a stopping holder":   {[]change{waiting}, []change{ended, notReady(v1alpha1.ReasonDraining, "")}, "Warning/LeaseExpired", ""},
		"expiry after an unseen return": {[]change{ended, lost}, []change{endedAt(2), lost}, "Warning/LeaseExpired", ""},
		"return":                        {[]change{ended, lost}, nil, "Normal/Ready", ""},
		"restart after an expiry":       {[]change{ended, lost}, []change{newHolder}, "Normal/Ready", ""},
		"release":                       {nil, []change{released}, "Normal/Released", ""},
		"restart after a release":       {[]change{released}, []change{newHolder}, "Normal/Ready", ""},
		"takeover":                      {nil, []change{newHolder}, "Warning/LeaseTakenOver", `"two" took the lease over from "one"`},
		"takeover by an unready holder": {nil, []change{newHolder, failing}, "Warning/LeaseTakenOver Warning/NotReady", ""},
		"lease removed":                 {nil, []change{noLease}, "", ""},
		"operator's drain":              {nil, []change{byOperator, waiting}, "Normal/DrainStarted", "spec.drain"},
		"holder's drain":                {nil, []change{waiting}, "Normal/DrainStarted", "stopping"},
		"drain of a lost peer":          {[]change{ended, lost}, []change{ended, byOperator, waiting}, "Normal/DrainStarted", ""},
		"drain finished":                {[]change{waiting}, []change{drained}, "Normal/Drained", ""},
		"whole drain at once":           {nil, []change{drained}, "Normal/DrainStarted Normal/Drained", ""},
		"release after a drain":         {[]change{drained}, []change{released}, "Normal/Released", ""},
		"release during a drain":        {[]change{waiting}, []change{released}, "Normal/Released", ""},
		"operator calls it off":         {[]change{byOperator, waiting}, nil, "Normal/DrainCancelled", "is Ready"},
		"holder calls it off":           {[]change{waiting}, []change{failing}, "Normal/DrainCancelled", "replaying its log"},
		"undrain":                       {[]change{byOperator, drained}, nil, "Normal/Undrained", "is Ready"},
		"undrain of a lost peer":        {[]change{byOperator, drained, ended}, []change{ended, lost}, "Normal/Undrained", "Heartbeats have stopped"},
	} {
		var got, messages []string
		for _, found := range peerTransitions(peerWith(test.before...), peerWith(test.after...)) {
			got, messages = append(got, found.eventType+"/"+found.reason), append(messages, found.message)
		}
		if strings.Join(got, " ") != test.want || !strings.Contains(strings.Join(messages, " "), test.mention) {
			t.Errorf("%s: got %v %q, want %q with %q", name, got, messages, test.want, test.mention)
		}
	}
}
