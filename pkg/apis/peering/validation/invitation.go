package validation

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// systemNamespace has the Invitations, Credentials and PeerEndpoints of balancer hosts and replicas.
	systemNamespace   = "peer-system"
	maxInvitationUses = 100000
	// maxLimitItems keeps a certificate, which carries the limits, small enough for a TLS handshake.
	maxLimitItems = 32
)

// ValidateInvitation checks a new invitation. Its name is a DNS label because it goes into the token,
// whose parts are separated by dots.
func ValidateInvitation(invitation *peering.Invitation) field.ErrorList {
	spec, path := &invitation.Spec, field.NewPath("spec")
	return slices.Concat(
		apivalidation.ValidateObjectMeta(&invitation.ObjectMeta, true, apivalidation.NameIsDNSLabel, field.NewPath("metadata")),
		machineRole(spec.Role, spec.Provider, invitation.Namespace, path),
		sha256Hex(spec.SecretHash, path.Child("secretHash")),
		between(spec.Uses, 1, maxInvitationUses, path.Child("uses")),
		between(spec.TTLSeconds, 1, 365*secondsPerDay, path.Child("ttlSeconds")),
		machineNamePrefix(spec.Role)(spec.NamePrefix, path.Child("namePrefix")),
		peerLimits(spec.Role, spec.Limits, path.Child("limits")),
	)
}

// ValidateInvitationUpdate checks a change to an invitation, or to its status.
func ValidateInvitationUpdate(invitation, old *peering.Invitation) field.ErrorList {
	status, path := &invitation.Status, field.NewPath("status")
	return slices.Concat(
		unchangedSpec(invitation.Spec, old.Spec, "make a new invitation"),
		between(status.Used, 0, old.Spec.Uses, path.Child("used")),
		each(status.Pending, int(old.Spec.Uses), path.Child("pending"), func(join peering.PendingJoin, path *field.Path) field.ErrorList {
			return slices.Concat(required(dnsSubdomain, join.Name, path.Child("name")), sha256Hex(join.KeyHash, path.Child("keyHash")))
		}),
	)
}

// machineRole checks the role of a machine that joins, and what depends on it.
func machineRole(role peering.CredentialRole, provider, namespace string, spec *field.Path) field.ErrorList {
	errs := oneOf(role, spec.Child("role"), peering.CredentialRolePeer, peering.CredentialRoleBalancer, peering.CredentialRoleReplica)
	if len(errs) > 0 {
		return errs
	}
	if role == peering.CredentialRoleBalancer {
		errs = required(dnsLabel, provider, spec.Child("provider"))
	} else if provider != "" {
		errs = append(errs, field.Forbidden(spec.Child("provider"), "only a balancer host has a provider"))
	}
	if role != peering.CredentialRolePeer && namespace != systemNamespace {
		errs = append(errs, field.Invalid(field.NewPath("metadata", "namespace"), namespace, "must be "+systemNamespace+" for the role "+string(role)))
	}
	return errs
}

// machineNamePrefix accepts a text that some valid name of this role starts with.
func machineNamePrefix(role peering.CredentialRole) textRule {
	limit, checkName := maxNameLength, validation.IsDNS1123Subdomain
	if role != peering.CredentialRolePeer {
		limit, checkName = maxLabelLength, validation.IsDNS1123Label
	}
	return newTextRule(limit, func(prefix string) []string {
		if len(checkName(prefix+"a")) == 0 {
			return nil
		}
		return checkName(prefix)
	})
}

func peerLimits(role peering.CredentialRole, limits peering.PeerLimits, path *field.Path) field.ErrorList {
	if role == peering.CredentialRoleReplica && (len(limits.Labels) > 0 || len(limits.CIDRs) > 0) {
		return field.ErrorList{field.Forbidden(path, "a replica gets the CAs, so no limit could hold it")}
	}
	return slices.Concat(
		limitLabels(limits.Labels, path.Child("labels")),
		each(limits.CIDRs, maxLimitItems, path.Child("cidrs"), sourceRange),
		between(limits.MaxWeight, 1, 256, path.Child("maxWeight")),
	)
}

func limitLabels(labels map[string]string, path *field.Path) field.ErrorList {
	if len(labels) > maxLimitItems {
		return field.ErrorList{field.TooMany(path, len(labels), maxLimitItems)}
	}
	errs := metavalidation.ValidateLabels(labels, path)
	for _, key := range []string{v1alpha1.LabelRole, v1alpha1.LabelProvider} {
		if _, ok := labels[key]; ok {
			errs = append(errs, field.Forbidden(path.Key(key), "only the server sets this label"))
		}
	}
	return errs
}

// sha256Hex never repeats the value, which may be a secret that was put there by mistake.
func sha256Hex(value string, path *field.Path) field.ErrorList {
	if len(value) != 64 || strings.Trim(value, "0123456789abcdef") != "" {
		return field.ErrorList{field.Invalid(path, field.OmitValueType{}, "must be a SHA-256, as 64 lower-case hexadecimal digits")}
	}
	return nil
}

func unchangedSpec[T any](spec, old T, instead string) field.ErrorList {
	if equality.Semantic.DeepEqual(spec, old) {
		return nil
	}
	return field.ErrorList{field.Forbidden(field.NewPath("spec"), "cannot be changed: "+instead)}
}
