// Package coreapi serves as much of the core API group as kubectl needs from a standalone server:
// discovery, namespaces and Events.
package coreapi

import (
	"net/http"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/endpoints"
	"k8s.io/apiserver/pkg/endpoints/discovery"
	"k8s.io/apiserver/pkg/endpoints/discovery/aggregated"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
)

// coreResources is what a standalone server serves under /api/v1.
var coreResources = []metav1.APIResource{
	{Name: "events", SingularName: "event", ShortNames: []string{"ev"}, Namespaced: true, Version: "v1", Kind: "Event", Verbs: []string{"get", "list", "watch"}},
	{Name: "namespaces", SingularName: "namespace", ShortNames: []string{"ns"}, Version: "v1", Kind: "Namespace", Verbs: []string{"get"}},
}

// Install adds /api to a server. kubectl prints several objects as a v1 List,
// and can read one back only if discovery has v1.
func Install(server *genericapiserver.GenericAPIServer, config *genericapiserver.Config, events *EventStore) error {
	eventHandler, err := newEventHandler(events, config)
	if err != nil {
		return err
	}
	resources, err := endpoints.ConvertGroupVersionIntoToDiscovery(coreResources)
	if err != nil {
		return err
	}
	groups := server.AggregatedLegacyDiscoveryGroupManager
	groups.AddGroupVersion(corev1.GroupName, apidiscoveryv2.APIVersionDiscovery{
		Version: "v1", Resources: resources, Freshness: apidiscoveryv2.DiscoveryFreshnessCurrent,
	})
	versions := discovery.NewLegacyRootAPIHandler(config.DiscoveryAddresses, scheme.Codecs, "/api")
	lister := discovery.APIResourceListerFunc(func() []metav1.APIResource { return coreResources })

	mux := server.Handler.NonGoRestfulMux
	mux.Handle("/api", aggregated.WrapAggregatedDiscoveryToHandler(versions, groups, nil))
	mux.Handle("/api/v1", discovery.NewAPIVersionHandler(scheme.Codecs, corev1.SchemeGroupVersion, lister))
	mux.UnlistedHandlePrefix("/api/v1/", http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		switch info, _ := request.RequestInfoFrom(req.Context()); {
		case info.Resource == eventsResource.Resource:
			eventHandler.ServeHTTP(w, req)
		case info.Resource == "namespaces" && info.Subresource == "":
			serveNamespace(w, req, info.Name)
		default:
			http.NotFound(w, req)
		}
	}))
	return nil
}

// serveNamespace says that every namespace exists, which is true of a standalone
// server. After a 404 outside "default", kubectl gets the namespace, and would
// otherwise report that the namespace is missing and not the object.
func serveNamespace(w http.ResponseWriter, req *http.Request, name string) {
	switch {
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
