package peerproxy

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/union"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"
)

// userHeader carries the user from one replica to the next, as base64 of a UserInfo
// in protobuf. Separate headers would trim spaces and fold the case of extras' keys.
const userHeader = "X-Peer-Proxy-User"

// replicaUser is the user as whom a replica reads the discovery document of another.
var replicaUser = &user.DefaultInfo{Name: "system:peer-proxy", Groups: []string{user.AllAuthenticated}}

// reroutedUser is a user whom another replica has authenticated. The type marks the request as
// already rerouted, and unlike a header it cannot be set by a client.
type reroutedUser struct{ user.DefaultInfo }

func rerouted(ctx context.Context) bool {
	info, _ := request.UserFrom(ctx)
	_, ok := info.(*reroutedUser)
	return ok
}

// ApplyTo lets the server take requests from the other replicas. Call it once serving,
// authentication and authorization are configured. The server authorizes and audits a
// rerouted request like any other, and watches the certificate files while it serves.
func (p *Proxy) ApplyTo(config *genericapiserver.Config) error {
	clients := config.Authentication.Authenticator
	if config.SecureServing == nil || clients == nil || config.Authorization.Authorizer == nil {
		return errors.New("peerproxy: the server needs secure serving, an authenticator and an authorizer")
	}
	authorize, err := union.New(
		union.NamedAuthorizer{AuthorizerName: "peerproxy", Authorizer: authorizer.AuthorizerFunc(allowReplicaDiscovery)},
		union.NamedAuthorizer{AuthorizerName: "server", Authorizer: config.Authorization.Authorizer},
	)
	if err != nil {
		return err
	}
	config.Authorization.Authorizer = authorize
	config.Authentication.Authenticator = authenticator.RequestFunc(func(req *http.Request) (*authenticator.Response, bool, error) {
		if req.Header.Get(userHeader) == "" {
			return clients.AuthenticateRequest(req)
		}
		info, err := p.authenticate(req)
		if err != nil {
			return nil, false, fmt.Errorf("the header %s is only for replicas: %w", userHeader, err)
		}
		return &authenticator.Response{User: info}, true, nil
	})
	config.SecureServing.SNICerts = append(config.SecureServing.SNICerts, p.trust.pair)
	return config.Authentication.ApplyClientCert(p.trust.ca, config.SecureServing)
}

func allowReplicaDiscovery(_ context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
	if info, ok := a.GetUser().(*reroutedUser); ok && info.Name == replicaUser.Name && a.GetVerb() == "get" && a.GetPath() == "/apis" {
		return authorizer.DecisionAllow, "", nil
	}
	return authorizer.DecisionNoOpinion, "", nil
}

func (p *Proxy) authenticate(req *http.Request) (user.Info, error) {
	// Require the SNI name that only replicas send. The certificate is not enough: the host
	// cluster's aggregator might have been given the same one, and it passes its clients' headers
	// on.
	if req.TLS == nil || req.TLS.ServerName != serverName {
		return nil, errors.New("the connection was not made by a replica")
	}
	if err := p.trust.current.Load().verify(req.TLS.PeerCertificates); err != nil {
		return nil, err
	}
	return decodeUser(req.Header.Get(userHeader))
}

func encodeUser(info user.Info) string {
	wire := authenticationv1.UserInfo{
		Username: info.GetName(), UID: info.GetUID(), Groups: info.GetGroups(),
		Extra: map[string]authenticationv1.ExtraValue{},
	}
	for key, values := range info.GetExtra() {
		wire.Extra[key] = values
	}
	data, _ := wire.Marshal() // Strings always marshal.
	return base64.StdEncoding.EncodeToString(data)
}

func decodeUser(header string) (*reroutedUser, error) {
	data, err := base64.StdEncoding.DecodeString(header)
	if err != nil {
		return nil, err
	}
	var wire authenticationv1.UserInfo
	if err := wire.Unmarshal(data); err != nil {
		return nil, err
	}
	info := &reroutedUser{user.DefaultInfo{Name: wire.Username, UID: wire.UID, Groups: wire.Groups}}
	if len(wire.Extra) > 0 {
		info.Extra = map[string][]string{}
	}
	for key, values := range wire.Extra {
		info.Extra[key] = values
	}
	return info, nil
}
