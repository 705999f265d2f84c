package service

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// labelBalancer is set to the balancer's ID, and is the only mark of ownership. With an
	// owner reference, the host cluster's garbage collector would delete a balancer whose
	// deletionPolicy is Retain.
	labelBalancer = v1alpha1.GroupName + "/balancer-id"
	// annotationBinding is set to the binding's name, which may be too long for a label.
	annotationBinding = v1alpha1.GroupName + "/binding"

	fieldManager = "peer-apiserver"
)

var (
	createOptions = metav1.CreateOptions{FieldManager: fieldManager}
	updateOptions = metav1.UpdateOptions{FieldManager: fieldManager}

	errNameTaken = errors.New("the name belongs to another object")
)

func ownedBy(ref provider.Ref) metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: labelBalancer + "=" + ref.ID}
}

func ownedMeta(ref provider.Ref, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace:   ref.Namespace,
		Name:        name,
		Labels:      map[string]string{labelBalancer: ref.ID},
		Annotations: map[string]string{annotationBinding: ref.Name},
	}
}

func refOf(object metav1.Object) (provider.Ref, bool) {
	ref := provider.Ref{
		ID:        object.GetLabels()[labelBalancer],
		Namespace: object.GetNamespace(),
		Name:      object.GetAnnotations()[annotationBinding],
	}
	return ref, ref.ID != "" && ref.Name != ""
}

func findByName[T any, P interface {
	*T
	GetName() string
}](items []T, name string) P {
	for i := range items {
		if item := P(&items[i]); item.GetName() == name {
			return item
		}
	}
	return nil
}

// ownedObjects are the objects in the host cluster that are labelled with one balancer's ID.
type ownedObjects struct {
	services  []corev1.Service
	slices    []discoveryv1.EndpointSlice
	endpoints []legacyEndpoints
}

func (p *Provider) listOwned(ctx context.Context, ref provider.Ref) (ownedObjects, error) {
	var (
		services  *corev1.ServiceList
		slices    *discoveryv1.EndpointSliceList
		endpoints *legacyEndpointsList
	)
	reads, ctx := errgroup.WithContext(ctx)
	reads.Go(func() (err error) {
		services, err = p.client.CoreV1().Services(ref.Namespace).List(ctx, ownedBy(ref))
		return wrap(err, "listing Services")
	})
	reads.Go(func() (err error) {
		slices, err = p.client.DiscoveryV1().EndpointSlices(ref.Namespace).List(ctx, ownedBy(ref))
		return wrap(err, "listing EndpointSlices")
	})
	reads.Go(func() (err error) {
		endpoints, err = p.client.CoreV1().Endpoints(ref.Namespace).List(ctx, ownedBy(ref))
		return wrap(err, "listing Endpoints")
	})
	if err := reads.Wait(); err != nil {
		return ownedObjects{}, err
	}
	return ownedObjects{services.Items, slices.Items, endpoints.Items}, nil
}

// deleteOwned deletes the objects that belong to the selected Service names. It deletes
// Services last, so that Get and List still find a partly deleted balancer.
func (p *Provider) deleteOwned(ctx context.Context, have ownedObjects, selected func(serviceName string) bool) error {
	for i := range have.slices {
		if slice := &have.slices[i]; selected(slice.Labels[discoveryv1.LabelServiceName]) {
			if err := deleteObject(ctx, p.client.DiscoveryV1().EndpointSlices(slice.Namespace), "EndpointSlice", slice); err != nil {
				return err
			}
		}
	}
	for i := range have.endpoints {
		if endpoints := &have.endpoints[i]; selected(endpoints.Name) {
			if err := deleteObject(ctx, p.client.CoreV1().Endpoints(endpoints.Namespace), "Endpoints", endpoints); err != nil {
				return err
			}
		}
	}
	for i := range have.services {
		if service := &have.services[i]; selected(service.Name) {
			if err := deleteObject(ctx, p.client.CoreV1().Services(service.Namespace), "Service", service); err != nil {
				return err
			}
		}
	}
	return nil
}

type deleter interface {
	Delete(ctx context.Context, name string, options metav1.DeleteOptions) error
}

// deleteObject deletes the object only if it is unchanged since it was read. It may have been
// replaced, or have lost the label that made it ours.
func deleteObject(ctx context.Context, client deleter, kind string, object metav1.Object) error {
	if object.GetDeletionTimestamp() != nil {
		return nil
	}
	uid, version := object.GetUID(), object.GetResourceVersion()
	err := client.Delete(ctx, object.GetName(), metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &uid, ResourceVersion: &version}})
	return wrap(utilerrors.FilterOut(err, apierrors.IsNotFound), "deleting "+kind+" "+object.GetName())
}

// wrap adds the failed action to an error. It returns nil for nil.
func wrap(err error, action string) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", action, err)
}
