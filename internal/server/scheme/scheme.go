// Package scheme has the types that the server encodes and decodes.
package scheme

import (
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/install"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var (
	// Scheme knows the peering API, in its served and internal versions.
	Scheme = newScheme()
	// Codecs are the serializers for Scheme.
	Codecs = serializer.NewCodecFactory(Scheme)
)

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	install.Install(scheme)
	// k8s.io/apiserver looks for options, Status and discovery types in the core group.
	core := schema.GroupVersion{Version: "v1"}
	metav1.AddToGroupVersion(scheme, core)
	scheme.AddUnversionedTypes(core,
		&metav1.Status{}, &metav1.APIVersions{}, &metav1.APIGroupList{}, &metav1.APIGroup{}, &metav1.APIResourceList{})
	return scheme
}

// WriteError responds with err as a Status, in the format that the client accepts, and returns the HTTP code.
func WriteError(w http.ResponseWriter, req *http.Request, err error) int {
	return responsewriters.ErrorNegotiated(err, Codecs, v1alpha1.SchemeGroupVersion, w, req)
}
