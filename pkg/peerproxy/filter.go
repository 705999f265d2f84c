package peerproxy

import (
	"errors"
	"fmt"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// WrapHandler routes requests between local, which is the server's own API, and the
// other replicas. It must run after authentication and authorization, so wrap the
// handler that BuildHandlerChainFunc is given, and build the chain around the result.
func (p *Proxy) WrapHandler(local http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		info, hasInfo := request.RequestInfoFrom(req.Context())
		_, hasUser := request.UserFrom(req.Context())
		switch {
		case !hasInfo || !hasUser:
			responsewriters.InternalError(w, req, errors.New("peerproxy: WrapHandler must be inside the server's handler chain"))
		case info.IsResourceRequest && info.APIGroup != "":
			gvr := schema.GroupVersionResource{Group: info.APIGroup, Version: info.APIVersion, Resource: info.Resource}
			p.serveResource(w, req, gvr, local)
		case !info.IsResourceRequest && req.Method == http.MethodGet && !rerouted(req.Context()):
			p.serveDocument(w, req, local)
		default:
			local.ServeHTTP(w, req)
		}
	})
}

func (p *Proxy) serveResource(w http.ResponseWriter, req *http.Request, gvr schema.GroupVersionResource, local http.Handler) {
	if p.local.has(gvr) {
		local.ServeHTTP(w, req)
		return
	}
	if rerouted(req.Context()) {
		// Never reroute twice. The sender's PeerEndpoint for this address is stale, probably from
		// before a restart with another version. On 421 it tries another replica.
		w.WriteHeader(http.StatusMisdirectedRequest)
		return
	}
	routes, err := p.routesFor(req.Context(), func(r *routes) bool { return r.remoteOnly.has(gvr) })
	switch {
	case err != nil:
		p.unavailable(w, req, reasonLookup, err)
	case routes.remoteOnly.has(gvr):
		p.forward(w, req, fmt.Sprintf("%s in %s", gvr.Resource, gvr.GroupVersion()),
			routes.candidates(func(s resourceSet) bool { return s.has(gvr) }))
	default:
		local.ServeHTTP(w, req)
	}
}

// unavailable responds 503 with Retry-After, which tells the client that nothing was done.
func (p *Proxy) unavailable(w http.ResponseWriter, req *http.Request, reason string, cause error) {
	p.metrics.errors.WithLabelValues(reason).Inc()
	err := apierrors.NewServiceUnavailable(cause.Error())
	err.ErrStatus.Details = &metav1.StatusDetails{RetryAfterSeconds: 1}
	writeError(w, req, err)
}

func writeError(w http.ResponseWriter, req *http.Request, err error) {
	responsewriters.ErrorNegotiated(err, codecs, unversioned, w, req)
}
