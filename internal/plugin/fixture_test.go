package plugin

import (
	"bytes"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/fake"
)

// fixture is an env with a fake client, for states and faults that do not last on a real server.
// test/e2e/agent runs the plug-in against a real one.
type fixture struct {
	*env
	server         *fake.Clientset
	stdout, stderr bytes.Buffer
	// live answers for the backends subresource. At first it gives 404, like a released server.
	live func() (*v1alpha1.LBBindingBackends, error)
}

func newFixture(objects ...runtime.Object) *fixture {
	f := &fixture{server: fake.NewSimpleClientset(objects...)}
	f.env = &env{client: f.server.PeeringV1alpha1(), namespace: "prod", out: &f.stdout, errOut: &f.stderr}
	f.getLiveOnce = f.getLive
	f.failLive(apierrors.NewNotFound(v1alpha1.Resource("lbbindings"), "db"))
	f.server.PrependReactor("get", "lbbindings", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if action.GetSubresource() != "backends" {
			return false, nil, nil
		}
		live, err := f.live()
		return true, live, err
	})
	return f
}

func (f *fixture) setLive(backends ...v1alpha1.BackendStatus) {
	f.live = func() (*v1alpha1.LBBindingBackends, error) {
		return &v1alpha1.LBBindingBackends{Backends: backends}, nil
	}
}

func (f *fixture) failLive(err error) {
	f.live = func() (*v1alpha1.LBBindingBackends, error) { return &v1alpha1.LBBindingBackends{}, err }
}

func passing(name string) v1alpha1.BackendStatus {
	return v1alpha1.BackendStatus{Name: name, Ready: true, Check: v1alpha1.CheckPassing, Connections: new(int32(0))}
}

func failing(name string) v1alpha1.BackendStatus {
	return v1alpha1.BackendStatus{Name: name, Reason: v1alpha1.ReasonChecksFailing, Message: "status 503", Check: v1alpha1.CheckFailing, Connections: new(int32(0))}
}

func pending(name string) v1alpha1.BackendStatus {
	return v1alpha1.BackendStatus{Name: name, Reason: v1alpha1.ReasonChecksPending, Check: v1alpha1.CheckPending}
}

func dbBinding() *v1alpha1.LBBinding {
	return &v1alpha1.LBBinding{
		ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "db"},
		Spec: v1alpha1.LBBindingSpec{
			Provider:     "proxy",
			PeerSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "db"}},
			Ports:        []v1alpha1.BindingPort{{Port: 5432}},
		},
	}
}

func dbPeer(name, reason string) *v1alpha1.PeerEndpoint {
	ready := metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason}
	if reason == v1alpha1.ReasonReady {
		ready.Status = metav1.ConditionTrue
	}
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: name, Labels: map[string]string{"app": "db"}},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{"192.0.2.1"}},
		Status:     v1alpha1.PeerEndpointStatus{Conditions: []metav1.Condition{ready}},
	}
}

func (f *fixture) isDraining(t *testing.T, name string) bool {
	t.Helper()
	peer, err := f.client.PeerEndpoints("prod").Get(t.Context(), name, metav1.GetOptions{})
	if err != nil {
		t.Fatal(err)
	}
	return peer.Spec.Drain
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want %q", err, want)
	}
}
