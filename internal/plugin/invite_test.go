package plugin

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// run runs invite, revoke or a completion of them. The fake server fills in what a real one does.
func (f *fixture) run(t *testing.T, line string) error {
	f.server.PrependReactor("create", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		switch object := action.(clienttesting.CreateAction).GetObject().(type) {
		case *v1alpha1.Invitation:
			object.Name, object.Status = object.GenerateName+"x", v1alpha1.InvitationStatus{CAHash: "abc", ServerURLs: []string{"https://192.0.2.1:8443"}}
		case *v1alpha1.Revocation:
			object.Name, object.Status.RemovalTime = object.GenerateName+"x", new(metav1.Now())
		}
		return false, nil, nil
	})
	connect := func() (*env, error) { return f.env, nil }
	root := &cobra.Command{SilenceErrors: true, SilenceUsage: true}
	root.PersistentFlags().StringVarP(&f.namespace, "namespace", "n", f.namespace, "")
	root.AddCommand(newInviteCommand(connect), newRevokeCommand(connect), newStatusCommand(connect))
	root.SetOut(&f.stdout)
	root.SetErr(&f.stderr)
	root.SetArgs(strings.Split(line, " "))
	return root.ExecuteContext(t.Context())
}

func (f *fixture) fail(verb, resource string, err error) {
	f.server.PrependReactor(verb, resource, func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, err })
}

func (f *fixture) invitations(t *testing.T) []v1alpha1.Invitation {
	t.Helper()
	list, err := f.client.Invitations("").List(t.Context(), metav1.ListOptions{})
	if err != nil {
		t.Fatal(err)
	}
	return list.Items
}

func TestInvitePrintsTheOnlyCopyOfTheSecret(t *testing.T) {
	f := newFixture()
	if err := f.run(t, "invite peer --labels app=web --name-prefix web- --cidr 192.0.2.0/24 --uses 50 --ttl 90s --max-weight 3"); err != nil {
		t.Fatal(err)
	}
	token, err := join.ParseToken(strings.TrimPrefix(f.stdout.String(), "peer-agent --join "))
	if err != nil {
		t.Fatalf("%v: %s", err, &f.stdout)
	}
	wantToken := join.Token{Role: "peer", Namespace: "prod", Invitation: "peer-x", Secret: token.Secret, CAHash: "abc", ServerURLs: []string{"https://192.0.2.1:8443"}}
	wantSpec := v1alpha1.InvitationSpec{
		Role: "peer", SecretHash: join.HashSecret(token.Secret), Uses: 50, TTLSeconds: 90, NamePrefix: "web-",
		Limits: v1alpha1.PeerLimits{Labels: map[string]string{"app": "web"}, CIDRs: []string{"192.0.2.0/24"}, MaxWeight: 3},
	}
	if diff := cmp.Diff(wantToken, token) + cmp.Diff(wantSpec, f.invitations(t)[0].Spec); diff != "" {
		t.Error(diff)
	}
	if sent, err := json.Marshal(f.server.Actions()); err != nil || strings.Contains(string(sent)+f.stderr.String(), token.Secret) {
		t.Errorf("the secret is in %s or %s (%v)", sent, &f.stderr, err)
	}
}

func TestInviteBalancerCreatesAMissingProvider(t *testing.T) {
	edge := func(labels map[string]string, isDefault bool) []runtime.Object {
		return []runtime.Object{&v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: "edge", Labels: labels}, Status: v1alpha1.LBProviderStatus{Default: isDefault}}}
	}
	const notDefault = `To use these hosts, give a binding "provider: edge", or make that the default: kubectl patch lbprovider edge -p '{"spec": {"default": true}}'`
	for want, objects := range map[string][]runtime.Object{
		"lbprovider/edge created\n" + notDefault: nil,
		notDefault:                               edge(nil, false),
		"":                                       edge(nil, true),
		"Warning: lbprovider/edge mirrors a remote provider in the server's configuration": edge(map[string]string{v1alpha1.LabelMirror: "remote"}, false),
	} {
		f := newFixture(objects...)
		err := f.run(t, "invite balancer --provider edge -o token")
		if got, _, _ := strings.Cut(strings.TrimSpace(f.stderr.String()), ";"); err != nil || got != want {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
		if token, err := join.ParseToken(f.stdout.String()); err != nil || token.Namespace != systemNamespace || token.Role != "balancer" {
			t.Errorf("got the token %+v, %v", token, err)
		}
		if _, err := f.client.LBProviders().Get(t.Context(), "edge", metav1.GetOptions{}); err != nil {
			t.Error(err)
		}
	}
}

func TestInviteSaysHowLongTheTokenLasts(t *testing.T) {
	for ttl, want := range map[string]string{"1h": "1h", "90m": "1h30m", "10m": "10m", "90s": "1m30s", "10s": "10s", "1h10s": "1h0m10s"} {
		f := newFixture()
		if err := f.run(t, "invite peer --ttl "+ttl); err != nil || !strings.Contains(f.stderr.String(), "Within "+want+",") {
			t.Errorf("--ttl %s: got %q and %v, want %s", ttl, &f.stderr, err, want)
		}
	}
}

func TestAFailedInviteExplainsItselfAndLeavesNothing(t *testing.T) {
	notServed := apierrors.NewGenericServerResponse(404, "POST", v1alpha1.Resource("any"), "", "", 0, true)
	for _, tc := range []struct {
		line, failing string
		err           error
		want          string
	}{
		{line: "invite server", want: "say what to invite"},
		{line: "invite replica --labels app=db", want: "unknown flag"},
		{line: "invite --uses 3", want: "say what to invite"},
		{line: "invite peer --uses 0", want: "--uses must be at least 1"},
		{line: "invite peer --max-weight 0", want: "--max-weight must be at least 1"},
		{line: "invite peer --ttl 500ms", want: "--ttl is 500ms"},
		{line: "invite peer --ttl 1193047h", want: "8760h (a year)"},
		{line: "invite peer --labels app", want: "not KEY=VALUE"},
		{line: "invite peer -o yaml", want: "--output must be token"},
		{line: "invite balancer", want: `"provider" not set`},
		{line: "invite balancer --provider edge -n prod", want: "leave out --namespace"},
		{"invite peer", "invitations", notServed, "this server has no Invitations"},
		{"invite peer", "invitations", apierrors.NewNotFound(corev1.Resource("namespaces"), "prod"), `namespaces "prod" not found`},
		{"invite balancer --provider edge", "invitations", errors.New("refused"), "refused"},
		{"invite balancer --provider edge", "lbproviders", notServed, "turns lbbindings off"},
		{"invite balancer --provider edge", "lbproviders", errors.New("refused"), "there is no lbprovider/edge, and it cannot be created: refused"},
	} {
		f := newFixture()
		f.fail("create", tc.failing, tc.err)
		expectError(t, f.run(t, tc.line), tc.want)
		_, err := f.client.LBProviders().Get(t.Context(), "edge", metav1.GetOptions{})
		if left := f.invitations(t); len(left) > 0 || err == nil || f.stdout.Len() > 0 {
			t.Errorf("%s printed %q and left %v; reading the provider gave %v", tc.line, &f.stdout, left, err)
		}
	}
}
