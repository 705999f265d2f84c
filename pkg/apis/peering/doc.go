// +k8s:deepcopy-gen=package
// +groupName=peering.peer-apiserver.io

// Package peering has the server's internal form of the API. Clients use
// package v1alpha1, where every field is documented.
package peering
