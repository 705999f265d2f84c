package validation

import (
	"slices"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// ValidateCredential checks a new or changed credential.
func ValidateCredential(credential *peering.Credential) field.ErrorList {
	spec, path := &credential.Spec, field.NewPath("spec")
	checkName := apivalidation.NameIsDNSSubdomain
	if spec.Role == peering.CredentialRoleBalancer {
		checkName = apivalidation.NameIsDNSLabel
	}
	return slices.Concat(
		apivalidation.ValidateObjectMeta(&credential.ObjectMeta, true, checkName, field.NewPath("metadata")),
		machineRole(spec.Role, spec.Provider, credential.Namespace, path),
		sha256Hex(spec.KeyHash, path.Child("keyHash")),
		peerLimits(spec.Role, spec.Limits, path.Child("limits")),
		dnsLabel(spec.Invitation, path.Child("invitation")),
		requiredMicroTime(&spec.InviteTime, path.Child("inviteTime")),
		requiredMicroTime(&spec.JoinTime, path.Child("joinTime")),
	)
}

func requiredMicroTime(value *metav1.MicroTime, path *field.Path) field.ErrorList {
	if value.IsZero() {
		return field.ErrorList{field.Required(path, "")}
	}
	return nil
}
