package plan

import (
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// twins is two Ready peers with one address and port, of which b is the older.
type twins struct {
	a, b  *v1alpha1.PeerEndpoint
	spec  v1alpha1.LBBindingSpec
	cloud bool
}

func newTwins() *twins {
	peer := func(name string, created int) *v1alpha1.PeerEndpoint {
		p := peerIn(name, v1alpha1.ReasonReady, 10)
		p.CreationTimestamp, p.Spec.Ports = metav1.NewTime(at(created)), []v1alpha1.PeerPort{{Name: "http", Port: 80}}
		return p
	}
	return &twins{a: peer("a", 2), b: peer("b", 1), spec: v1alpha1.LBBindingSpec{Ports: []v1alpha1.BindingPort{
		{Port: 443, Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromString("http"))},
	}}}
}

func TestOneOfTwoDuplicatesIsSkipped(t *testing.T) {
	become := func(peer *v1alpha1.PeerEndpoint, reason string) { peer.Status = peerIn("", reason, 10).Status }
	for name, test := range map[string]struct {
		change  func(*twins)
		skipped string
	}{
		"the older wins":                {func(*twins) {}, "a"},
		"the name settles a tie":        {func(w *twins) { w.a.CreationTimestamp = w.b.CreationTimestamp }, "b"},
		"the older is not Ready":        {func(w *twins) { become(w.b, v1alpha1.ReasonNotReady) }, "b"},
		"the older is draining":         {func(w *twins) { become(w.b, v1alpha1.ReasonDraining) }, "b"},
		"the older is lost, and kept":   {func(w *twins) { become(w.b, v1alpha1.ReasonLeaseExpired) }, "b"},
		"the older has no weight":       {func(w *twins) { w.b.Spec.Weight = new(int32(0)) }, "b"},
		"the newer has more weight":     {func(w *twins) { w.a.Spec.Weight = new(int32(9)) }, "a"},
		"one of two addresses is equal": {func(w *twins) { w.a.Spec.Addresses = []string{"2001:db8::1", "192.0.2.1"} }, "a"},
		"an unused port differs":        {func(w *twins) { w.a.Spec.Ports = append(w.a.Spec.Ports, v1alpha1.PeerPort{Name: "x", Port: 1}) }, "a"},
		"the addresses differ":          {func(w *twins) { w.a.Spec.Addresses = []string{"192.0.2.2"} }, ""},
		"the ports differ":              {func(w *twins) { w.a.Spec.Ports[0].Port = 81 }, ""},
		"the older lacks the port":      {func(w *twins) { w.b.Spec.Ports[0].Name = "other" }, ""},
		"the older lacks the check's port": {func(w *twins) {
			w.spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{Port: new(intstr.FromString("admin"))}}
			w.a.Spec.Ports = append(w.a.Spec.Ports, v1alpha1.PeerPort{Name: "admin", Port: 81})
		}, ""},
		"a cloud, and the older names no instance": {func(w *twins) { w.cloud, w.a.Spec.ProviderID = true, "aws:///i-1" }, ""},
		"a cloud, and one instance": {func(w *twins) {
			w.cloud, w.a.Spec.ProviderID, w.b.Spec.ProviderID = true, "aws:///i-1", "aws:///i-1"
		}, "a"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newTwins()
			test.change(w)
			p := Make(membership.NewSnapshot([]*membership.Member{membership.ForPeer(w.a), membership.ForPeer(w.b)}), v1alpha1.LivenessLossKeepBackends, History{keepFrom: at(10)}, at(11))
			shared := slices.Clone(p.Backends)
			complete := p.For(&w.spec, w.cloud)
			backends, skipped := complete.Backends, complete.Duplicates
			var names []string
			for _, backend := range skipped {
				names = append(names, backend.Name)
			}
			if got := strings.Join(names, ","); got != test.skipped {
				t.Errorf("skipped %q, want %q", got, test.skipped)
			}
			want := slices.Clone(shared)
			if i, found := membership.IndexOf(want, test.skipped); found {
				want[i].Weight = 0
			}
			if !membership.SameBackends(backends, want) {
				t.Errorf("got the backends %+v, want %+v", backends, want)
			}
			if !membership.SameBackends(p.Backends, shared) {
				t.Error("the backends that other bindings share were changed")
			}
		})
	}
}

func TestStandbysAreMarkedOnlyInThePlanThatAsks(t *testing.T) {
	w := newTwins()
	w.b.Labels = map[string]string{"role": "standby"}
	shared := Make(membership.NewSnapshot([]*membership.Member{membership.ForPeer(w.a), membership.ForPeer(w.b)}), v1alpha1.LivenessLossKeepBackends, History{}, at(10))
	withStandby := w.spec
	withStandby.BackupSelector = &metav1.LabelSelector{MatchLabels: w.b.Labels}
	if got := shared.For(&withStandby, false).Backends; got[0].Standby || !got[1].Standby || got[1].Weight > 0 {
		t.Errorf("the selector gives %+v, want b alone as a standby, which gives way to its duplicate", got)
	}
	if got := shared.For(&w.spec, false).Backends; got[1].Standby {
		t.Error("another binding of the same peers has the standby too")
	}
}
