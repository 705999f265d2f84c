package coreapi

import (
	"context"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/managedfields"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/storage"
)

var (
	eventScheme = newEventScheme()
	eventCodecs = serializer.NewCodecFactory(eventScheme)
)

func newEventScheme() *runtime.Scheme {
	scheme, v1 := runtime.NewScheme(), corev1.SchemeGroupVersion
	scheme.AddKnownTypes(v1, newEvent(), newEventList())
	metav1.AddToGroupVersion(scheme, v1)
	utilruntime.Must(scheme.AddFieldLabelConversionFunc(v1.WithKind("Event"), func(label, value string) (string, string, error) {
		if !eventFields(&corev1.Event{}).Has(label) {
			return "", "", fmt.Errorf("events cannot be selected by the field %q", label)
		}
		return label, value, nil
	}))
	return scheme
}

// eventFields are those by which Kubernetes lets clients select Events.
func eventFields(event *corev1.Event) fields.Set {
	about := event.InvolvedObject
	return generic.AddObjectMetaFieldsSet(fields.Set{
		"involvedObject.apiVersion":      about.APIVersion,
		"involvedObject.fieldPath":       about.FieldPath,
		"involvedObject.kind":            about.Kind,
		"involvedObject.name":            about.Name,
		"involvedObject.namespace":       about.Namespace,
		"involvedObject.resourceVersion": about.ResourceVersion,
		"involvedObject.uid":             string(about.UID),
		"reason":                         event.Reason,
		"reportingComponent":             event.ReportingController,
		"source":                         event.Source.Component,
		"type":                           event.Type,
	}, &event.ObjectMeta, true)
}

// newEventHandler serves get, list and watch. Its routes are not in the server's own
// container, where they would need the OpenAPI definitions of the core group.
func newEventHandler(events *EventStore, config *genericapiserver.Config) (http.Handler, error) {
	group := endpoints.APIGroupVersion{
		Root: genericapiserver.DefaultLegacyAPIPrefix, GroupVersion: corev1.SchemeGroupVersion,
		Storage:    map[string]rest.Storage{eventsResource.Resource: newEventREST(events)},
		Serializer: eventCodecs, ParameterCodec: metav1.ParameterCodec, Namer: meta.NewAccessor(),
		Typer: eventScheme, Creater: eventScheme, Defaulter: eventScheme, Convertor: eventScheme, UnsafeConvertor: eventScheme, //nolint:misspell // k8s.io/apiserver spells the field so.
		TypeConverter:              managedfields.NewDeducedTypeConverter(),
		EquivalentResourceRegistry: runtime.NewEquivalentResourceRegistry(),
		MinRequestTimeout:          time.Duration(config.MinRequestTimeout) * time.Second,
	}
	handler := genericapiserver.NewAPIServerHandler("events", eventCodecs, func(h http.Handler) http.Handler { return h }, nil)
	_, _, err := group.InstallREST(handler.GoRestfulContainer)
	return handler, err
}

// eventREST offers only the reading methods of a registry.Store.
type eventREST struct {
	eventTable
	store *registry.Store
}

var (
	_ rest.Getter  = eventREST{}
	_ rest.Lister  = eventREST{}
	_ rest.Watcher = eventREST{}
)

func newEventREST(events *EventStore) eventREST {
	attributes := func(object runtime.Object) (labels.Set, fields.Set, error) {
		event := object.(*corev1.Event)
		return event.Labels, eventFields(event), nil
	}
	return eventREST{store: &registry.Store{
		NewFunc: newEvent, NewListFunc: newEventList, DefaultQualifiedResource: eventsResource,
		Storage:     registry.DryRunnableStorage{Storage: events.storage},
		KeyRootFunc: func(ctx context.Context) string { return registry.NamespaceKeyRootFunc(ctx, eventsPrefix) },
		KeyFunc: func(ctx context.Context, name string) (string, error) {
			return registry.NamespaceKeyFunc(ctx, eventsPrefix, name)
		},
		PredicateFunc: func(label labels.Selector, field fields.Selector) storage.SelectionPredicate {
			return storage.SelectionPredicate{Label: label, Field: field, GetAttrs: attributes}
		},
	}}
}

func (eventREST) New() runtime.Object     { return newEvent() }
func (eventREST) NewList() runtime.Object { return newEventList() }
func (eventREST) NamespaceScoped() bool   { return true }
func (eventREST) GetSingularName() string { return "event" }
func (eventREST) Destroy()                {}

func (r eventREST) Get(ctx context.Context, name string, options *metav1.GetOptions) (runtime.Object, error) {
	return r.store.Get(ctx, name, options)
}

func (r eventREST) List(ctx context.Context, options *metainternalversion.ListOptions) (runtime.Object, error) {
	return r.store.List(ctx, options)
}

func (r eventREST) Watch(ctx context.Context, options *metainternalversion.ListOptions) (watch.Interface, error) {
	return r.store.Watch(ctx, options)
}
