package peerendpoint

import (
	"net/netip"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
)

func TestOnlyTheReplicaRoleIsExemptFromTheAllowList(t *testing.T) {
	s := strategy{rules: validation.PeerEndpointOptions{AllowedCIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}}
	for role, exempt := range map[string]bool{v1alpha1.RolePeerAPIServer: true, v1alpha1.RoleKubeAPIServer: false, v1alpha1.RoleEtcd: false} {
		old := &peering.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "a", Labels: map[string]string{v1alpha1.LabelRole: role}},
			Spec:       peering.PeerEndpointSpec{Addresses: []string{"192.0.2.1"}, Ports: []peering.PeerPort{{Port: 443}}},
		}
		if errs := s.Validate(t.Context(), old); len(errs) > 0 {
			t.Fatalf("%s within the list: %v", role, errs)
		}
		peer := old.DeepCopy()
		peer.Spec.Addresses = []string{"198.51.100.1"}
		if errs := s.Validate(t.Context(), peer); (len(errs) == 0) != exempt {
			t.Errorf("creating %s outside the list: %v", role, errs)
		}
		if errs := s.ValidateUpdate(t.Context(), peer, old); (len(errs) == 0) != exempt {
			t.Errorf("moving %s outside the list: %v", role, errs)
		}
	}
}
