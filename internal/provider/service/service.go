package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func desiredService(balancer provider.Balancer, s settings) (*corev1.Service, error) {
	name := cmp.Or(s.name, balancer.Name)
	if len(validation.IsDNS1035Label(name)) > 0 {
		return nil, provider.Unsupported("the binding's name is not a valid Service name; set the parameter %s to %s", parameterName, nameRule)
	}
	service := &corev1.Service{
		ObjectMeta: ownedMeta(balancer.Ref, name),
		Spec: corev1.ServiceSpec{
			Type:                     corev1.ServiceTypeClusterIP,
			ClusterIP:                s.clusterIP,
			PublishNotReadyAddresses: s.publishNotReady,
			SessionAffinity:          cmp.Or(corev1.ServiceAffinity(balancer.Spec.SessionAffinity), corev1.ServiceAffinityNone),
			InternalTrafficPolicy:    new(corev1.ServiceInternalTrafficPolicyCluster),
		},
	}
	addManaged(&service.ObjectMeta, s.labels, s.annotations)
	for _, listener := range balancer.Spec.Listeners {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{
			Name:     listener.Name,
			Protocol: corev1.Protocol(listener.Protocol),
			Port:     int32(listener.Port),
			// TargetPort is unused without a selector. Set the API server's default, so that
			// the stored Service compares equal.
			TargetPort: intstr.FromInt32(int32(listener.Port)),
		})
	}
	return service, nil
}

func hasClusterIP(service *corev1.Service) bool {
	return service.Spec.ClusterIP != "" && service.Spec.ClusterIP != corev1.ClusterIPNone
}

// ensureService creates, updates or replaces the Service, and returns it as stored. It returns
// errNameTaken if a Service of that name belongs to someone else.
func (p *Provider) ensureService(ctx context.Context, have, want *corev1.Service) (*corev1.Service, error) {
	switch {
	case have == nil:
		return p.createService(ctx, want)
	case have.DeletionTimestamp != nil:
		return nil, stillDeleting(have)
	case clusterIPChanges(have, want):
		return p.replaceService(ctx, have, want)
	}

	next := have.DeepCopy()
	mergeMeta(&next.ObjectMeta, &want.ObjectMeta)
	next.Spec.Type = want.Spec.Type
	next.Spec.ClusterIP = cmp.Or(have.Spec.ClusterIP, want.Spec.ClusterIP)
	next.Spec.Ports = want.Spec.Ports
	next.Spec.PublishNotReadyAddresses = want.Spec.PublishNotReadyAddresses
	next.Spec.SessionAffinity = want.Spec.SessionAffinity
	next.Spec.InternalTrafficPolicy = want.Spec.InternalTrafficPolicy
	next.Spec.Selector, next.Spec.ExternalIPs, next.Spec.ExternalName = nil, nil, ""
	if equality.Semantic.DeepEqual(have, next) {
		return have, nil
	}
	return p.updateService(ctx, have, next, updateOptions)
}

func (p *Provider) updateService(ctx context.Context, have, next *corev1.Service, options metav1.UpdateOptions) (*corev1.Service, error) {
	updated, err := p.client.CoreV1().Services(next.Namespace).Update(ctx, next, options)
	// A policy or webhook may forbid a label. After a refusal, unlike an error, the endpoints go on following the peers.
	newMetadata := !maps.Equal(have.Labels, next.Labels) || !maps.Equal(have.Annotations, next.Annotations)
	if apierrors.IsInvalid(err) || newMetadata && (apierrors.IsForbidden(err) || apierrors.IsBadRequest(err)) {
		return nil, provider.Unsupported("the host cluster refuses the Service: %v", err)
	}
	return updated, wrap(err, "updating Service "+next.Name)
}

func clusterIPChanges(have, want *corev1.Service) bool {
	if want.Spec.ClusterIP == "" {
		return have.Spec.ClusterIP == corev1.ClusterIPNone
	}
	return have.Spec.ClusterIP != "" && have.Spec.ClusterIP != want.Spec.ClusterIP
}

func stillDeleting(service *corev1.Service) error {
	return &provider.RetryError{
		After:   2 * time.Second,
		Message: fmt.Sprintf("Service %s is being deleted and waits for its finalizers %v", service.Name, service.Finalizers),
	}
}

