package balancer

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	utilvalidation "k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Requests are validated by the API's own rules, by turning them back into API objects.

// anyAddress leaves it to the server to say which networks peers may be in.
var anyAddress = validation.PeerEndpointOptions{AllowedCIDRs: cidr.Any()}

// validateID makes an ID safe as a file's name.
func validateID(id string) error {
	if len(utilvalidation.IsDNS1123Label(id)) > 0 {
		return invalid("id %.64q must be a UUID, or up to 63 lower-case letters, digits and inner hyphens", id)
	}
	return nil
}

func validateRef(ref provider.Ref) error {
	if len(utilvalidation.IsDNS1123Label(ref.Namespace)) > 0 || len(utilvalidation.IsDNS1123Subdomain(ref.Name)) > 0 {
		return invalid("namespace %.64q and name %.64q must be those of a binding", ref.Namespace, ref.Name)
	}
	return validateID(ref.ID)
}

// validateStored applies the rules for a request to a balancer that was read from disk.
func validateStored(b *provider.Balancer) (err error) {
	b.Backends, _, err = usableBackends(b.Backends)
	return errors.Join(err, validateRef(b.Ref), validateSpec(b.Spec, nil))
}

// validateSpec answers Unsupported and not Invalid, because a newer server may allow more.
// After a refusal, the server goes on sending backends with the last accepted spec.
func validateSpec(spec provider.Spec, unknownFields []string) error {
	if len(unknownFields) > 0 {
		return provider.Unsupported("%.256q is unknown to this peer-balancer; upgrade it", unknownFields[0])
	}
	external := v1alpha1.LBBindingSpec{
		Provider: "remote", PeerSelector: &metav1.LabelSelector{},
		OnLivenessLoss: v1alpha1.LivenessLossKeepBackends, DeletionPolicy: v1alpha1.DeletionPolicyDelete,

		Addresses: texts(spec.Addresses), SourceRanges: texts(spec.SourceRanges),
		SessionAffinity: spec.SessionAffinity, Algorithm: spec.Algorithm, HealthCheck: spec.HealthCheck,
		IdleTimeoutSeconds: spec.IdleTimeoutSeconds, DrainTimeoutSeconds: spec.DrainTimeoutSeconds,
		Parameters: spec.Parameters, Service: spec.Service,
		BackupSelector: spec.BackupSelector, MaxConnectionsPerBackend: spec.MaxConnectionsPerBackend,
	}
	for _, l := range spec.Listeners {
		external.Ports = append(external.Ports, v1alpha1.BindingPort{Name: l.Name, Port: int32(l.Port), Protocol: l.Protocol, TargetPort: l.TargetPort})
	}
	var binding peering.LBBinding
	if err := v1alpha1.Convert_v1alpha1_LBBindingSpec_To_peering_LBBindingSpec(&external, &binding.Spec, nil); err != nil {
		return err
	}
	if errs := validation.ValidateLBBindingUpdate(&binding, &binding); len(errs) > 0 {
		return provider.Unsupported("%.1024v", errs[0])
	}
	return nil
}

// usableBackends skips the backends with a bad address. The server checks a peer's
// addresses but not a node's, and one such node must not stop the rest.
func usableBackends(backends []provider.Backend) (usable []provider.Backend, skipped []v1alpha1.SkippedBackend, err error) {
	states := []provider.BackendState{provider.BackendReady, provider.BackendNotReady, provider.BackendDraining}
	names := sets.New[string]()
	for i, backend := range backends {
		if len(utilvalidation.IsDNS1123Subdomain(backend.Name)) > 0 || names.Has(backend.Name) {
			return nil, nil, invalid("backends[%d]: name %.64q must be a DNS name, and listed once", i, backend.Name)
		}
		names.Insert(backend.Name)
		if !slices.Contains(states, backend.State) {
			return nil, nil, invalid("backends[%d]: state %.64q must be one of %v", i, backend.State, states)
		}
		errs := validateAsPeer(backend)
		if j := slices.IndexFunc(errs, func(err *field.Error) bool { return !strings.HasPrefix(err.Field, "spec.addresses") }); j >= 0 {
			return nil, nil, invalid("backends[%d].%s", i, strings.TrimPrefix(errs[j].Error(), "spec."))
		}
		if len(errs) > 0 {
			skipped = append(skipped, v1alpha1.SkippedBackend{Name: backend.Name, Reason: v1alpha1.ReasonUnusableAddress, Message: errs[0].ErrorBody()})
		} else {
			usable = append(usable, backend)
		}
	}
	return usable, skipped, nil
}

// validateAsPeer checks the fields that a balancer on a host uses.
func validateAsPeer(backend provider.Backend) field.ErrorList {
	peer := peering.PeerEndpoint{Spec: peering.PeerEndpointSpec{Addresses: texts(backend.Addresses), Weight: &backend.Weight}}
	for _, port := range backend.Ports {
		peer.Spec.Ports = append(peer.Spec.Ports, peering.PeerPort{Name: port.Name, Port: port.Port, Protocol: peering.Protocol(port.Protocol)})
	}
	return validation.ValidatePeerEndpointUpdate(&peer, &peering.PeerEndpoint{}, anyAddress)
}

func texts[T fmt.Stringer](values []T) []string {
	out := make([]string, len(values))
	for i, value := range values {
		out[i] = value.String()
	}
	return out
}
