package service

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// labelBalancer holds a balancer's ID, and is the only mark of ownership. An
	// owner reference would let the host's collector remove a retained balancer.
	labelBalancer = v1alpha1.GroupName + "/balancer-id"
	// annotationBinding holds the binding's name, which may be too long for a label.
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

func ownedByAny() metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: labelBalancer}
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

// mergeMeta sets want's labels and annotations, and keeps those of other people.
func mergeMeta(into, want *metav1.ObjectMeta) {
	if into.Labels == nil {
		into.Labels = map[string]string{}
	}
	if into.Annotations == nil {
		into.Annotations = map[string]string{}
	}
	maps.Copy(into.Labels, want.Labels)
	maps.Copy(into.Annotations, want.Annotations)
}

func named[T any, P interface {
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

// objects is all that the host holds of one balancer.
type objects struct {
	services  []corev1.Service
	slices    []discoveryv1.EndpointSlice
	endpoints []legacyEndpoints
}

func (p *Provider) read(ctx context.Context, ref provider.Ref) (objects, error) {
	var have objects
	reads, ctx := errgroup.WithContext(ctx)
	reads.Go(func() error {
		list, err := p.host.CoreV1().Services(ref.Namespace).List(ctx, ownedBy(ref))
		if err != nil {
			return fmt.Errorf("listing Services: %w", err)
		}
		have.services = list.Items
		return nil
	})
	reads.Go(func() error {
		list, err := p.host.DiscoveryV1().EndpointSlices(ref.Namespace).List(ctx, ownedBy(ref))
		if err != nil {
			return fmt.Errorf("listing EndpointSlices: %w", err)
		}
		have.slices = list.Items
		return nil
	})
	reads.Go(func() error {
		list, err := p.host.CoreV1().Endpoints(ref.Namespace).List(ctx, ownedBy(ref))
		if err != nil {
			return fmt.Errorf("listing Endpoints: %w", err)
		}
		have.endpoints = list.Items
		return nil
	})
	err := reads.Wait()
	return have, err
}

// remove deletes the objects that are published under the chosen Service names.
// Services go last, so that Get and List find a balancer that is half removed.
func (p *Provider) remove(ctx context.Context, have objects, chosen func(serviceName string) bool) error {
	for i := range have.slices {
		if slice := &have.slices[i]; chosen(slice.Labels[discoveryv1.LabelServiceName]) {
			if err := deleteObject(ctx, p.host.DiscoveryV1().EndpointSlices(slice.Namespace), "EndpointSlice", slice); err != nil {
				return err
			}
		}
	}
	for i := range have.endpoints {
		if endpoints := &have.endpoints[i]; chosen(endpoints.Name) {
			if err := deleteObject(ctx, p.host.CoreV1().Endpoints(endpoints.Namespace), "Endpoints", endpoints); err != nil {
				return err
			}
		}
	}
	for i := range have.services {
		if service := &have.services[i]; chosen(service.Name) {
			if err := deleteObject(ctx, p.host.CoreV1().Services(service.Namespace), "Service", service); err != nil {
				return err
			}
		}
	}
	return nil
}

type deleter interface {
	Delete(ctx context.Context, name string, options metav1.DeleteOptions) error
}

// deleteObject deletes the object only as it was read: it may since have been
// replaced, or have lost the label that made it ours.
func deleteObject(ctx context.Context, client deleter, kind string, object metav1.Object) error {
	if object.GetDeletionTimestamp() != nil {
		return nil
	}
	uid, version := object.GetUID(), object.GetResourceVersion()
	err := client.Delete(ctx, object.GetName(), metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &uid, ResourceVersion: &version}})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("deleting %s %s: %w", kind, object.GetName(), err)
	}
	return nil
}