func (p *Provider) createService(ctx context.Context, want *corev1.Service) (*corev1.Service, error) {
	services := p.client.CoreV1().Services(want.Namespace)
	// Check the name first. Otherwise each retry of a lasting conflict would cost the API
	// server a write and an IP allocation.
	switch existing, err := services.Get(ctx, want.Name, metav1.GetOptions{}); {
	case apierrors.IsNotFound(err):
	case err != nil:
		return nil, fmt.Errorf("reading Service %s: %w", want.Name, err)
	case existing.Labels[labelBalancer] != want.Labels[labelBalancer]:
		return nil, errNameTaken
	}

	created, err := services.Create(ctx, want, createOptions)
	switch {
	case err == nil:
		return created, nil
	case apierrors.IsInvalid(err) && blamesClusterIP(err):
		// The API server returns Invalid both for an address in use and for one out of range.
		// Report a conflict, which is retried.
		return nil, provider.Conflict("parameters: the host cluster refuses the %s: %v", parameterClusterIP, err)
	case apierrors.IsInvalid(err):
		return nil, provider.Unsupported("the host cluster refuses the Service: %v", err)
	}
	return nil, fmt.Errorf("creating Service %s: %w", want.Name, err)
}

// blamesClusterIP tells whether the API server names spec.clusterIP or spec.clusterIPs as a cause of err.
func blamesClusterIP(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && status.ErrStatus.Details != nil && slices.ContainsFunc(status.ErrStatus.Details.Causes, func(cause metav1.StatusCause) bool {
		return strings.HasPrefix(cause.Field, "spec.clusterIP")
	})
}

// replaceService deletes and recreates the Service, because the cluster IP is immutable. If
// the new Service is refused, it restores the old one.
func (p *Provider) replaceService(ctx context.Context, have, want *corev1.Service) (*corev1.Service, error) {
	services := p.client.CoreV1().Services(have.Namespace)
	old := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: have.Namespace, Name: have.Name, Labels: have.Labels, Annotations: have.Annotations},
		Spec:       have.Spec,
	}
	next := &corev1.Service{ObjectMeta: *old.ObjectMeta.DeepCopy(), Spec: want.Spec}
	mergeMeta(&next.ObjectMeta, &want.ObjectMeta)

	if err := p.checkMetadata(ctx, have, want); err != nil {
		return nil, err
	}
	if hasClusterIP(want) {
		if err := p.checkClusterIP(ctx, want); err != nil {
			return nil, err
		}
	}
	if err := deleteObject(ctx, services, "Service", have); err != nil {
		return nil, err
	}
	if len(have.Finalizers) > 0 {
		return nil, stillDeleting(have)
	}
	created, err := p.createService(ctx, next)
	if err == nil {
		return created, nil
	}
	if _, restoreErr := services.Create(ctx, old, createOptions); restoreErr != nil {
		return nil, fmt.Errorf("restoring Service %s after %q: %w", old.Name, err.Error(), restoreErr)
	}
	return nil, err
}

// checkMetadata tests by a dry run whether the host cluster takes want's labels and annotations.
// Without the test, every retry with one that it refuses would briefly delete the Service.
func (p *Provider) checkMetadata(ctx context.Context, have, want *corev1.Service) error {
	next := have.DeepCopy()
	mergeMeta(&next.ObjectMeta, &want.ObjectMeta)
	if equality.Semantic.DeepEqual(have, next) {
		return nil
	}
	_, err := p.updateService(ctx, have, next, metav1.UpdateOptions{FieldManager: fieldManager, DryRun: []string{metav1.DryRunAll}})
	return err
}

// checkClusterIP tests whether the cluster IP is available by creating and deleting a trial
// Service, because a dry run does not check that. Without the test, every retry with a bad
// address would briefly delete the real Service.
func (p *Provider) checkClusterIP(ctx context.Context, want *corev1.Service) error {
	services := p.client.CoreV1().Services(want.Namespace)
	trial := want.DeepCopy()
	trial.Name = "trial-" + want.Labels[labelBalancer]
	// Without the binding's name, Watch does not report it. Without the binding's labels, nothing selects it.
	trial.Labels, trial.Annotations = map[string]string{labelBalancer: want.Labels[labelBalancer]}, nil
	if leftover, err := services.Get(ctx, trial.Name, metav1.GetOptions{}); err == nil && leftover.Labels[labelBalancer] == trial.Labels[labelBalancer] {
		if err := deleteObject(ctx, services, "Service", leftover); err != nil {
			return err
		}
	}
	created, err := p.createService(ctx, trial)
	if err != nil {
		return err
	}
	return deleteObject(ctx, services, "Service", created)
}
