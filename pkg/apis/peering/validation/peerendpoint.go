package validation

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var holderName = printable(128)

// PeerEndpointOptions are the rules for peers that differ between servers. The
// zero value gives those of a server with no flags.
type PeerEndpointOptions struct {
	// AllowedCIDRs is the allow list for peers' addresses. Empty allows all but loopback. A
	// loopback address needs an entry that is itself loopback, such as 127.0.0.0/8.
	AllowedCIDRs []netip.Prefix
}

// ValidatePeerEndpoint checks a new peer.
func ValidatePeerEndpoint(peer *peering.PeerEndpoint, options PeerEndpointOptions) field.ErrorList {
	return slices.Concat(
		apivalidation.ValidateObjectMeta(&peer.ObjectMeta, true, apivalidation.NameIsDNSSubdomain, field.NewPath("metadata")),
		ValidatePeerEndpointUpdate(peer, &peering.PeerEndpoint{}, options),
	)
}

// ValidatePeerEndpointUpdate checks a change to a peer's labels and spec. Only addresses that old
// does not have are checked against AllowedCIDRs.
func ValidatePeerEndpointUpdate(peer, old *peering.PeerEndpoint, options PeerEndpointOptions) field.ErrorList {
	spec, path := &peer.Spec, field.NewPath("spec")
	return slices.Concat(
		role(peer.Labels),
		peerAddresses(spec.Addresses, old.Spec.Addresses, options.AllowedCIDRs, path.Child("addresses")),
		peerPorts(spec.Ports, path.Child("ports")),
		dnsLabel(spec.Hostname, path.Child("hostname")),
		labelValue(spec.Zone, path.Child("zone")),
		dnsSubdomain(spec.NodeName, path.Child("nodeName")),
		printable(512)(spec.ProviderID, path.Child("providerID")),
		printable(bounds.Version)(spec.Version, path.Child("version")),
		each(spec.APIs, 256, path.Child("apis"), peerAPI),
		optionalBetween(spec.Weight, 0, 256, path.Child("weight")),
		leasePolicy(spec.Lease, path.Child("lease")),
		peerProbe(spec.Probe, path.Child("probe")),
		probeTarget(spec.Probe, spec.Ports, path.Child("probe")),
	)
}

func role(labels map[string]string) field.ErrorList {
	value, ok := labels[v1alpha1.LabelRole]
	if !ok {
		return nil
	}
	return oneOf(value, field.NewPath("metadata", "labels").Key(v1alpha1.LabelRole),
		v1alpha1.RolePeerAPIServer, v1alpha1.RoleKubeAPIServer, v1alpha1.RoleEtcd, v1alpha1.RoleBalancer)
}

func peerPorts(ports []peering.PeerPort, path *field.Path) field.ErrorList {
	name := distinctNames(len(ports), portName)
	return each(ports, 32, path, func(port peering.PeerPort, path *field.Path) field.ErrorList {
		return slices.Concat(
			name(port.Name, path.Child("name")),
			portNumber(port.Port, path.Child("port")),
			protocol(cmp.Or(port.Protocol, peering.ProtocolTCP), path.Child("protocol")),
		)
	})
}

func peerAPI(api peering.PeerAPI, path *field.Path) field.ErrorList {
	errs := slices.Concat(
		dnsSubdomain(api.Group, path.Child("group")),
		required(dnsLabel, api.Version, path.Child("version")),
	)
	resourceErrs := each(api.Resources, 256, path.Child("resources"), func(resource string, path *field.Path) field.ErrorList {
		return required(dnsLabel, resource, path)
	})
	// Report one bad name per API, since there can be 256 APIs of 256 names.
	return append(errs, resourceErrs[:min(len(resourceErrs), 1)]...)
}

