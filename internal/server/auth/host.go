package auth

import (
	"crypto/sha256"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/authenticatorfactory"
	"k8s.io/apiserver/pkg/authentication/group"
	"k8s.io/apiserver/pkg/authentication/request/headerrequest"
	"k8s.io/apiserver/pkg/authentication/request/x509"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/utils/clock"
)

// hostCertificateMemory is how long a certificate outlasts the host's trust in its
// CA. The library remembers a token for as long.
const hostCertificateMemory = 10 * time.Second

// Host gives the answers of the library's delegated authenticator, without
// verifying the same certificate for every request. frontProxy may be nil.
func Host(delegated authenticator.Request, frontProxy *authenticatorfactory.RequestHeaderConfig, clock clock.PassiveClock) authenticator.Request {
	h := &host{delegated: delegated, frontProxy: frontProxy, clients: remember(delegated, clock)}
	if frontProxy != nil {
		trusted := authenticator.RequestFunc(func(*http.Request) (*authenticator.Response, bool, error) {
			return &authenticator.Response{User: &user.DefaultInfo{}}, true, nil
		})
		h.proxies = remember(x509.NewDynamicCAVerifier(frontProxy.CAContentProvider.VerifyOptions, trusted, frontProxy.AllowedClientNames), clock)
		h.headers = group.NewAuthenticatedGroupAdder(headerrequest.NewDynamic(
			frontProxy.UsernameHeaders, frontProxy.UIDHeaders, frontProxy.GroupHeaders, frontProxy.ExtraHeaderPrefixes))
	}
	return h
}

type host struct {
	delegated, headers authenticator.Request
	frontProxy         *authenticatorfactory.RequestHeaderConfig
	clients, proxies   *remembered
}

// AuthenticateRequest keeps the library's order: the front proxy, a client's own certificate, the rest.
func (h *host) AuthenticateRequest(req *http.Request) (*authenticator.Response, bool, error) {
	if req.TLS == nil || len(req.TLS.PeerCertificates) == 0 {
		return h.delegated.AuthenticateRequest(req)
	}
	if h.namesUser(req) {
		if h.proxies.identify(req) != nil {
			return h.headers.AuthenticateRequest(req)
		}
	} else if info := h.clients.identify(req); info != nil {
		return &authenticator.Response{User: info}, true, nil
	}
	return h.delegated.AuthenticateRequest(req)
}

func (h *host) namesUser(req *http.Request) bool {
	return h.frontProxy != nil && slices.ContainsFunc(h.frontProxy.UsernameHeaders.Value(), func(name string) bool {
		return req.Header.Get(name) != ""
	})
}

// remembered keeps whom an authenticator has taken a chain of certificates for.
type remembered struct {
	inner authenticator.Request
	clock clock.PassiveClock
	users *cache.LRUExpireCache
}

func remember(inner authenticator.Request, clock clock.PassiveClock) *remembered {
	return &remembered{inner: inner, clock: clock, users: cache.NewLRUExpireCacheWithClock(rememberedCertificates, clock)}
}

// identify returns nil unless the certificates alone authenticate the request.
func (r *remembered) identify(req *http.Request) user.Info {
	hash := sha256.New()
	for _, cert := range req.TLS.PeerCertificates {
		hash.Write(cert.Raw)
	}
	key := [sha256.Size]byte(hash.Sum(nil))
	if info, ok := r.users.Get(key); ok {
		return info.(user.Info)
	}
	// With no headers, no token's user can be remembered for the certificate.
	bare := req.WithContext(req.Context())
	bare.Header = http.Header{}
	response, ok, err := r.inner.AuthenticateRequest(bare)
	if err != nil || !ok || response.User.GetName() == user.Anonymous {
		return nil
	}
	memory := hostCertificateMemory
	for _, cert := range req.TLS.PeerCertificates {
		memory = min(memory, cert.NotAfter.Sub(r.clock.Now()))
	}
	r.users.Add(key, response.User, memory)
	return response.User
}
