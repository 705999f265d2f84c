// +k8s:deepcopy-gen=package
// +k8s:protobuf-gen=package
// +k8s:openapi-gen=true
// +k8s:openapi-model-package=com.github.peer-apiserver.peer-apiserver.pkg.apis.peering.v1alpha1
// +k8s:conversion-gen=github.com/peer-apiserver/peer-apiserver/pkg/apis/peering
// +k8s:defaulter-gen=TypeMeta
// +groupName=peering.peer-apiserver.io

// Package v1alpha1 has the wire types of the peering.peer-apiserver.io API.
package v1alpha1
