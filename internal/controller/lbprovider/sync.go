package lbprovider

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	syncTimeout = 15 * time.Second
	// replicaPoll is how often to ask whether another replica still has the provider of a mirror.
	replicaPoll = time.Second
)

// snapshot is all that is known of one provider's name.
type snapshot struct {
	name string
	// object is nil if there is no LBProvider of the name, and file if the leader's file has no such provider.
	object *v1alpha1.LBProvider
	file   *fileProvider
	// configuredElsewhere means that another replica has it in its file. It is set only if leftFile is true.
	configuredElsewhere bool
	isDefault           bool

	// hosts have joined, and health has those that this leader has pinged.
	hosts  []*v1alpha1.PeerEndpoint
	health []remote.HostHealth
	// bindings name the provider. disallowed of them have a balancer that the allow list in force does not admit.
	bindings, disallowed int

	// pool is nil unless the provider's hosts get its balancers. waiting counts the bindings for which it is exhausted.
	pool    *poolState
	waiting int
	// others are the other LBProviders, in order of name.
	others []*v1alpha1.LBProvider
}

// fileProvider is a provider of the leader's own configuration.
type fileProvider struct {
	kind  string
	allow v1alpha1.ProviderAllow
	// namedDefault means that the file names it as the default.
	namedDefault bool
	// urls is how many hosts a remote provider has, and health has those that this leader has pinged.
	urls   int
	health []remote.HostHealth
}

// sync makes at most one write. The informer then queues the name again.
func (c *Controller) sync(ctx context.Context, key cache.ObjectName) error {
	writeCtx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	s, err := c.snapshot(writeCtx, key.Name)
	if err == nil {
		if s.configuredElsewhere {
			c.queue.AddAfter(key, replicaPoll)
		}
		err = c.write(writeCtx, s)
	}
	cacheBehind := apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)
	if err != nil && !cacheBehind && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot update an LBProvider", "provider", key.Name)
	}
	return err
}

func (c *Controller) write(ctx context.Context, s *snapshot) (err error) {
	client := c.config.Client.PeeringV1alpha1().LBProviders()
	switch action, object := s.nextWrite(); action {
	case create:
		_, err = client.Create(ctx, object, metav1.CreateOptions{})
	case update:
		_, err = client.Update(ctx, object, metav1.UpdateOptions{})
	case makeReal:
		if _, err = client.Update(ctx, object, metav1.UpdateOptions{}); err != nil {
			// The gate refuses this while an older replica runs, and status must not stand still meanwhile.
			return errors.Join(err, c.writeStatus(ctx, s))
		}
		c.config.Events.Event(object, corev1.EventTypeNormal, eventConverted, "The provider has left the server's configuration, and its joined hosts have taken over.")
	case remove:
		err = client.Delete(ctx, s.name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &object.UID, ResourceVersion: &object.ResourceVersion}})
	case leave:
		if object != nil {
			err = c.writeStatus(ctx, s)
		}
	}
	return err
}

func (c *Controller) writeStatus(ctx context.Context, s *snapshot) error {
	if s.pool != nil && s.pool.generation != s.object.Generation {
		// The pool has yet to be observed with this spec, which then queues the name again.
		return nil
	}
	updated := *s.object
	if updated.Status = s.status(metav1.Now()); equality.Semantic.DeepEqual(&updated.Status, &s.object.Status) {
		return nil
	}
	if _, err := c.config.Client.PeeringV1alpha1().LBProviders().UpdateStatus(ctx, &updated, metav1.UpdateOptions{}); err != nil {
		return err
	}
	for _, e := range statusEvents(&s.object.Status, &updated.Status) {
		c.config.Events.Event(s.object, e.kind, e.reason, e.message)
	}
	return nil
}

func (c *Controller) snapshot(ctx context.Context, name string) (*snapshot, error) {
	s := &snapshot{name: name, hosts: c.hostsOf(name), isDefault: c.config.File.DefaultProvider(c.objects()) == name}
	var allow providerconfig.Allow
	if object, err := c.config.Objects.Lister().Get(name); err == nil {
		s.object, allow = object, providerconfig.AllowFromAPI(&object.Spec.Allow, c.namespaceLabels())
	}
	if configured := c.config.Providers.ByName[name]; configured != nil {
		s.file, allow = c.fileProvider(name, configured), configured.Allow
	}
	if p := (*c.running.Load())[name]; p != nil {
		if s.health = p.hosts.Health(); p.addresses != nil {
			s.pool = p.addresses.latest.Load()
		}
	}
	s.others = slices.DeleteFunc(c.objects(), func(other *v1alpha1.LBProvider) bool { return other.Name == name })
	slices.SortFunc(s.others, func(a, b *v1alpha1.LBProvider) int { return cmp.Compare(a.Name, b.Name) })
	for _, binding := range c.bindingsOf(name) {
		if s.bindings++; isDisallowed(&allow, binding) {
			s.disallowed++
		}
		if accepted := meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionAccepted); accepted != nil && accepted.Reason == v1alpha1.ReasonPoolExhausted {
			s.waiting++
		}
	}
	if s.leftFile() {
		configured, err := c.config.ConfiguredAnywhere(ctx)
		if err != nil {
			return nil, err
		}
		s.configuredElsewhere = configured.Has(name)
	}
	return s, nil
}

func (c *Controller) fileProvider(name string, configured *providerconfig.Provider) *fileProvider {
	f := &fileProvider{kind: configured.Kind, allow: configured.Allow.ToAPI(), namedDefault: c.config.File.Default == name}
	for _, entry := range c.config.File.Providers {
		if hosts, ok := configured.Provider.(*remote.Provider); ok && entry.Name == name {
			f.urls, f.health = len(entry.Remote.URLs), hosts.Health()
		}
	}
	return f
}

func (c *Controller) namespaceLabels() providerconfig.NamespaceLabels {
	if c.config.Namespaces == nil {
		return nil
	}
	return func(name string) (labels.Set, error) {
		namespace, err := c.config.Namespaces.Lister().Get(name)
		if err != nil {
			return nil, err
		}
		return namespace.Labels, nil
	}
}

// isDisallowed tells whether a binding has a balancer that the allow list does not admit.
// While its namespace's labels are unknown, it goes by what the binding says.
func isDisallowed(allow *providerconfig.Allow, binding *v1alpha1.LBBinding) bool {
	if binding.Status.AppliedSpec == nil {
		return false
	}
	err := allow.Check(binding.Namespace, binding.Status.AppliedSpec)
	if _, refused := errors.AsType[*provider.RefusedError](err); refused || err == nil {
		return refused
	}
	degraded := meta.FindStatusCondition(binding.Status.Conditions, v1alpha1.ConditionDegraded)
	return degraded != nil && degraded.Reason == v1alpha1.ReasonNoLongerAllowed
}
