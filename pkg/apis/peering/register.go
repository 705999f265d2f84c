package peering

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupName is the name of the API group.
const GroupName = "peering.peer-apiserver.io"

// SchemeGroupVersion is the group and version of the internal types.
var SchemeGroupVersion = schema.GroupVersion{Group: GroupName, Version: runtime.APIVersionInternal}

// Kind qualifies a kind with the group.
func Kind(kind string) schema.GroupKind {
	return SchemeGroupVersion.WithKind(kind).GroupKind()
}

// Resource qualifies a resource name with the group.
func Resource(resource string) schema.GroupResource {
	return SchemeGroupVersion.WithResource(resource).GroupResource()
}

// AddToScheme registers the internal types.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(SchemeGroupVersion,
		&PeerEndpoint{}, &PeerEndpointList{}, &PeerLease{},
		&LBBinding{}, &LBBindingList{}, &LBBindingBackends{},
		&LBProvider{}, &LBProviderList{},
		&Invitation{}, &InvitationList{}, &Credential{}, &CredentialList{}, &Revocation{}, &RevocationList{},
		&ServerReplica{}, &ServerReplicaList{},
	)
	return nil
}
