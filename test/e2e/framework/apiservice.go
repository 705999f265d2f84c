//go:build e2e

package framework

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// These name the Service that peer-apiserver's self-issued serving certificate is valid for.
const (
	serviceNamespace = "peer-system"
	serviceName      = "peer-apiserver"
)

// APIService tells the host cluster where to find an API. The server at that address needs a certificate for
// peer-apiserver.peer-system.svc, signed by the CA in CAFile.
type APIService struct {
	GroupVersion schema.GroupVersion
	Address      string
	Port         int
	CAFile       string
}

// RegisterAPIService creates or changes an APIService, and waits until it is Available and appears in the host
// cluster's discovery.
func (k *KubeAPIServer) RegisterAPIService(t testing.TB, service APIService) {
	t.Helper()
	k.CreateNamespace(t, serviceNamespace)
	// An ExternalName needs no kube-proxy, and unlike an EndpointSlice it may be loopback.
	k.serverSideApply(t, "/api/v1/namespaces/"+serviceNamespace+"/services/"+serviceName, fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: %s}
spec: {type: ExternalName, externalName: %q}`, serviceName, service.Address))

	gv := service.GroupVersion
	name := gv.Version + "." + gv.Group
	k.serverSideApply(t, "/apis/apiregistration.k8s.io/v1/apiservices/"+name, fmt.Sprintf(`
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: %s}
spec:
  group: %s
  version: %s
  groupPriorityMinimum: 1000
  versionPriority: 15
  service: {namespace: %s, name: %s, port: %d}
  caBundle: %s`, name, gv.Group, gv.Version, serviceNamespace, serviceName, service.Port,
		base64.StdEncoding.EncodeToString(readFile(t, service.CAFile))))

	k.Await(t, "APIService "+name, func() error {
		// The host cluster answers 503 here until the APIService is Available.
		if _, err := k.Raw(t.Context(), "/apis/"+gv.String()); err != nil {
			status, _ := k.Raw(t.Context(), "/apis/apiregistration.k8s.io/v1/apiservices/"+name)
			return fmt.Errorf("%w; %s", err, status[max(0, strings.LastIndex(status, `"conditions"`)):])
		}
		_, lists, err := k.Kube.Discovery().ServerGroupsAndResources()
		for _, list := range lists {
			if list.GroupVersion == gv.String() && len(list.APIResources) > 0 {
				return nil
			}
		}
		return fmt.Errorf("%s is not in discovery: %w", gv, err)
	})
}

func (k *KubeAPIServer) serverSideApply(t testing.TB, path, manifest string) {
	t.Helper()
	Must(t, k.Kube.Discovery().RESTClient().Patch(types.ApplyPatchType).AbsPath(path).
		Param("fieldManager", "e2e").Body([]byte(manifest)).Do(t.Context()).Error())
}
