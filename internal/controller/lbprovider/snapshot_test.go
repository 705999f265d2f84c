package lbprovider

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// settle makes the writes that a snapshot leads to, and returns the Events.
func settle(t *testing.T, s *snapshot) (events []event) {
	t.Helper()
	for range 3 {
		switch action, object := s.nextWrite(); {
		case action == remove || object == nil:
			s.object = nil
			return nil
		case action != leave:
			s.object = object
			continue
		}
		status := s.status(metav1.NewTime(time.Unix(1, 0)))
		events, s.object.Status = statusEvents(&s.object.Status, &status), status
		if diff := cmp.Diff(status, s.status(metav1.NewTime(time.Unix(2, 0)))); diff != "" {
			t.Errorf("status would be written again:\n%s", diff)
		}
		return events
	}
	t.Fatal("the writes do not end")
	return nil
}

func join(s *snapshot, name string) {
	s.hosts = append(s.hosts, &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.PeerEndpointSpec{Addresses: []string{"192.0.2.1"}},
		Status: v1alpha1.PeerEndpointStatus{Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}}},
	})
}

func turnNotReady(peer *v1alpha1.PeerEndpoint, reason string) {
	peer.Status.Conditions[0].Status, peer.Status.Conditions[0].Reason = metav1.ConditionFalse, reason
}

// realProvider is an LBProvider for the namespace mine, with the ready hosts a and b.
func realProvider(t *testing.T) *snapshot {
	s := &snapshot{name: "edge", health: []remote.HostHealth{{Name: "a", Up: true}, {Name: "b", Up: true}}, object: &v1alpha1.LBProvider{
		ObjectMeta: metav1.ObjectMeta{Name: "edge"}, Spec: v1alpha1.LBProviderSpec{Allow: v1alpha1.ProviderAllow{Namespaces: []string{"mine"}}},
	}}
	join(s, "a")
	join(s, "b")
	settle(t, s)
	return s
}

// inFile is a remote provider for the namespace theirs, with two hosts that answer.
func inFile() *fileProvider {
	return &fileProvider{
		kind: "remote", allow: v1alpha1.ProviderAllow{Namespaces: []string{"theirs"}},
		urls: 2, health: []remote.HostHealth{{Name: "https://secret-1", Up: true}, {Name: "https://secret-2", Up: true}},
	}
}

func mirrored(t *testing.T) *snapshot {
	s := &snapshot{name: "edge", file: inFile()}
	settle(t, s)
	return s
}

func summarize(object *v1alpha1.LBProvider, events []event) string {
	if object == nil {
		return "absent"
	}
	words := []string{"real"}
	if isMirror(object) {
		words[0] = "mirror:" + object.Labels[v1alpha1.LabelMirror]
	}
	if namespaces := object.Spec.Allow.Namespaces; namespaces != nil {
		words = append(words, fmt.Sprint(namespaces))
	}
	if object.Spec.Default {
		words = append(words, "spec.default")
	}
	if object.Status.Default {
		words = append(words, "status.default")
	}
	for _, host := range object.Status.Hosts {
		words = append(words, strings.TrimSuffix(host.Name+":"+host.Reason, ":"))
	}
	for _, condition := range object.Status.Conditions {
		words = append(words, fmt.Sprintf("%s=%s/%s", condition.Type, condition.Status, condition.Reason))
	}
	for _, e := range events {
		words = append(words, "+"+e.reason)
	}
	return strings.Join(words, " ")
}

type snapshotTests map[string]struct {
	change func(*snapshot)
	want   string
}

func (tests snapshotTests) run(t *testing.T, fixture func(*testing.T) *snapshot) {
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			s := fixture(t)
			test.change(s)
			events := settle(t, s)
			if got := summarize(s.object, events); got != test.want {
				t.Errorf("\n got %s\nwant %s", got, test.want)
			}
			if text := fmt.Sprint(s.object, events); strings.Contains(text, "secret") {
				t.Errorf("tenants can read %s", text)
			}
		})
	}
}

const (
	ready   = " Ready=True/Ready"
	failing = " Degraded=True/HostsFailing"
)

