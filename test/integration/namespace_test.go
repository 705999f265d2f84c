package integration

import (
	"context"
	"fmt"
	"hash/crc32"
	"strings"
	"sync"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

// testNamespace is one test's namespace, with helpers for the peers and bindings in it. Those that return a
// func() error are checks to pass to eventually or consistently.
type testNamespace struct {
	*testing.T
	server *testServer
	name   string
}

func (s *testNamespace) peers() peeringclient.PeerEndpointInterface {
	return s.server.client.PeeringV1alpha1().PeerEndpoints(s.name)
}

func (s *testNamespace) bindings() peeringclient.LBBindingInterface {
	return s.server.client.PeeringV1alpha1().LBBindings(s.name)
}

func (s *testNamespace) key(binding string) string { return s.name + "/" + binding }

// newPeer derives the port from the name, because peers with the same address and port count as one backend.
func newPeer(name string) *v1alpha1.PeerEndpoint {
	port := int32(crc32.ChecksumIEEE([]byte(name))%1023 + 1)
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": "web"}},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{"127.0.0.1"}, Ports: []v1alpha1.PeerPort{{Name: "http", Port: port}}},
	}
}

func leased(seconds int32) func(*v1alpha1.PeerEndpointSpec) {
	return func(spec *v1alpha1.PeerEndpointSpec) { spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: seconds} }
}

func (s *testNamespace) addPeer(name string, changes ...func(*v1alpha1.PeerEndpointSpec)) *v1alpha1.PeerEndpoint {
	s.Helper()
	peer := newPeer(name)
	for _, change := range changes {
		change(&peer.Spec)
	}
	peer, err := s.peers().Create(s.Context(), peer, metav1.CreateOptions{})
	must(s.T, err)
	return peer
}

func newBinding(name string) *v1alpha1.LBBinding {
	return &v1alpha1.LBBinding{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.LBBindingSpec{
		Provider:     "fake",
		PeerSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "web"}},
		Ports:        []v1alpha1.BindingPort{{Port: 80}},
	}}
}

func (s *testNamespace) addBinding(name string, changes ...func(*v1alpha1.LBBindingSpec)) {
	s.Helper()
	binding := newBinding(name)
	for _, change := range changes {
		change(&binding.Spec)
	}
	_, err := s.bindings().Create(s.Context(), binding, metav1.CreateOptions{})
	must(s.T, err)
}

func (s *testNamespace) patchPeer(name, patch string) {
	s.Helper()
	_, err := s.peers().Patch(s.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	must(s.T, err)
}

func (s *testNamespace) patchBinding(name, patch string) {
	s.Helper()
	_, err := s.bindings().Patch(s.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	must(s.T, err)
}

func (s *testNamespace) deleteBinding(name string) {
	s.Helper()
	must(s.T, s.bindings().Delete(s.Context(), name, metav1.DeleteOptions{}))
}

// heartbeat sends one heartbeat. It retries on a 503 as any client would, because on a busy machine etcd can
// miss the renewal's deadline.
func (s *testNamespace) heartbeat(name string, spec v1alpha1.PeerLeaseSpec) error {
	return retry.OnError(retry.DefaultRetry, apierrors.IsServiceUnavailable, func() error {
		_, err := s.peers().CreateLease(s.Context(), name, &v1alpha1.PeerLease{Spec: spec}, metav1.CreateOptions{})
		return err
	})
}

// keepRenewing acquires a peer's lease, and then renews it in the background until stop is called.
func (s *testNamespace) keepRenewing(name string) (stop func()) {
	s.Helper()
	must(s.T, s.heartbeat(name, v1alpha1.PeerLeaseSpec{Holder: name}))
	ctx, cancel := context.WithCancel(s.Context())
	var running sync.WaitGroup
	running.Go(func() {
		wait.Until(func() { _ = s.heartbeat(name, v1alpha1.PeerLeaseSpec{Holder: name}) }, 250*time.Millisecond, ctx.Done())
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	s.Cleanup(stop)
	return stop
}

// hasCondition checks the condition of type kind. want is "Status/Reason", such as "True/Ready", or "" if the
// condition must be absent. Its message must contain all parts.
func hasCondition(conditions []metav1.Condition, kind, want string, parts ...string) error {
	var got string
	condition := meta.FindStatusCondition(conditions, kind)
	if condition != nil {
		got = string(condition.Status) + "/" + condition.Reason
	}
	if got != want {
		return fmt.Errorf("%s is %q, want %q: %+v", kind, got, want, conditions)
	}
	for _, part := range parts {
		if !strings.Contains(condition.Message, part) {
			return fmt.Errorf("%s says %q, want it to mention %q", kind, condition.Message, part)
		}
	}
	return nil
}

func (s *testNamespace) peerIs(name, kind, want string, parts ...string) func() error {
	return func() error {
		peer, err := s.peers().Get(s.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return hasCondition(peer.Status.Conditions, kind, want, parts...)
	}
}

func (s *testNamespace) bindingIs(name, kind, want string, parts ...string) func() error {
	return func() error {
		binding, err := s.bindings().Get(s.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if binding.Status.ObservedGeneration != binding.Generation {
			return fmt.Errorf("%s has observed generation %d of %d", name, binding.Status.ObservedGeneration, binding.Generation)
		}
		return hasCondition(binding.Status.Conditions, kind, want, parts...)
	}
}

func (s *testNamespace) binding(name string) *v1alpha1.LBBinding {
	s.Helper()
	binding, err := s.bindings().Get(s.Context(), name, metav1.GetOptions{})
	must(s.T, err)
	return binding
}

// sendsTo checks that the fake cloud has exactly one balancer for the binding, and that want lists its ready
// backends, as in "a,b".
func (s *testNamespace) sendsTo(binding, want string) func() error {
	return func() error {
		found := s.server.cloud.find(s.key(binding))
		if len(found) != 1 {
			return fmt.Errorf("%s has %d balancers", binding, len(found))
		}
		if got := readyNames(found[0].Backends); got != want {
			return fmt.Errorf("%s sends to %q, want %q", binding, got, want)
		}
		return nil
	}
}

func gone[T any](object T, err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return fmt.Errorf("still there: %+v, %w", object, err)
}

func (s *testNamespace) bindingGone(name string) func() error {
	return func() error { return gone(s.bindings().Get(s.Context(), name, metav1.GetOptions{})) }
}

func (s *testNamespace) peerGone(name string) func() error {
	return func() error { return gone(s.peers().Get(s.Context(), name, metav1.GetOptions{})) }
}
