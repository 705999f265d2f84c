package agent

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
)

// flagOfField names the flag that sets each field of the PeerEndpoint.
var flagOfField = map[string]string{
	"metadata.name":              "--name",
	"metadata.namespace":         "--namespace",
	"metadata.labels":            "--labels",
	"spec.addresses":             "--address",
	"spec.ports":                 "--port",
	"spec.hostname":              "--hostname",
	"spec.zone":                  "--zone",
	"spec.nodeName":              "--node-name",
	"spec.providerID":            "--provider-id",
	"spec.version":               "--peer-version",
	"spec.weight":                "--weight",
	"spec.lease.durationSeconds": "--lease-duration",
}

// validatePeer applies the server's validation before the command starts. Left to the server, a
// mistake would only be logged and retried, and the server may be unreachable.
func validatePeer(peer *v1alpha1.PeerEndpoint) error {
	var internal peering.PeerEndpoint
	if err := v1alpha1.Convert_v1alpha1_PeerEndpoint_To_peering_PeerEndpoint(peer, &internal, nil); err != nil {
		return err
	}
	// The namespace and the address may not be known yet, so validate with placeholders.
	internal.Namespace = cmp.Or(internal.Namespace, metav1.NamespaceDefault)
	if len(internal.Spec.Addresses) == 0 {
		internal.Spec.Addresses = []string{netip.IPv6Loopback().String()}
	}

	// Only the server knows its allow list.
	options := validation.PeerEndpointOptions{AllowedCIDRs: cidr.Any()}
	var errs []error
	for _, problem := range validation.ValidatePeerEndpoint(&internal, options) {
		path, _, _ := strings.Cut(problem.Field, "[")
		errs = append(errs, fmt.Errorf("%s: %s", cmp.Or(flagOfField[path], problem.Field), problem.ErrorBody()))
	}
	if _, ok := peer.Labels[v1alpha1.LabelRole]; ok {
		errs = append(errs, fmt.Errorf("--labels: only the server may set %s", v1alpha1.LabelRole))
	}
	return errors.Join(errs...)
}
