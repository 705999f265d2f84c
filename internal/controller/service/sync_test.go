package service

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/cloud-provider/service/helpers"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const class = "example.com/peer"

func healthyService() *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "web", UID: "1", Finalizers: []string{helpers.LoadBalancerCleanupFinalizer}},
		Spec: corev1.ServiceSpec{
			Type: corev1.ServiceTypeLoadBalancer, LoadBalancerClass: new(class),
			Ports: []corev1.ServicePort{{Protocol: corev1.ProtocolTCP, Port: 80, NodePort: 30080}},
		},
	}
}

func bindingFor(t *testing.T, service *corev1.Service) *v1alpha1.LBBinding {
	t.Helper()
	spec, err := specFor(service)
	if err != nil {
		t.Fatal(err)
	}
	return newBinding(service, spec)
}

func TestDecide(t *testing.T) {
	type world struct {
		scope
		service *corev1.Service
		binding *v1alpha1.LBBinding
		handled bool
	}
	now := new(metav1.Now())
	unclassed := func(w *world) { w.service.Spec.LoadBalancerClass, w.binding = nil, nil }
	clusterIP := func(w *world) {
		w.service.Spec.Type, w.service.Spec.LoadBalancerClass = corev1.ServiceTypeClusterIP, nil
	}
	onLBProvider := func(w *world) {
		w.scope, w.binding.Spec.Provider = scope{byClass: map[string]string{class: "edge"}, objects: sets.New("edge")}, "edge"
	}
	for name, test := range map[string]struct {
		edit func(*world)
		want step
	}{
		"settled":                  {func(*world) {}, stepEnsure},
		"new":                      {func(w *world) { w.binding = nil }, stepEnsure},
		"unclassed":                {unclassed, stepNothing},
		"unclassed, and asked for": {func(w *world) { unclassed(w); w.unclassed = true }, stepEnsure},
		"of another class":         {func(w *world) { w.class, w.unclassed, w.binding = "other", true, nil }, stepNothing},
		"of another class, and names our provider": {func(w *world) {
			onLBProvider(w)
			w.binding, w.service.Spec.LoadBalancerClass, w.service.Annotations = nil, new("other"), map[string]string{v1alpha1.AnnotationProvider: "edge"}
		}, stepNothing},
		"unclassed, and names our provider": {func(w *world) {
			onLBProvider(w)
			unclassed(w)
			w.service.Annotations = map[string]string{v1alpha1.AnnotationProvider: "edge"}
		}, stepNothing},
		"deleting":                             {func(w *world) { w.service.DeletionTimestamp = now }, stepRemove},
		"gone":                                 {func(w *world) { w.service = nil }, stepRemove},
		"a new UID":                            {func(w *world) { w.service.UID = "2" }, stepRemove},
		"a new type":                           {clusterIP, stepRemove},
		"back under another class":             {func(w *world) { w.service.Spec.LoadBalancerClass = new("other") }, stepRemove},
		"binding deleted":                      {func(w *world) { w.binding.DeletionTimestamp = now }, stepRemove},
		"the server's class changed":           {func(w *world) { w.class = "other" }, stepHandOver},
		"deleted before it had a binding":      {func(w *world) { w.service.DeletionTimestamp, w.binding = now, nil }, stepCleanUpWithoutBinding},
		"type changed before it had a binding": {func(w *world) { clusterIP(w); w.binding, w.handled = nil, true }, stepCleanUpWithoutBinding},
		"type changed, never handled here":     {func(w *world) { clusterIP(w); w.binding = nil }, stepNothing},
		"new, of an LBProvider's class":        {func(w *world) { onLBProvider(w); w.binding = nil }, stepEnsure},
		"its class moved":                      {func(w *world) { onLBProvider(w); w.byClass[class] = "other" }, stepEnsure},
		"its class removed":                    {func(w *world) { onLBProvider(w); w.byClass = nil }, stepEnsure},
		"new, of a removed class":              {func(w *world) { onLBProvider(w); w.byClass, w.binding = nil, nil }, stepNothing},
		"deleting, of a removed class":         {func(w *world) { onLBProvider(w); w.byClass, w.service.DeletionTimestamp = nil, now }, stepRemove},
		"unclassed, and no longer asked for": {func(w *world) {
			onLBProvider(w)
			w.service.Spec.LoadBalancerClass, w.binding.Annotations[classAnnotation] = nil, ""
		}, stepHandOver},
		"a user's binding": {func(w *world) { w.service, w.binding.Spec.Service = nil, nil }, stepNothing},
	} {
		w := &world{scope: scope{class: class}, service: healthyService(), binding: bindingFor(t, healthyService())}
		test.edit(w)
		if got := w.decide(w.service, w.binding, w.handled); got != test.want {
			t.Errorf("%s: got step %d, want %d", name, got, test.want)
		}
	}
}
