package plugin

import (
	"errors"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	clienttesting "k8s.io/client-go/testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestStatusShowsEveryKindOfBackend(t *testing.T) {
	binding := dbBinding()
	binding.Status = v1alpha1.LBBindingStatus{
		Ingress:  []v1alpha1.Ingress{{IP: "2001:db8::1"}},
		Backends: &v1alpha1.BackendCounts{Total: 4, Ready: 1, Draining: 2},
		Skipped:  []v1alpha1.SkippedBackend{{Name: "e", Reason: v1alpha1.ReasonNoTargetPort, Message: "no port pg"}},
		Conditions: []metav1.Condition{
			{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue},
			{Type: v1alpha1.ConditionDegraded, Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonProviderDegraded, Message: "lb2\x1b[2J\nis down"},
		},
	}
	a, b, c := dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonDraining), dbPeer("c", v1alpha1.ReasonDraining)
	a.Spec.Version, b.Spec.Version, c.Spec.Version = "17.0", "16.4", "16.4"
	for _, peer := range []*v1alpha1.PeerEndpoint{a, b} {
		peer.Spec.Lease, peer.Status.Lease = &v1alpha1.LeasePolicy{}, &v1alpha1.LeaseRecord{}
	}
	c.Status.Conditions = append(c.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionDrained, Status: metav1.ConditionTrue})
	f := newFixture(binding, a, b, c, dbPeer("d", v1alpha1.ReasonLeaseExpired), dbPeer("e", v1alpha1.ReasonReady))
	f.server.PrependReactor("get", "peerendpoints", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if action.(clienttesting.GetAction).GetName() == "b" {
			return true, nil, errors.New("no answer")
		}
		return true, &v1alpha1.PeerLease{Status: v1alpha1.PeerLeaseStatus{RemainingSeconds: 12}}, nil
	})

	if err := f.status(t.Context(), statusOptions{}); err != nil {
		t.Fatal(err)
	}
	want := `prod/db
  Provider:  proxy
  Address:   [2001:db8::1]:5432
  Backends:  1/4 ready, 2 draining
  Versions:  unknown (2), 16.4 (2), 17.0 (1)
  Problem:   Degraded=True (ProviderDegraded) lb2\x1b[2J\nis down
  Skipped:   e (NoTargetPort) no port pg

  PEER   ADDRESS     STATE      REASON         LEASE   WEIGHT   VERSION
  a      192.0.2.1   Ready      -              12s     1        17.0
  b      192.0.2.1   Draining   Draining       ?       1        16.4
  c      192.0.2.1   Drained    Draining       -       1        16.4
  d      192.0.2.1   NotReady   LeaseExpired   -       1        -
  e      192.0.2.1   Skipped    NoTargetPort   -       1        -
Warning: the time left on some leases is unknown: no answer
`
	if diff := cmp.Diff(want, f.stdout.String()+f.stderr.String()); diff != "" {
		t.Error(diff)
	}
}

func TestStatusShowsWhoHoldsTheBindingsOwnAddresses(t *testing.T) {
	binding := dbBinding()
	binding.Status.Addresses = []string{"192.0.2.100", "2001:db8::100"}
	f := newFixture(binding, &v1alpha1.LBProvider{
		ObjectMeta: metav1.ObjectMeta{Name: binding.Spec.Provider},
		Status: v1alpha1.LBProviderStatus{Pool: &v1alpha1.PoolStatus{Total: 20, Free: 17, Addresses: []v1alpha1.PoolAddress{
			{IP: "192.0.2.100", Holders: []string{"lb-1", "lb-2"}},
			{IP: "192.0.2.101", Holders: []string{"lb-2"}},
			{IP: "2001:db8::100", Reason: v1alpha1.ReasonNotOnSubnet},
		}}},
	})
	for output, want := range map[string]string{
		"": `
  Held:      192.0.2.100 by lb-1, lb-2
  Held:      2001:db8::100 by no host (NotOnSubnet)
  Pool:      17 of 20 addresses free
`,
		formatJSON: `"free": 17`,
	} {
		f.stdout.Reset()
		err := f.status(t.Context(), statusOptions{output: output})
		if got := f.stdout.String(); err != nil || !strings.Contains(got, want) || strings.Contains(got, "192.0.2.101") {
			t.Errorf("got %v and\n%s", err, got)
		}
	}
}

func TestStatusWithNoBindings(t *testing.T) {
	f := newFixture()
	expectError(t, f.status(t.Context(), statusOptions{name: "db"}), `"db" not found`)
	if err := f.status(t.Context(), statusOptions{}); err != nil || f.stderr.String() != "No bindings found in prod namespace.\n" {
		t.Errorf("got %q, %v", &f.stderr, err)
	}
}

func TestNamesMayCarryTheirKind(t *testing.T) {
	for arg, want := range map[string]string{"a": "a", "pep/a": "a", "peerendpoint." + v1alpha1.GroupName + "/a": "a", "lbb/a": "lbb/a", "pep/": "pep/"} {
		if got := peerName([]string{arg}); got != want {
			t.Errorf("%s: got %s, want %s", arg, got, want)
		}
	}
}

func TestUsageErrorsNeedNoServer(t *testing.T) {
	for args, want := range map[string]string{
		"drain":                 "takes the name of one peer, not 0",
		"undrain a b":           "takes the name of one peer, not 2",
		"drain a --timeout=-1s": "must not be negative",
		"drain a -l x=y":        "a name or --selector, not both",
		"undrain --selector=":   "--selector is empty",
		"drain -l x=(":          "--selector: ",
		"status -o yaml":        `must be json or unset, not "yaml"`,
		"status db -A":          "use --namespace",
		"stauts":                "Did you mean this?\n  status",
	} {
		streams, _, _, stderr := genericiooptions.NewTestIOStreams()
		if status := Main(t.Context(), strings.Fields("kubectl-peering "+args), streams); status != 1 || !strings.Contains(stderr.String(), want) {
			t.Errorf("%s: got status %d and %q, want %q", args, status, stderr, want)
		}
	}
}

func FuzzPrintable(f *testing.F) {
	f.Add("a\tb\x1b[0m\u202e\xff é")
	f.Fuzz(func(t *testing.T, text string) {
		got := printable(text)
		if strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsPrint(r) }) || printable(got) != got {
			t.Errorf("got %q", got)
		}
	})
}

func FuzzOnlyAKnownKindIsTrimmedFromAName(f *testing.F) {
	for _, arg := range []string{"db", "lbb/db", "lbb." + v1alpha1.GroupName + "/db", "pod/db", "lbb/", "lbb/lbb/db"} {
		f.Add(arg)
	}
	f.Fuzz(func(t *testing.T, arg string) {
		want := arg
		for _, kind := range []string{"lbb/", "lbb." + v1alpha1.GroupName + "/"} {
			if name, ok := strings.CutPrefix(arg, kind); ok && name != "" {
				want = name
			}
		}
		if got := trimKind(arg, "lbb"); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
