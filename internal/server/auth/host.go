package auth

import (
	"errors"
	"net/http"
	"slices"
	"time"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/authenticatorfactory"
	"k8s.io/apiserver/pkg/authentication/group"
	"k8s.io/apiserver/pkg/authentication/request/headerrequest"
	"k8s.io/apiserver/pkg/authentication/request/x509"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/utils/clock"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// hostCertificateTTL is how long a certificate is still accepted after the host cluster
// has stopped trusting its CA. k8s.io/apiserver caches a token for as long.
const hostCertificateTTL = 10 * time.Second

// hostUsers authenticates the host cluster's users exactly as k8s.io/apiserver's delegated
// authenticator does, but without verifying the same certificate for every request. frontProxy may be nil.
func hostUsers(delegated authenticator.Request, frontProxy *authenticatorfactory.RequestHeaderConfig, clock clock.PassiveClock) authenticator.Request {
	h := &host{delegated: delegated, frontProxy: frontProxy, clients: cacheByCertificate(delegated, clock)}
	if frontProxy != nil {
		trusted := authenticator.RequestFunc(func(*http.Request) (*authenticator.Response, bool, error) {
			return &authenticator.Response{User: &user.DefaultInfo{}}, true, nil
		})
		h.proxies = cacheByCertificate(x509.NewDynamicCAVerifier(frontProxy.CAContentProvider.VerifyOptions, trusted, frontProxy.AllowedClientNames), clock)
		h.headers = group.NewAuthenticatedGroupAdder(headerrequest.NewDynamic(
			frontProxy.UsernameHeaders, frontProxy.UIDHeaders, frontProxy.GroupHeaders, frontProxy.ExtraHeaderPrefixes))
	}
	return h
}

type host struct {
	delegated, headers authenticator.Request
	frontProxy         *authenticatorfactory.RequestHeaderConfig
	clients, proxies   func(*http.Request) user.Info
}

// AuthenticateRequest keeps k8s.io/apiserver's order: the front proxy, a client's own certificate, then tokens and anonymous.
func (h *host) AuthenticateRequest(req *http.Request) (*authenticator.Response, bool, error) {
	if req.TLS == nil || len(req.TLS.PeerCertificates) == 0 {
		return h.delegated.AuthenticateRequest(req)
	}
	if h.hasUserHeader(req) {
		if h.proxies(req) != nil {
			return h.headers.AuthenticateRequest(req)
		}
	} else if info := h.clients(req); info != nil {
		return &authenticator.Response{User: info}, true, nil
	}
	return h.delegated.AuthenticateRequest(req)
}

func (h *host) hasUserHeader(req *http.Request) bool {
	return h.frontProxy != nil && slices.ContainsFunc(h.frontProxy.UsernameHeaders.Value(), func(name string) bool {
		return req.Header.Get(name) != ""
	})
}

var errNoCertificateUser = errors.New("the certificate names no user")

// cacheByCertificate caches the user that inner finds for a chain of certificates. The function
// that it returns gives nil unless the certificates alone authenticate the request.
func cacheByCertificate(inner authenticator.Request, clock clock.PassiveClock) func(*http.Request) user.Info {
	verified := pki.NewVerifiedCache[user.Info](hostCertificateTTL, clock)
	return func(req *http.Request) user.Info {
		info, _ := verified.Verify(req.TLS.PeerCertificates, func() (user.Info, error) {
			// Drop the headers, or a token's user could be cached for the certificate.
			bare := req.WithContext(req.Context())
			bare.Header = http.Header{}
			response, ok, err := inner.AuthenticateRequest(bare)
			if err != nil || !ok || response.User.GetName() == user.Anonymous {
				return nil, errNoCertificateUser
			}
			return response.User, nil
		})
		return info
	}
}
