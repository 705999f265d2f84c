// Package auth decides who a caller is and what they may do. Configure has the whole chain.
//
// Peers and the server itself are recognised by the Go type of their user.Info, and never
// by name or group, since the host cluster can authenticate a user of any name.
package auth

import (
	"context"

	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/authentication/request/anonymous"
	"k8s.io/apiserver/pkg/authentication/request/union"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/apiserver/pkg/authorization/path"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/clock"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/peerproxy"
)

// Config is what the chain trusts and asks.
type Config struct {
	Certificates *Certificates
	// Replicas vouches for the users of requests that another replica has rerouted.
	Replicas *peerproxy.Proxy
	// HostCluster is the client for SubjectAccessReviews. It is nil when standalone.
	HostCluster kubernetes.Interface
	Options     *genericoptions.DelegatingAuthorizationOptions
}

// Configure installs authentication, authorization and admission in a server's config.
//
// Call it after server.Complete. Otherwise Complete would put k8s.io/apiserver's own check of the
// loopback token ahead of this chain, and IsServer would not recognise the user that it yields.
func Configure(server *genericapiserver.Config, config Config) error {
	standalone, authn, options := config.HostCluster == nil, &server.Authentication, config.Options

	// 1. Authentication. The first that recognises the caller wins.
	// Standalone, only a caller with no certificate of ours is anonymous.
	own, otherCallers := config.Certificates, anonymous.NewAuthenticator(nil)
	if !standalone {
		// The host cluster's front proxy, then its client certificates, its tokens, and anonymous.
		otherCallers = hostUsers(limitTokenReviews(authn.Authenticator), authn.RequestHeaderConfig, clock.RealClock{})
	}
	authn.Authenticator = union.New(loopback(server.LoopbackClientConfig.BearerToken), own.orElse(otherCallers, standalone))
	// Clients offer a certificate only if the handshake names its issuer.
	for _, role := range own.roles {
		ca, err := dynamiccertificates.NewStaticCAContent(string(role)+"-ca", own.cas[role].Cert)
		if err != nil {
			return err
		}
		if err := authn.ApplyClientCert(ca, server.SecureServing); err != nil {
			return err
		}
	}

	// 2. Authorization: the server itself, the open paths, peers, and then all others.
	// Only the last step asks the host cluster, so peers keep their leases while it is down.
	openPaths, others := options.AlwaysAllowPaths, authorizer.AuthorizerFunc(adminsAndViewers)
	if standalone {
		openPaths = append([]string{"/healthz/*", "/livez/*", "/readyz/*"}, openPaths...)
	} else {
		// This replaces k8s.io/apiserver's authorizer, whose client is fixed at 200 reviews
		// a second: too few for a fleet of peers that each have their own identity.
		reviews, err := authorizerfactory.DelegatingAuthorizerConfig{
			SubjectAccessReviewClient: config.HostCluster.AuthorizationV1(),
			AllowCacheTTL:             options.AllowCacheTTL,
			DenyCacheTTL:              options.DenyCacheTTL,
			WebhookRetryBackoff:       options.WebhookRetryBackoff,
		}.New()
		if err != nil {
			return err
		}
		others = askHostCluster(reviews, options.AlwaysAllowGroups)
	}
	open, err := path.NewAuthorizer(openPaths)
	if err != nil {
		return err
	}
	server.Authorization.Authorizer = authorizer.AuthorizerFunc(func(ctx context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		if a.GetResource() == "peerendpoints" && a.GetSubresource() == leasestream.Subresource {
			a = asHeartbeat{a}
		}
		if _, ok := a.GetUser().(*serverUser); ok {
			return authorizer.DecisionAllow, "", nil
		}
		if decision, reason, err := open.Authorize(ctx, a); decision == authorizer.DecisionAllow {
			return decision, reason, err
		}
		if peer, ok := a.GetUser().(*peerUser); ok {
			return peer.authorize(a)
		}
		return others(ctx, a)
	})

	// 3. Admission: what a peer's certificate allows it to write, then the host cluster's plugins.
	// In this order, a peer is not refused for a change that a webhook made.
	plugins := admission.NewChainHandler(peerAdmission{own.revocations})
	if !standalone {
		plugins = append(plugins, server.AdmissionControl)
	}
	server.AdmissionControl = plugins

	// This wraps steps 1 and 2. A request that another replica rerouted is authenticated as the
	// user that the replica names, instead of by step 1, and a replica may read discovery.
	return config.Replicas.ApplyTo(server)
}
