package plugin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestStatusShowsTheLiveView(t *testing.T) {
	binding := checkedBinding()
	binding.Status.Backends = &v1alpha1.BackendCounts{Total: 4, Ready: 1, Draining: 1, Failing: 1}
	f := newFixture(binding, dbPeer("a", v1alpha1.ReasonReady), dbPeer("b", v1alpha1.ReasonReady), dbPeer("c", v1alpha1.ReasonDraining), dbPeer("new", v1alpha1.ReasonReady))
	f.setLive(
		onHosts(passing("a"), v1alpha1.CheckPassing, v1alpha1.CheckFailing, ""),
		onHosts(failing("b"), v1alpha1.CheckFailing, v1alpha1.CheckFailing, ""),
		v1alpha1.BackendStatus{Name: "c", Reason: v1alpha1.ReasonDraining, Check: v1alpha1.CheckPassing, Connections: new(int32(7)), DrainWaitsFor: "7 open\x1b[2J\nconnections"},
		v1alpha1.BackendStatus{Name: "gone", Reason: v1alpha1.ReasonNotSelected, Connections: new(int32(1))},
	)
	if err := f.status(t.Context(), statusOptions{name: "db"}); err != nil {
		t.Fatal(err)
	}
	want := `prod/db
  Provider:  proxy
  Address:   -
  Backends:  1/4 ready, 1 draining, 1 failing
  Disagree:  a is Passing on lb1, Failing on lb2 (timed out)
  Failing:   b: timed out
  Draining:  c: 7 open\x1b[2J\nconnections
  No report: lb3: no route

  PEER   ADDRESS     STATE      REASON          LEASE   WEIGHT   VERSION   TRAFFIC   CHECK     CONNECTIONS
  a      192.0.2.1   Ready      -               -       1        -         yes       Passing   0
  b      192.0.2.1   Ready      ChecksFailing   -       1        -         no        Failing   0
  c      192.0.2.1   Draining   Draining        -       1        -         no        Passing   7
  gone   -           Draining   NotSelected     -       -        -         no        -         1
  new    192.0.2.1   Ready      -               -       1        -         ?         -         -
`
	if diff := cmp.Diff(want, f.stdout.String()+f.stderr.String()); diff != "" {
		t.Error(diff)
	}
}

func TestStatusListsTheNodesOfTheLiveView(t *testing.T) {
	binding := dbBinding()
	binding.Spec.PeerSelector, binding.Spec.NodeSelector = nil, &metav1.LabelSelector{}
	f := newFixture(binding, dbPeer("a", v1alpha1.ReasonReady))
	f.setLive(v1alpha1.BackendStatus{Name: "n1", Node: true, Addresses: []string{"192.0.2.9"}, Ready: true})
	want := `  Nodes:     all

  NODE   ADDRESS     STATE   REASON   LEASE   WEIGHT   VERSION   TRAFFIC   CHECK   CONNECTIONS
  n1     192.0.2.9   Ready   -        -       -        -         yes       -       -
`
	if err := f.status(t.Context(), statusOptions{name: "db"}); err != nil || !strings.HasSuffix(f.stdout.String(), want) {
		t.Errorf("got %v and:\n%s", err, &f.stdout)
	}
}

func TestStatusShowsTheObjectsWithoutTheLiveView(t *testing.T) {
	for err, warning := range map[error]string{
		apierrors.NewForbidden(v1alpha1.Resource("lbbindings"), "db", errors.New("no")): "",
		apierrors.NewServiceUnavailable("no replica leads"):                             "Warning: some verdicts and connections are unknown: no replica leads\n",
	} {
		f := newFixture(dbBinding(), dbPeer("a", v1alpha1.ReasonReady))
		f.failLive(err)
		if got := f.status(t.Context(), statusOptions{}); got != nil || f.stderr.String() != warning || !strings.Contains(f.stdout.String(), "VERSION\n  a ") {
			t.Errorf("%v: got %v and:\n%s%s", err, got, &f.stdout, &f.stderr)
		}
	}
}

// Programs read this shape, so a change to the expected text may only add to it.
func TestStatusAsJSON(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		binding, peer := dbBinding(), dbPeer("a", v1alpha1.ReasonReady)
		binding.Status.Ingress, peer.Spec.Version = []v1alpha1.Ingress{{IP: "192.0.2.7"}}, "17"
		f := newFixture(binding, peer)
		f.setLive(onHosts(failing("a"), v1alpha1.CheckFailing))
		var got bytes.Buffer
		if err := errors.Join(f.status(t.Context(), statusOptions{output: formatJSON}), json.Compact(&got, f.stdout.Bytes())); err != nil {
			t.Fatal(err)
		}
		want := `{"time":"2000-01-01T00:00:00Z","bindings":[{"namespace":"prod","name":"db","provider":"proxy","addresses":["192.0.2.7:5432"],` +
			`"counts":{"total":0,"ready":0,"draining":0},"live":true,"backends":[{"name":"a","addresses":["192.0.2.1"],"state":"Ready",` +
			`"reason":"ChecksFailing","message":"status 503","weight":1,"version":"17","traffic":false,"check":"Failing","connections":0,` +
			`"hosts":[{"name":"lb1","check":"Failing","message":"timed out","connections":0}]}]}]}`
		if diff := cmp.Diff(want, got.String()); diff != "" {
			t.Error(diff)
		}

		f = newFixture()
		if err := f.status(t.Context(), statusOptions{output: formatJSON}); err != nil || !strings.Contains(f.stdout.String(), `"bindings": []`) {
			t.Errorf("with no bindings, got %v and %s", err, &f.stdout)
		}
	})
}

func FuzzJSONIsPrintableAndKeepsItsText(f *testing.F) {
	f.Add("a\n\x1b[0m\x7f\u009b\u202e\U000e0001 é\\")
	f.Fuzz(func(t *testing.T, text string) {
		var out bytes.Buffer
		var got statusReport
		report := statusReport{Bindings: []bindingReport{{LiveError: text}}}
		if err := errors.Join(report.writeJSON(&out, ""), json.Unmarshal(out.Bytes(), &got)); err != nil {
			t.Fatal(err)
		}
		line := strings.TrimSuffix(out.String(), "\n")
		if strings.ContainsFunc(line, func(r rune) bool { return !unicode.IsPrint(r) }) || got.Bindings[0].LiveError != string([]rune(text)) {
			t.Errorf("got %q", line)
		}
	})
}

func TestViewsAreReadSideBySideWithinABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		views, start := make([]bindingView, 3*readers), time.Now()
		for i := range views {
			views[i].binding = &v1alpha1.LBBinding{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(i)}}
		}
		readLive(t.Context(), views, func(_ context.Context, _, name string) (*v1alpha1.LBBindingBackends, error) {
			time.Sleep(time.Second)
			return &v1alpha1.LBBindingBackends{Backends: []v1alpha1.BackendStatus{{Name: name}}}, nil
		})
		if took := time.Since(start); took != 3*time.Second {
			t.Errorf("three batches of a second took %v", took)
		}
		for _, b := range views {
			if b.live[b.binding.Name] == nil {
				t.Errorf("%s has the view %v", b.binding.Name, b.live)
			}
		}
	})
}
