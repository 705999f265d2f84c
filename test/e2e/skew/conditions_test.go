//go:build e2e

package skew

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func containsAll(text string, parts ...string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

// hasCondition checks a condition's reason, and that its message has all the parts.
func hasCondition(conditions []metav1.Condition, kind, reason string, parts ...string) error {
	if got := meta.FindStatusCondition(conditions, kind); got == nil || got.Reason != reason || !containsAll(got.Message, parts...) {
		return fmt.Errorf("want %s with the reason %s and %q, got %+v", kind, reason, parts, conditions)
	}
	return nil
}

// awaitBinding returns the binding once its status is for its present spec, and has that condition.
func awaitBinding(t *testing.T, via *framework.Server, name, kind, reason string, parts ...string) (binding *v1alpha1.LBBinding) {
	t.Helper()
	framework.Eventually(t, "the status of "+name, func() (err error) {
		if binding, err = via.Direct.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{}); err != nil {
			return err
		}
		if binding.Status.ObservedGeneration != binding.Generation {
			return fmt.Errorf("it is for generation %d of %d", binding.Status.ObservedGeneration, binding.Generation)
		}
		return hasCondition(binding.Status.Conditions, kind, reason, parts...)
	})
	return binding
}

// awaitPeer returns the peer once its Ready condition has that reason.
func awaitPeer(t *testing.T, via *framework.Server, name, reason string, parts ...string) (peer *v1alpha1.PeerEndpoint) {
	t.Helper()
	framework.Eventually(t, "the status of "+name, func() (err error) {
		if peer, err = via.Direct.Peering.PeerEndpoints(namespace).Get(t.Context(), name, metav1.GetOptions{}); err != nil {
			return err
		}
		return hasCondition(peer.Status.Conditions, v1alpha1.ConditionReady, reason, parts...)
	})
	return peer
}

func awaitCounts(t *testing.T, via *framework.Server, name string, want v1alpha1.BackendCounts) {
	t.Helper()
	framework.Eventually(t, "the counts of "+name, func() error {
		binding, err := via.Direct.Peering.LBBindings(namespace).Get(t.Context(), name, metav1.GetOptions{})
		if err == nil && (binding.Status.Backends == nil || *binding.Status.Backends != want) {
			err = fmt.Errorf("they are %+v, want %+v", binding.Status.Backends, want)
		}
		return err
	})
}
