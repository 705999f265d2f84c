package peerproxy

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/apiserver/pkg/endpoints/discovery/aggregated"
	"k8s.io/apiserver/pkg/endpoints/handlers/negotiation"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/util/responsewriter"
	"k8s.io/client-go/discovery"
)

var (
	unversioned = schema.GroupVersion{Version: "v1"}
	codecs      = newCodecs()
)

func newCodecs() serializer.CodecFactory {
	scheme := runtime.NewScheme()
	utilruntime.Must(apidiscoveryv2.AddToScheme(scheme))
	scheme.AddUnversionedTypes(unversioned, &metav1.Status{}, &metav1.APIGroupList{}, &metav1.APIGroup{}, &metav1.APIResourceList{})
	return serializer.NewCodecFactory(scheme)
}

// parseDocumentPath recognises /apis[/GROUP[/VERSION]], and the same below /openapi/v3.
func parseDocumentPath(path string) (in scope, openAPI, ok bool) {
	path = strings.TrimSuffix(path, "/")
	if path == openAPIRoot {
		return scope{}, true, true
	}
	path, openAPI = strings.CutPrefix(path, openAPIRoot)
	if path == "/apis" {
		return scope{}, false, !openAPI
	}
	path, ok = strings.CutPrefix(path, "/apis/")
	in.Group, in.Version, _ = strings.Cut(path, "/")
	return in, openAPI, ok && in.Group != "" && !strings.Contains(in.Version, "/")
}

// serveDocument serves discovery and OpenAPI. A document to which no other replica adds anything is
// passed to local.
func (p *Proxy) serveDocument(w http.ResponseWriter, req *http.Request, local http.Handler) {
	in, openAPI, ok := parseDocumentPath(req.URL.Path)
	if !ok {
		local.ServeHTTP(w, req)
		return
	}
	routes, err := p.routesFor(req.Context(), func(r *routes) bool { return p.local.count(in)+r.remoteOnly.count(in) > 0 })
	switch {
	case err != nil:
		p.unavailable(w, req, reasonLookup, err)
	case openAPI && in != scope{}:
		p.serveOpenAPI(w, req, in, routes, local)
	case routes.remoteOnly.count(in) == 0:
		local.ServeHTTP(w, req)
	case openAPI:
		serveOpenAPIIndex(w, req, routes, local)
	default:
		p.serveDiscovery(w, req, in, routes, local)
	}
}

func (p *Proxy) serveDiscovery(w http.ResponseWriter, req *http.Request, in scope, routes *routes, local http.Handler) {
	var list apidiscoveryv2.APIGroupDiscoveryList
	if err := readLocal(local, req, "/apis", discovery.AcceptV2, &list); err != nil {
		writeError(w, req, err)
		return
	}
	p.readReplicas(req.Context(), routes)
	merge(&list, p.catalog.describe(routes.remoteOnly))

	media, _ := negotiation.NegotiateMediaTypeOptions(req.Header.Get("Accept"), codecs.SupportedMediaTypes(), aggregated.DiscoveryEndpointRestrictions)
	if in == (scope{}) && media.Convert != nil {
		data, _ := json.Marshal(list) // It came from JSON.
		aggregated.ServeHTTPWithETag(&list, fmt.Sprintf("%X", sha256.Sum256(data)), apidiscoveryv2.SchemeGroupVersion, codecs, w, req)
		return
	}
	document := legacyDocument(list, in)
	if document == nil {
		p.unavailable(w, req, reasonNoReplica, fmt.Errorf("only other replicas serve %s, and none of them has answered", req.URL.Path))
		return
	}
	responsewriters.WriteObjectNegotiated(codecs, negotiation.DefaultEndpointRestrictions, unversioned, w, req, http.StatusOK, document, false)
}

// legacyDocument builds an unaggregated discovery document from list. It returns nil if list has
// nothing in the scope.
func legacyDocument(list apidiscoveryv2.APIGroupDiscoveryList, in scope) runtime.Object {
	groups, resources, _ := discovery.SplitGroupsAndResources(list)
	if in.Group == "" {
		return groups
	}
	if found, ok := resources[schema.GroupVersion(in)]; ok {
		return found
	}
	if i := slices.IndexFunc(groups.Groups, func(g metav1.APIGroup) bool { return g.Name == in.Group }); i >= 0 && in.Version == "" {
		return &groups.Groups[i]
	}
	return nil
}

// merge adds resources to list, in an order that does not depend on who served them.
func merge(list *apidiscoveryv2.APIGroupDiscoveryList, resources descriptions) {
	byName := func(a, b schema.GroupVersionResource) int { return cmp.Compare(a.String(), b.String()) }
	for _, gvr := range slices.SortedFunc(maps.Keys(resources), byName) {
		g := slices.IndexFunc(list.Items, func(g apidiscoveryv2.APIGroupDiscovery) bool { return g.Name == gvr.Group })
		if g < 0 {
			g, list.Items = len(list.Items), append(list.Items, apidiscoveryv2.APIGroupDiscovery{ObjectMeta: metav1.ObjectMeta{Name: gvr.Group}})
		}
		group := &list.Items[g]
		isVersion := func(v apidiscoveryv2.APIVersionDiscovery) bool { return v.Version == gvr.Version }
		if !slices.ContainsFunc(group.Versions, isVersion) {
			group.Versions = append(group.Versions, apidiscoveryv2.APIVersionDiscovery{Version: gvr.Version, Freshness: apidiscoveryv2.DiscoveryFreshnessCurrent})
			// Clients take the first version as the preferred one.
			slices.SortFunc(group.Versions, func(a, b apidiscoveryv2.APIVersionDiscovery) int {
				return version.CompareKubeAwareVersionStrings(b.Version, a.Version)
			})
		}
		v := &group.Versions[slices.IndexFunc(group.Versions, isVersion)]
		v.Resources = append(v.Resources, resources[gvr])
		slices.SortFunc(v.Resources, func(a, b apidiscoveryv2.APIResourceDiscovery) int { return cmp.Compare(a.Resource, b.Resource) })
	}
}

// readLocal gets a JSON document from this replica's own API.
func readLocal[T any](local http.Handler, original *http.Request, path, accept string, document *T) error {
	req := original.Clone(original.Context())
	req.URL.Path, req.URL.RawPath, req.URL.RawQuery = path, "", ""
	req.Header = http.Header{"Accept": {accept}}
	response := responsewriter.NewInMemoryResponseWriter()
	local.ServeHTTP(response, req)
	if response.RespCode() != http.StatusOK {
		return fmt.Errorf("this replica's own %s has status %d", path, response.RespCode())
	}
	return json.Unmarshal(response.Data(), document)
}
