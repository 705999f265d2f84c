package main

import (
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	openapinamer "k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"github.com/peer-apiserver/peer-apiserver/pkg/generated/openapi"
)

const (
	group    = "example.peer-apiserver.io"
	resource = "greetings"
)

var (
	versions = []string{"v2", "v1"}
	scheme   = newScheme()
	codecs   = serializer.NewCodecFactory(scheme)
)

// Greeting is the example's resource. It is not stored: a get succeeds for any name. It is the same in both
// versions.
type Greeting struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	// From is the replica that answered.
	From string `json:"from"`
	// To is the name of the user, as that replica authenticated them.
	To string `json:"to"`
}

// DeepCopyObject makes Greeting a runtime.Object.
func (g *Greeting) DeepCopyObject() runtime.Object {
	out := *g
	g.DeepCopyInto(&out.ObjectMeta)
	return &out
}

// OpenAPIModelName names Greeting's schema.
func (Greeting) OpenAPIModelName() string { return "io.peer-apiserver.example.Greeting" }

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	for _, version := range versions {
		gv := schema.GroupVersion{Group: group, Version: version}
		scheme.AddKnownTypes(gv, &Greeting{})
		metav1.AddToGroupVersion(scheme, gv)
	}
	return scheme
}

func openAPIConfig() *common.OpenAPIV3Config {
	return genericapiserver.DefaultOpenAPIV3Config(func(ref common.ReferenceCallback) map[string]common.OpenAPIDefinition {
		definitions := openapi.GetOpenAPIDefinitions(ref) // For the types of apimachinery.
		definitions[Greeting{}.OpenAPIModelName()] = common.OpenAPIDefinition{Schema: *new(spec.Schema).Typed("object", "").
			SetProperty("from", *spec.StringProperty().WithDescription("The replica that answered.")).
			SetProperty("to", *spec.StringProperty().WithDescription("The user as that replica saw them.")),
		}
		return definitions
	}, openapinamer.NewDefinitionNamer(scheme))
}

func installAPI(server *genericapiserver.GenericAPIServer, replica string, served []string) error {
	info := genericapiserver.NewDefaultAPIGroupInfo(group, scheme, metav1.ParameterCodec, codecs)
	for _, version := range served {
		if !slices.Contains(versions, version) {
			return fmt.Errorf("--versions has %q; there are only %v", version, versions)
		}
		info.VersionedResourcesStorageMap[version] = map[string]rest.Storage{resource: greetings{replica}}
	}
	return server.InstallAPIGroup(&info)
}

type greetings struct{ replica string }

var (
	_ rest.Getter               = greetings{}
	_ rest.Scoper               = greetings{}
	_ rest.SingularNameProvider = greetings{}
)

func (greetings) New() runtime.Object     { return &Greeting{} }
func (greetings) Destroy()                {}
func (greetings) NamespaceScoped() bool   { return false }
func (greetings) GetSingularName() string { return "greeting" }

func (g greetings) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	user, _ := request.UserFrom(ctx)
	return &Greeting{ObjectMeta: metav1.ObjectMeta{Name: name}, From: g.replica, To: user.GetName()}, nil
}