func leasePolicy(policy *peering.LeasePolicy, path *field.Path) field.ErrorList {
	if policy == nil {
		return nil
	}
	return slices.Concat(
		between(policy.DurationSeconds, 2, 3600, path.Child("durationSeconds")),
		optionalBetween(policy.DeleteAfterExpirySeconds, 0, 365*secondsPerDay, path.Child("deleteAfterExpirySeconds")),
		optionalBetween(policy.DeleteAfterReleaseSeconds, 0, 365*secondsPerDay, path.Child("deleteAfterReleaseSeconds")),
	)
}

// ValidatePeerEndpointStatusUpdate checks a change to a peer's status. The second argument is the
// stored peer. No rule uses it: it lets a stricter rule accept a value that is already stored.
func ValidatePeerEndpointStatusUpdate(peer, _ *peering.PeerEndpoint) field.ErrorList {
	status, path := &peer.Status, field.NewPath("status")
	errs := peerConditions(status, path.Child("conditions"))
	if record, path := status.Lease, path.Child("lease"); record != nil {
		errs = append(errs, leaseFields(record.Holder, record.State, record.Sequence, record.Message, path)...)
	}
	if verdict, path := status.Probe, path.Child("probe"); verdict != nil {
		errs = slices.Concat(errs,
			oneOf(verdict.Result, path.Child("result"), peering.ProbeSuccess, peering.ProbeFailure, peering.ProbeUnreachable),
			anyText(bounds.Message)(verdict.Message, path.Child("message")),
		)
	}
	if flapping, path := status.Flapping, path.Child("flapping"); flapping != nil {
		errs = append(errs, between(flapping.DelaySeconds, 1, 30, path.Child("delaySeconds"))...)
		if flapping.EndTime.IsZero() {
			errs = append(errs, field.Required(path.Child("endTime"), ""))
		}
	}
	if instance, path := status.Instance, path.Child("instance"); instance != nil {
		errs = slices.Concat(errs,
			anyText(maxNameLength)(instance.Zone, path.Child("zone")),
			anyText(maxNameLength)(instance.Region, path.Child("region")),
			anyText(maxNameLength)(instance.Type, path.Child("type")),
		)
	}
	return errs
}

// peerConditions reserves room for Ready and Drained. Otherwise a full list would make the write
// that starts a drain fail.
func peerConditions(status *peering.PeerEndpointStatus, path *field.Path) field.ErrorList {
	others := 0
	for _, condition := range status.Conditions {
		if condition.Type != v1alpha1.ConditionReady && condition.Type != v1alpha1.ConditionDrained {
			others++
		}
	}
	if others > maxConditions-2 {
		return field.ErrorList{field.Invalid(path, others, "must have at most 14 conditions besides Ready and Drained")}
	}
	return conditions(status.Conditions, path)
}

// ValidatePeerLease checks a heartbeat.
func ValidatePeerLease(lease *peering.PeerLease) field.ErrorList {
	return leaseFields(lease.Spec.Holder, lease.Spec.State, lease.Spec.Sequence, lease.Spec.Message, field.NewPath("spec"))
}

func leaseFields(name string, state peering.LeaseState, sequence int64, message string, path *field.Path) field.ErrorList {
	return slices.Concat(
		required(holderName, name, path.Child("holder")),
		oneOf(state, path.Child("state"),
			peering.LeaseStateReady, peering.LeaseStateNotReady, peering.LeaseStateDraining, peering.LeaseStateReleased),
		apivalidation.ValidateNonnegativeField(sequence, path.Child("sequence")),
		leaseMessage(message, path.Child("message")),
	)
}

// leaseMessage refuses control characters, because the message is shown in logs and on terminals.
func leaseMessage(message string, path *field.Path) field.ErrorList {
	errs := utf8Text(message, bounds.Message, path)
	if len(errs) == 0 && strings.ContainsFunc(message, unicode.IsControl) {
		return field.ErrorList{field.Invalid(path, field.OmitValueType{}, "must be one line, with no control characters")}
	}
	return errs
}