func TestStatusShowsEachHost(t *testing.T) {
	lose := func(s *snapshot) { s.health[0] = remote.HostHealth{Name: "a", Problem: "no answer"} }
	snapshotTests{
		"nothing changed":        {func(*snapshot) {}, "real [mine] a b" + ready},
		"it is the default":      {func(s *snapshot) { s.isDefault = true }, "real [mine] status.default a b" + ready},
		"a host joins":           {func(s *snapshot) { join(s, "c") }, "real [mine] a b c:Pending" + ready + " +HostJoined"},
		"a host does not answer": {lose, "real [mine] a:Unreachable b" + ready + failing + " +HostFailing"},
		"it answers again":       {func(s *snapshot) { lose(s); settle(t, s); s.health[0] = remote.HostHealth{Name: "a", Up: true} }, "real [mine] a b" + ready + " +HostReady"},
		"a lease expires":        {func(s *snapshot) { turnNotReady(s.hosts[0], "LeaseExpired") }, "real [mine] a:LeaseExpired b" + ready + failing + " +HostFailing"},
		"a host drains":          {func(s *snapshot) { turnNotReady(s.hosts[0], "Draining") }, "real [mine] a:Draining b" + ready},
		"it is drained, and off": {func(s *snapshot) {
			turnNotReady(s.hosts[0], "Draining")
			s.hosts[0].Status.Conditions = append(s.hosts[0].Status.Conditions, metav1.Condition{Type: "Drained", Status: metav1.ConditionTrue})
			lose(s)
		}, "real [mine] a:Drained b" + ready},
		"a balancer fails on a host": {func(s *snapshot) { s.health[0].Problem = "binding secret/web: no" }, "real [mine] a b" + ready + failing + " +HostFailing"},
		"no host is ready": {func(s *snapshot) { lose(s); s.hosts = s.hosts[:1] },
			"real [mine] a:Unreachable Ready=False/NoReadyHosts" + failing + " +HostFailing +HostLeft"},
		"all hosts leave":                 {func(s *snapshot) { s.hosts = nil }, "real [mine] Ready=False/NoHosts +HostLeft +HostLeft"},
		"a new leader has yet to ping":    {func(s *snapshot) { lose(s); settle(t, s); s.health = nil }, "real [mine] a:Unreachable b" + ready + failing},
		"a balancer is no longer allowed": {func(s *snapshot) { s.disallowed = 1 }, "real [mine] a b" + ready + " Degraded=True/NoLongerAllowed"},
		"the file takes the name":         {func(s *snapshot) { s.file = inFile() }, "real [mine] a b Ready=False/Shadowed"},
		"the file gives it back":          {func(s *snapshot) { s.file = inFile(); settle(t, s); s.file = nil }, "real [mine] a b" + ready},
	}.run(t, realProvider)
}

func TestAMirrorFollowsTheFile(t *testing.T) {
	const mirror = "mirror:remote [theirs]"
	joinA := func(s *snapshot) {
		join(s, "a")
		s.health = []remote.HostHealth{{Name: "a", Up: true}}
		settle(t, s)
	}
	snapshotTests{
		"nothing changed":       {func(*snapshot) {}, mirror + ready},
		"the kind changes":      {func(s *snapshot) { s.file.kind = "haproxy" }, "mirror:haproxy [theirs]" + ready},
		"it is named a default": {func(s *snapshot) { s.file.namedDefault, s.isDefault = true, true }, mirror + " spec.default status.default" + ready},
		"it allows all, then nothing": {func(s *snapshot) { s.file.allow.Namespaces = nil; settle(t, s); s.file.allow.Namespaces = []string{} },
			"mirror:remote []" + ready},
		"a host of the file is down":   {func(s *snapshot) { s.file.health[0].Up = false }, mirror + ready + failing},
		"both are":                     {func(s *snapshot) { s.file.health[0].Up, s.file.health[1].Up = false, false }, mirror + " Ready=False/NoReadyHosts" + failing},
		"a new leader has yet to ping": {func(s *snapshot) { s.file.health[0].Up = false; settle(t, s); s.file.health = nil }, mirror + ready + failing},
		"a host joins":                 {joinA, mirror + " a" + ready},

		"it leaves the file":             {func(s *snapshot) { s.file = nil }, "absent"},
		"another replica still has it":   {func(s *snapshot) { s.file, s.configuredElsewhere = nil, true }, mirror + " Ready=False/NotConfigured"},
		"a binding still names it":       {func(s *snapshot) { s.file, s.bindings = nil, 1 }, mirror + " Ready=False/NotConfigured"},
		"and then a host joins":          {func(s *snapshot) { s.file, s.bindings = nil, 1; settle(t, s); joinA(s) }, "real [theirs] a" + ready},
		"it leaves, and has a host":      {func(s *snapshot) { joinA(s); s.file = nil }, "real [theirs] a" + ready},
		"but another replica has it":     {func(s *snapshot) { joinA(s); s.file, s.configuredElsewhere = nil, true }, mirror + " a" + ready},
		"an old file returns after that": {func(s *snapshot) { joinA(s); s.file = nil; settle(t, s); s.file = inFile() }, "real [theirs] a Ready=False/Shadowed"},
		"it was the default, and only a binding keeps it": {func(s *snapshot) {
			s.isDefault = true
			settle(t, s)
			s.file, s.isDefault, s.bindings = nil, false, 1
		}, mirror + " spec.default Ready=False/NotConfigured"},
		"it was the default as the file's only provider": {func(s *snapshot) {
			s.isDefault = true
			joinA(s)
			s.file, s.isDefault, s.configuredElsewhere = nil, false, true
			settle(t, s)
			s.configuredElsewhere, s.isDefault = false, true
		}, "real [theirs] spec.default status.default a" + ready},
	}.run(t, mirrored)
}
