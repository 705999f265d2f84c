// Package service gives each Service of type LoadBalancer an LBBinding over the
// Nodes, and reports that binding's state on the Service.
package service

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	"github.com/peer-apiserver/peer-apiserver/internal/listwatch"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
)

const (
	workers     = 32
	syncTimeout = time.Minute

	// nodeChangeDelay batches a burst of Node changes into one Event for each Service. It also
	// keeps those writes from competing with the calls to the cloud.
	nodeChangeDelay = 5 * time.Second
)

// Config is what a Controller needs.
type Config struct {
	// HostCluster is the client for the host cluster. It should have no client-side rate limit,
	// because the number of workers already limits its load.
	HostCluster kubernetes.Interface

	// Client must be the loopback client, since only the server may set spec.service.
	Client   clientset.Interface
	Bindings peeringinformers.LBBindingInformer

	// Providers can each add a class to handle. File decides with them which provider is the default.
	Providers peeringinformers.LBProviderInformer
	File      *providerconfig.Configuration

	// Class is the spec.loadBalancerClass to handle with the default provider. Empty means none.
	Class string

	// Unclassed also handles the Services that have no class.
	Unclassed bool
}

// Controller does the work of Kubernetes' service controller through bindings.
type Controller struct {
	Config
	queue  worker.Queue
	events record.EventRecorder

	// The services informer starts once needed is closed. A server whose flags name no Services
	// needs it only when an LBProvider has a class, or if it finds the bindings of Services.
	services cache.SharedIndexInformer
	needed   chan struct{}

	mu     sync.Mutex
	states map[cache.ObjectName]*serviceState
}

// serviceState is what this term remembers about a Service that it handles. It needs no lock,
// because the work queue gives a Service to one worker at a time.
type serviceState struct {
	uid types.UID

	// announcedHash is the spec hash of the last EnsuringLoadBalancer Event. reported is the
	// state of the binding that Events last described.
	announcedHash string
	reported      bindingSummary
	// warnings are the Events about the Service's class and annotations that still hold.
	warnings []event
}

// New registers with the informers of bindings and LBProviders, which the caller then starts.
func New(config Config) (*Controller, error) {
	c := &Controller{
		Config:   config,
		queue:    worker.NewQueue("service", 100*time.Millisecond, 5*time.Minute),
		services: coreinformers.NewServiceInformer(config.HostCluster, metav1.NamespaceAll, 0, cache.Indexers{}),
		needed:   make(chan struct{}),
		states:   map[cache.ObjectName]*serviceState{},
	}
	need := sync.OnceFunc(func() { close(c.needed) })
	if config.Class != "" || config.Unclassed {
		need()
	}
	_, servicesErr := c.services.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    c.enqueueService,
		DeleteFunc: c.enqueueService,
		UpdateFunc: func(before, after any) {
			if !onlyGainedFinalizer(before.(*corev1.Service), after.(*corev1.Service)) {
				c.enqueueService(after)
			}
		},
	})
	_, bindingsErr := config.Bindings.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(binding any) {
			if binding.(*v1alpha1.LBBinding).Spec.Service != nil {
				need()
			}
			c.enqueueBinding(binding, 0)
		},
		DeleteFunc: func(binding any) { c.enqueueBinding(binding, 0) },
		UpdateFunc: func(before, after any) {
			var delay time.Duration
			if onlyBackendsDiffer(before.(*v1alpha1.LBBinding), after.(*v1alpha1.LBBinding)) {
				delay = nodeChangeDelay
			}
			c.enqueueBinding(after, delay)
		},
	})
	providerChanged := func(provider any) {
		if provider.(*v1alpha1.LBProvider).Spec.LoadBalancerClass != "" {
			need()
		}
		c.enqueueLoadBalancers()
	}
	_, providersErr := config.Providers.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    providerChanged,
		DeleteFunc: func(any) { c.enqueueLoadBalancers() },
		UpdateFunc: func(before, after any) {
			if claimsDiffer(before.(*v1alpha1.LBProvider), after.(*v1alpha1.LBProvider)) {
				providerChanged(after)
			}
		},
	})
	return c, errors.Join(servicesErr, bindingsErr, providersErr, c.services.SetTransform(listwatch.DropManagedFields))
}

// Run works until ctx ends.
func (c *Controller) Run(ctx context.Context) error {
	defer c.queue.ShutDown()
	select {
	case <-c.needed:
	case <-ctx.Done():
		return nil
	}
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	defer broadcaster.Shutdown()
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.HostCluster.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "peer-apiserver"})

	var group sync.WaitGroup
	group.Go(func() { c.services.RunWithContext(ctx) })
	worker.Run(ctx, c.queue, workers, c.work, c.services.HasSynced, c.Bindings.Informer().HasSynced, c.Providers.Informer().HasSynced)
	group.Wait()
	return nil
}

func (c *Controller) work(ctx context.Context, name cache.ObjectName) error {
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	err := c.sync(ctx, name)
	if err != nil && !isStaleCacheError(err) {
		klog.FromContext(ctx).Error(err, "Failed to sync a Service", "service", name)
	}
	return err
}

// isStaleCacheError reports whether a write failed only because an informer's cache was out of
// date.
func isStaleCacheError(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
}

// stateOf returns the state of a Service, and starts a new one for a new UID.
func (c *Controller) stateOf(service *corev1.Service) *serviceState {
	c.mu.Lock()
	defer c.mu.Unlock()
	name := cache.MetaObjectToName(service)
	if found := c.states[name]; found == nil || found.uid != service.UID {
		c.states[name] = &serviceState{uid: service.UID}
	}
	return c.states[name]
}

// handled reports whether this term has handled the Service.
func (c *Controller) handled(service *corev1.Service) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.states[cache.MetaObjectToName(service)]
	return found != nil && found.uid == service.UID
}

func (c *Controller) forget(name cache.ObjectName) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.states, name)
}
