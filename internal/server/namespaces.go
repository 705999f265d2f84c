package server

import (
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
)

const namespacesPath = "/api/v1/namespaces/"

// serveNamespace says that every namespace exists, which is true of a standalone
// server. kubectl asks after each 404 outside "default", and would otherwise blame
// the namespace for an object that is missing.
func serveNamespace(w http.ResponseWriter, req *http.Request) {
	name := strings.TrimPrefix(req.URL.Path, namespacesPath)
	if req.Method != http.MethodGet || name == "" || strings.Contains(name, "/") {
		http.NotFound(w, req)
		return
	}
	responsewriters.WriteRawJSON(http.StatusOK, &corev1.Namespace{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Status:     corev1.NamespaceStatus{Phase: corev1.NamespaceActive},
	}, w)
}
