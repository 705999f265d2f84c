package validation

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// holderOfCertificate allows any line of text, as "peer-apiserver issue" does for all but peers.
var holderOfCertificate = newTextRule(maxNameLength, func(name string) []string {
	if !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return []string{"must be one line of UTF-8, with no control characters"}
	}
	return nil
})

// ValidateRevocation checks a new revocation.
func ValidateRevocation(revocation *peering.Revocation) field.ErrorList {
	spec, path := &revocation.Spec, field.NewPath("spec")
	errs := slices.Concat(
		apivalidation.ValidateObjectMeta(&revocation.ObjectMeta, false, apivalidation.NameIsDNSSubdomain, field.NewPath("metadata")),
		oneOf(spec.Role, path.Child("role"),
			peering.CredentialRolePeer, peering.CredentialRoleBalancer, peering.CredentialRoleReplica, peering.CredentialRoleAdmin, peering.CredentialRoleViewer),
	)
	if spec.Role == peering.CredentialRolePeer {
		return slices.Concat(errs, required(dnsLabel, spec.Namespace, path.Child("namespace")), required(dnsSubdomain, spec.Name, path.Child("name")))
	}
	if spec.Namespace != "" {
		errs = append(errs, field.Forbidden(path.Child("namespace"), "only a peer has a namespace"))
	}
	return append(errs, required(holderOfCertificate, spec.Name, path.Child("name"))...)
}

// ValidateRevocationUpdate checks a change to a revocation, or to its status.
func ValidateRevocationUpdate(revocation, old *peering.Revocation) field.ErrorList {
	return slices.Concat(
		unchangedSpec(revocation.Spec, old.Spec, "make a new revocation"),
		apivalidation.ValidateImmutableField(revocation.Status.RevocationTime, old.Status.RevocationTime, field.NewPath("status", "revocationTime")),
	)
}
