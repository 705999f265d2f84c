package auth

import (
	"slices"

	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

type apiResource struct{ group, resource, subresource string }

// viewable is a list, so that a resource that is added later is hidden from viewers until it is named here.
var viewable = []apiResource{
	{peering.GroupName, "peerendpoints", ""},
	{peering.GroupName, "peerendpoints", "status"},
	{peering.GroupName, "peerendpoints", "lease"},
	{peering.GroupName, "lbbindings", ""},
	{peering.GroupName, "lbbindings", "status"},
	{peering.GroupName, "lbbindings", "backends"},
	{peering.GroupName, "lbbindings", "targets"},
	{peering.GroupName, "lbproviders", ""},
	{peering.GroupName, "lbproviders", "status"},
	// Invitations are left out: each has the hash of a secret, and a hand-made secret may be guessable.
	{peering.GroupName, "credentials", ""},
	{peering.GroupName, "revocations", ""},
	{peering.GroupName, "revocations", "status"},
	{peering.GroupName, "serverreplicas", ""},
	{"", "events", ""},
	// kubectl gets the namespace of an object that it does not find.
	{"", "namespaces", ""},
}

// viewerMay allows reading the viewable resources, discovery and /metrics.
func viewerMay(a authorizer.Attributes) bool {
	if !a.IsResourceRequest() {
		return readsDiscovery(a) || a.GetVerb() == "get" && a.GetPath() == "/metrics"
	}
	return a.IsReadOnly() && slices.Contains(viewable, apiResource{a.GetAPIGroup(), a.GetResource(), a.GetSubresource()})
}
