package targets

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// fixture is a binding with one port, and a Ready peer that also has an exporter's port.
type fixture struct {
	binding v1alpha1.LBBinding
	peer    v1alpha1.PeerEndpoint
	port    *intstr.IntOrString
}

func newFixture() *fixture {
	return &fixture{
		binding: v1alpha1.LBBinding{
			ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "db"},
			Spec:       v1alpha1.LBBindingSpec{Ports: []v1alpha1.BindingPort{{Name: "sql", Port: 15432, TargetPort: new(intstr.FromString("pg"))}}},
		},
		peer: v1alpha1.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "db-1", Labels: map[string]string{"app.kubernetes.io/part-of": "Shop"}},
			Spec: v1alpha1.PeerEndpointSpec{
				Addresses: []string{"192.0.2.1"}, Zone: "a", Version: "17.2",
				Ports: []v1alpha1.PeerPort{{Name: "pg", Port: 5432}, {Name: "metrics", Port: 9187}, {Name: "dns", Port: 5353, Protocol: v1alpha1.ProtocolUDP}},
			},
			Status: v1alpha1.PeerEndpointStatus{Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: "Ready"}}},
		},
	}
}

func (f *fixture) groups() []group {
	return groupsOf(&f.binding, []v1alpha1.PeerEndpoint{f.peer}, f.port)
}

// Users' relabelling rules depend on these names.
func TestTheLabelsOfATarget(t *testing.T) {
	want := []group{{Targets: []string{"192.0.2.1:5432"}, Labels: map[string]string{
		"__meta_peer_namespace":     "prod",
		"__meta_peer_binding":       "db",
		"__meta_peer_name":          "db-1",
		"__meta_peer_zone":          "a",
		"__meta_peer_version":       "17.2",
		"__meta_peer_ready":         "true",
		"__meta_peer_ready_reason":  "Ready",
		"__meta_peer_standby":       "false",
		"__meta_peer_ipv4":          "192.0.2.1",
		"__meta_peer_port_name":     "sql",
		"__meta_peer_port_number":   "5432",
		"__meta_peer_port_protocol": "TCP",

		"__meta_peer_label_app_kubernetes_io_part_of":        "Shop",
		"__meta_peer_labelpresent_app_kubernetes_io_part_of": "true",
	}}}
	if diff := cmp.Diff(want, newFixture().groups()); diff != "" {
		t.Error(diff)
	}
}

func TestLabelsFollowThePeerAndTheBinding(t *testing.T) {
	standbysArePartOf := func(value string) func(*fixture) {
		return func(f *fixture) {
			f.binding.Spec.BackupSelector = &metav1.LabelSelector{MatchLabels: map[string]string{"app.kubernetes.io/part-of": value}}
		}
	}
	for name, test := range map[string]struct {
		change      func(*fixture)
		label, want string
	}{
		"not ready":        {func(f *fixture) { f.peer.Status.Conditions[0].Status = metav1.ConditionFalse }, "ready", "false"},
		"no condition":     {func(f *fixture) { f.peer.Status.Conditions = nil }, "ready", "false"},
		"being deleted":    {func(f *fixture) { f.peer.DeletionTimestamp = new(metav1.Now()) }, "ready", "false"},
		"a standby":        {standbysArePartOf("Shop"), "standby", "true"},
		"not a standby":    {standbysArePartOf("Bank"), "standby", "false"},
		"the cloud's zone": {func(f *fixture) { f.peer.Spec.Zone, f.peer.Status.Instance = "", &v1alpha1.InstanceStatus{Zone: "b"} }, "zone", "b"},
		"a second address": {func(f *fixture) { f.peer.Spec.Addresses = []string{"192.0.2.1", "2001:db8::1"} }, "ipv6", "2001:db8::1"},
		"an empty value":   {func(f *fixture) { f.peer.Labels["canary"] = "" }, "labelpresent_canary", "true"},
		"keys that clash":  {func(f *fixture) { f.peer.Labels = map[string]string{"a_b": "4", "a/b": "3", "a.b": "2", "a-b": "1"} }, "label_a_b", "1"},
		"a label of ours":  {func(f *fixture) { f.peer.Labels["name"] = "other" }, "name", "db-1"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture()
			test.change(f)
			if got := f.groups()[0].Labels[prefix+test.label]; got != test.want {
				t.Errorf("%s is %q, want %q", test.label, got, test.want)
			}
		})
	}
}

func TestWhichAddressAndPortAreScraped(t *testing.T) {
	asking := func(port string) func(*fixture) { return func(f *fixture) { f.port = new(intstr.Parse(port)) } }
	for name, test := range map[string]struct {
		change func(*fixture)
		want   []string
	}{
		"a name":                     {asking("metrics"), []string{"metrics/TCP [192.0.2.1:9187]"}},
		"an undeclared number":       {asking("9100"), []string{"/TCP [192.0.2.1:9100]"}},
		"a name that the peer lacks": {asking("sql"), []string{"sql/TCP []"}},
		"the name of a UDP port":     {asking("dns"), []string{"dns/TCP []"}},
		"no target port":             {func(f *fixture) { f.peer.Spec.Ports = nil }, []string{"sql/TCP []"}},
		"IPv6 first":                 {func(f *fixture) { f.peer.Spec.Addresses = []string{"2001:db8::1", "192.0.2.1"} }, []string{"sql/TCP [[2001:db8::1]:5432]"}},
		"several ports": {func(f *fixture) {
			f.binding.Spec.Ports = append(f.binding.Spec.Ports, v1alpha1.BindingPort{Name: "dns", Port: 53, Protocol: v1alpha1.ProtocolUDP})
		}, []string{"sql/TCP [192.0.2.1:5432]", "dns/UDP [192.0.2.1:5353]"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture()
			test.change(f)
			var got []string
			for _, g := range f.groups() {
				got = append(got, fmt.Sprintf("%s/%s %v", g.Labels[prefix+"port_name"], g.Labels[prefix+"port_protocol"], g.Targets))
			}
			if diff := cmp.Diff(test.want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}
