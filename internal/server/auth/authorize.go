package auth

import (
	"context"
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// adminsAndViewers allows admins everything, viewers to read, and everyone else nothing.
func adminsAndViewers(_ context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
	if inGroup(a.GetUser(), viewerGroup) {
		return verdict(viewerMay(a), "a viewer's certificate is good only to read peers, bindings, LBProviders, Credentials, Revocations, ServerReplicas, Events and /metrics")
	}
	return verdict(inGroup(a.GetUser(), adminGroup), "a standalone server admits only the certificates of admins, viewers, peers and joined balancer hosts")
}

// askHostCluster authorizes with SubjectAccessReviews, except for users in the privileged groups.
//
// Reviews are cached by object name, so heartbeats would cost the host cluster one
// review for each peer every few seconds. A grant that covers the namespace is
// therefore tried first: it is one cache entry for all the peers of a user.
func askHostCluster(host authorizer.UnconditionalAuthorizer, privileged []string) authorizer.AuthorizerFunc {
	review := limitAccessReviews(func(ctx context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		if a.GetSubresource() == "lease" {
			if decision, reason, err := host.Authorize(ctx, anyName{a}); decision == authorizer.DecisionAllow {
				return decision, reason, err
			}
		}
		return host.Authorize(ctx, a)
	})
	return func(ctx context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		if slices.ContainsFunc(privileged, func(group string) bool { return inGroup(a.GetUser(), group) }) {
			return authorizer.DecisionAllow, "", nil
		}
		return review(ctx, a)
	}
}

// asHeartbeat makes the opening of a lease stream need the right to send heartbeats. As the GET that
// it is, it would be open to anyone who may read.
type asHeartbeat struct{ authorizer.Attributes }

func (asHeartbeat) GetVerb() string        { return "create" }
func (asHeartbeat) IsReadOnly() bool       { return false }
func (asHeartbeat) GetSubresource() string { return "lease" }

type anyName struct{ authorizer.Attributes }

func (anyName) GetName() string { return "" }

func inGroup(info user.Info, group string) bool {
	return info != nil && slices.Contains(info.GetGroups(), group)
}

func verdict(allowed bool, whyNot string) (authorizer.Decision, string, error) {
	if allowed {
		return authorizer.DecisionAllow, "", nil
	}
	return authorizer.DecisionDeny, whyNot, nil
}

// readsDiscovery is for requests that are not for a resource.
func readsDiscovery(a authorizer.Attributes) bool {
	root, _, _ := strings.Cut(strings.TrimPrefix(a.GetPath(), "/"), "/")
	return a.GetVerb() == "get" && slices.Contains([]string{"api", "apis", "openapi", "version"}, root)
}

func (p *peerUser) authorize(a authorizer.Attributes) (authorizer.Decision, string, error) {
	if err := CheckJoinedName(p.Namespace, p.Peer.Name); err != nil && p.joined != nil {
		return verdict(false, err.Error())
	}
	return verdict(p.may(a), "a peer's certificate is good only to read, register and renew its own PeerEndpoint")
}

// may allows a peer to read discovery, and to read, write and renew its own PeerEndpoint.
func (p *peerUser) may(a authorizer.Attributes) bool {
	if !a.IsResourceRequest() {
		return readsDiscovery(a)
	}
	if a.GetAPIGroup() != peering.GroupName || a.GetResource() != "peerendpoints" || a.GetNamespace() != p.Namespace {
		return false
	}
	if a.GetVerb() == "create" && a.GetSubresource() == "" && a.GetName() == "" {
		return true // The name is in the body, where admission checks it.
	}
	if a.GetName() != p.Peer.Name {
		return false
	}
	switch a.GetSubresource() {
	case "":
		// A list or watch has a name only if its field selector fixes one.
		return slices.Contains([]string{"get", "list", "watch", "create", "update", "patch"}, a.GetVerb())
	case "lease":
		return a.GetVerb() == "get" || a.GetVerb() == "create"
	}
	return false
}
