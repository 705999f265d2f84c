package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupName is the name of the API group.
const GroupName = "peering.peer-apiserver.io"

// SchemeGroupVersion is the group and version of the types in this package.
var SchemeGroupVersion = schema.GroupVersion{Group: GroupName, Version: "v1alpha1"}

var (
	// Generated files add to this builder, by this name.
	localSchemeBuilder = runtime.NewSchemeBuilder(addKnownTypes)

	// AddToScheme registers the types of this package, with their conversions and defaults.
	AddToScheme = localSchemeBuilder.AddToScheme
)

// Resource qualifies a resource name with the group.
func Resource(resource string) schema.GroupResource {
	return SchemeGroupVersion.WithResource(resource).GroupResource()
}

func addKnownTypes(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(SchemeGroupVersion,
		&PeerEndpoint{}, &PeerEndpointList{}, &PeerLease{},
		&LBBinding{}, &LBBindingList{}, &LBBindingBackends{},
		&LBProvider{}, &LBProviderList{},
		&Invitation{}, &InvitationList{}, &Credential{}, &CredentialList{}, &Revocation{}, &RevocationList{},
		&ServerReplica{}, &ServerReplicaList{},
	)
	metav1.AddToGroupVersion(scheme, SchemeGroupVersion)
	return RegisterDefaults(scheme)
}
