package peerproxy

import (
	"net/http"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/util/responsewriter"
	"k8s.io/kube-openapi/pkg/handler3"
)

const openAPIRoot = "/openapi/v3"

// serveOpenAPIIndex adds the other replicas' documents to the index. Their URLs have no hash,
// because with one a client would cache for ever whichever replica's version it got.
func serveOpenAPIIndex(w http.ResponseWriter, req *http.Request, routes *routes, local http.Handler) {
	index := handler3.OpenAPIV3Discovery{Paths: map[string]handler3.OpenAPIV3DiscoveryGroupVersion{}}
	if err := readLocal(local, req, openAPIRoot, runtime.ContentTypeJSON, &index); err != nil {
		writeError(w, req, err)
		return
	}
	for gv := range routes.remoteOnly {
		for _, path := range []string{"apis/" + gv.Group, "apis/" + gv.String()} {
			index.Paths[path] = handler3.OpenAPIV3DiscoveryGroupVersion{ServerRelativeURL: openAPIRoot + "/" + path}
		}
	}
	responsewriters.WriteRawJSON(http.StatusOK, index, w)
}

// serveOpenAPI serves a group's or version's document from a replica that serves the most resources
// in it.
func (p *Proxy) serveOpenAPI(w http.ResponseWriter, req *http.Request, in scope, routes *routes, local http.Handler) {
	own := p.local.count(in)
	most := own
	for _, replica := range routes.live {
		most = max(most, replica.serves.count(in))
	}
	// A replica redirects a request that has another replica's hash, and the host cluster's
	// aggregator does not pass redirects on. So drop the hash where it would cause one.
	unhashed := req.Clone(req.Context())
	unhashed.URL.RawQuery = ""
	switch {
	case most > own || own == 0 && routes.remoteOnly.count(in) > 0:
		p.forward(w, unhashed, req.URL.Path, routes.candidates(func(s resourceSet) bool { return most > 0 && s.count(in) == most }))
	case req.URL.RawQuery != "" && redirects(local, req):
		local.ServeHTTP(w, unhashed)
	default:
		local.ServeHTTP(w, req)
	}
}

func redirects(handler http.Handler, req *http.Request) bool {
	head := req.Clone(req.Context())
	head.Method = http.MethodHead
	response := responsewriter.NewInMemoryResponseWriter()
	handler.ServeHTTP(response, head)
	return response.RespCode() == http.StatusMovedPermanently
}
