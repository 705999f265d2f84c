// Package coreapi serves as much of the core API group as kubectl needs from a standalone server.
package coreapi

import (
	"net/http"
	"strings"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/endpoints"
	"k8s.io/apiserver/pkg/endpoints/discovery"
	"k8s.io/apiserver/pkg/endpoints/discovery/aggregated"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
)

const namespacesPath = "/api/v1/namespaces"

// coreResources is what a standalone server serves under /api/v1. Clients treat an empty list as failed discovery.
var coreResources = []metav1.APIResource{
	{Name: "namespaces", SingularName: "namespace", ShortNames: []string{"ns"}, Version: "v1", Kind: "Namespace", Verbs: []string{"get"}},
}

// Install adds /api to a server. kubectl prints several objects as a v1 List,
// and can read one back only if discovery has v1.
func Install(server *genericapiserver.GenericAPIServer, addresses discovery.Addresses) error {
	resources, err := endpoints.ConvertGroupVersionIntoToDiscovery(coreResources)
	if err != nil {
		return err
	}
	groups := server.AggregatedLegacyDiscoveryGroupManager
	groups.AddGroupVersion(corev1.GroupName, apidiscoveryv2.APIVersionDiscovery{
		Version: "v1", Resources: resources, Freshness: apidiscoveryv2.DiscoveryFreshnessCurrent,
	})
	versions := discovery.NewLegacyRootAPIHandler(addresses, scheme.Codecs, "/api")
	lister := discovery.APIResourceListerFunc(func() []metav1.APIResource { return coreResources })

	mux := server.Handler.NonGoRestfulMux
	mux.Handle("/api", aggregated.WrapAggregatedDiscoveryToHandler(versions, groups, nil))
	mux.Handle("/api/v1", discovery.NewAPIVersionHandler(scheme.Codecs, corev1.SchemeGroupVersion, lister))
	mux.UnlistedHandleFunc(namespacesPath, serveNamespace)
	mux.UnlistedHandlePrefix(namespacesPath+"/", http.HandlerFunc(serveNamespace))
	return nil
}

// serveNamespace says that every namespace exists, which is true of a standalone
// server. After a 404 outside "default", kubectl gets the namespace, and would
// otherwise report that the namespace is missing and not the object.
func serveNamespace(w http.ResponseWriter, req *http.Request) {
	name := strings.Trim(strings.TrimPrefix(req.URL.Path, namespacesPath), "/")
	switch {
	case strings.Contains(name, "/"):
		http.NotFound(w, req)
	case req.Method != http.MethodGet || name == "":
		err := apierrors.NewMethodNotSupported(corev1.Resource("namespaces"), req.Method)
		err.ErrStatus.Message = "a standalone server has every namespace already, and cannot list, create, change or delete them"
		responsewriters.ErrorNegotiated(err, scheme.Codecs, corev1.SchemeGroupVersion, w, req)
	default:
		responsewriters.WriteRawJSON(http.StatusOK, &corev1.Namespace{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"},
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status:     corev1.NamespaceStatus{Phase: corev1.NamespaceActive},
		}, w)
	}
}
