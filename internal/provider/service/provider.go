// Package service publishes a binding inside the host cluster, as a Service
// without a selector and its EndpointSlices.
//
// The provider keeps no state. Every call reads the objects that are labelled with the
// balancer's ID, and writes the differences. So it needs no synced cache, and an outage of the
// host cluster fails calls but never startup.
package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/kubernetes"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Config is the provider's entry in the provider configuration.
type Config struct {
	// ClusterDomain is the suffix of the DNS names in a binding's status. Empty means
	// cluster.local.
	ClusterDomain string `json:"clusterDomain,omitempty"`
}

// Validate returns what is wrong with the configuration.
func (c Config) Validate(path *field.Path) field.ErrorList {
	if c.ClusterDomain == "" {
		return nil
	}
	var errs field.ErrorList
	for _, problem := range validation.IsDNS1123Subdomain(c.ClusterDomain) {
		errs = append(errs, field.Invalid(path.Child("clusterDomain"), c.ClusterDomain, problem))
	}
	return errs
}

// Provider keeps a Service and its endpoints for each balancer.
type Provider struct {
	client        kubernetes.Interface
	clusterDomain string
}

var (
	_ provider.Provider = (*Provider)(nil)
	_ provider.Lister   = (*Provider)(nil)
	_ provider.Watcher  = (*Provider)(nil)
)

// New returns a provider that writes to the host cluster through client. It makes no request.
func New(config Config, client kubernetes.Interface) (*Provider, error) {
	if client == nil {
		return nil, errors.New("the service provider needs a host cluster: set --kubeconfig")
	}
	if errs := config.Validate(field.NewPath("service")); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	return &Provider{client: client, clusterDomain: cmp.Or(config.ClusterDomain, "cluster.local")}, nil
}

// Check refuses the settings that need a data plane, which a Service is not.
func (p *Provider) Check(_ context.Context, spec provider.Spec) error {
	_, err := parseSettings(spec)
	return err
}

// Get returns the status of the balancer's Service.
func (p *Provider) Get(ctx context.Context, balancer provider.Balancer) (provider.Status, error) {
	services, err := p.client.CoreV1().Services(balancer.Namespace).List(ctx, ownedBy(balancer.Ref))
	if err != nil {
		return provider.Status{}, fmt.Errorf("listing Services: %w", err)
	}
	if len(services.Items) == 0 {
		return provider.Status{}, provider.ErrNotFound
	}
	// There are two Services while the serviceName parameter is being changed.
	name := cmp.Or(balancer.Spec.Parameters[parameterName], balancer.Name)
	return p.status(cmp.Or(findByName(services.Items, name), &services.Items[0])), nil
}

// Ensure writes the Service, then its endpoints. Only then does it delete the objects of an
// earlier Service name.
func (p *Provider) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	settings, err := parseSettings(request.Spec)
	if err != nil {
		return provider.Status{}, err
	}
	want, err := desiredService(request.Balancer, settings)
	if err != nil {
		return provider.Status{}, err
	}
	have, err := p.listOwned(ctx, request.Ref)
	if err != nil {
		return provider.Status{}, err
	}

	before := findByName(have.services, want.Name)
	service, err := p.ensureService(ctx, before, want)
	if errors.Is(err, errNameTaken) {
		// If someone replaced our Service with their own, our endpoints would become its
		// backends. Delete them.
		if err := p.deleteOwned(ctx, have, func(name string) bool { return name == want.Name }); err != nil {
			return provider.Status{}, err
		}
		return provider.Status{}, provider.Conflict("Service %s/%s exists and does not belong to this binding; delete it, or choose another name with the parameter %s",
			want.Namespace, want.Name, parameterName)
	}
	if err != nil {
		return provider.Status{}, err
	}

	if before != nil && before.UID != service.UID {
		// The API server deleted the Endpoints object along with the replaced Service.
		if have, err = p.listOwned(ctx, request.Ref); err != nil {
			return provider.Status{}, err
		}
	}

	status := p.status(service)
	var groups []group
	if request.PreserveBackends && len(have.services)+len(have.slices) > 0 {
		groups = publishedGroups(have.slices)
	} else {
		groups, status.Skipped = desiredGroups(request.Balancer, settings, service)
	}
	if err := p.ensureSlices(ctx, have.slices, sliceTemplate(request.Ref, service, settings.labels), groups); err != nil {
		return provider.Status{}, err
	}

	var legacy *legacyEndpoints
	if settings.legacyEndpoints {
		legacy = desiredEndpoints(request.Ref, service, settings.labels, groups)
	}
	err = p.ensureEndpoints(ctx, findByName(have.endpoints, want.Name), legacy)
	if errors.Is(err, errNameTaken) {
		status.Degraded = fmt.Sprintf("Endpoints %s/%s does not belong to this binding and may add addresses to the Service; delete it", want.Namespace, want.Name)
	} else if err != nil {
		return provider.Status{}, err
	}

	if err := p.deleteOwned(ctx, have, func(name string) bool { return name != want.Name }); err != nil {
		return provider.Status{}, err
	}
	return status, nil
}

// Delete removes every object that carries the balancer's ID.
func (p *Provider) Delete(ctx context.Context, balancer provider.Balancer) error {
	have, err := p.listOwned(ctx, balancer.Ref)
	if err != nil {
		return err
	}
	return p.deleteOwned(ctx, have, func(string) bool { return true })
}

// List returns the balancers that have a Service.
func (p *Provider) List(ctx context.Context) ([]provider.Ref, error) {
	services, err := p.client.CoreV1().Services("").List(ctx, metav1.ListOptions{LabelSelector: labelBalancer})
	if err != nil {
		return nil, fmt.Errorf("listing Services: %w", err)
	}
	var refs []provider.Ref
	seen := map[provider.Ref]bool{}
	for i := range services.Items {
		if ref, ok := refOf(&services.Items[i]); ok && !seen[ref] {
			seen[ref] = true
			refs = append(refs, ref)
		}
	}
	return refs, nil
}

// hostClusterPlace is the one place (see config.PlaceLister) that all service providers of a
// server share.
const hostClusterPlace = "the host cluster"

// ListByPlace returns the result of List under its one place, the host cluster.
func (p *Provider) ListByPlace(ctx context.Context) (map[string][]provider.Ref, error) {
	refs, err := p.List(ctx)
	return map[string][]provider.Ref{hostClusterPlace: refs}, err
}

// Places returns the keys of ListByPlace.
func (p *Provider) Places(context.Context) ([]string, error) { return []string{hostClusterPlace}, nil }

func (p *Provider) status(service *corev1.Service) provider.Status {
	status := provider.Status{
		Name:    service.Namespace + "/" + service.Name,
		Ingress: []v1alpha1.Ingress{{Hostname: service.Name + "." + service.Namespace + ".svc." + p.clusterDomain}},
	}
	if hasClusterIP(service) {
		status.Ingress = append(status.Ingress, v1alpha1.Ingress{IP: service.Spec.ClusterIP})
	}
	return status
}
