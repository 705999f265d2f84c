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
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/worker"
	"github.com/peer-apiserver/peer-apiserver/internal/listwatch"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	peeringinformers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
)

const (
	workers     = 32
	syncTimeout = time.Minute

	// membershipDelay gathers a burst of Node changes into one event per Service,
	// and keeps those writes out of the way of the calls to the cloud.
	membershipDelay = 5 * time.Second
)

// Config is what a Controller needs.
type Config struct {
	// Host should have no client-side rate limit: the workers bound its load.
	Host kubernetes.Interface

	// Client must be the loopback client, since only the server may set spec.service.
	Client   clientset.Interface
	Bindings peeringinformers.LBBindingInformer

	// Class is the spec.loadBalancerClass to handle. Empty means none.
	Class string

	// Unclassed also handles the Services that have no class.
	Unclassed bool
}

// Controller does the work of Kubernetes' service controller through bindings.
type Controller struct {
	Config
	queue  workqueue.TypedRateLimitingInterface[cache.ObjectName]
	events record.EventRecorder

	// services runs once needed is closed. A server that handles no Service needs
	// it only to hand back the bindings of a time when it did.
	services cache.SharedIndexInformer
	needed   chan struct{}

	mu     sync.Mutex
	claims map[cache.ObjectName]*claim
}

// claim is what this term knows of a Service that it handles. Only the worker that
// has the Service's key touches it.
type claim struct {
	uid types.UID

	// announced is the spec hash of the last EnsuringLoadBalancer event, and told
	// the state of the binding that events last described.
	announced string
	told      progress
}

// New registers with the bindings' informer, which the caller then starts.
func New(config Config) (*Controller, error) {
	c := &Controller{
		Config: config,
		queue: workqueue.NewTypedRateLimitingQueueWithConfig(
			workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](100*time.Millisecond, 5*time.Minute),
			workqueue.TypedRateLimitingQueueConfig[cache.ObjectName]{Name: "service"}),
		services: coreinformers.NewServiceInformer(config.Host, metav1.NamespaceAll, 0, cache.Indexers{}),
		needed:   make(chan struct{}),
		claims:   map[cache.ObjectName]*claim{},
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
				delay = membershipDelay
			}
			c.enqueueBinding(after, delay)
		},
	})
	return c, errors.Join(servicesErr, bindingsErr, c.services.SetTransform(listwatch.DropManagedFields))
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
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.Host.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "peer-apiserver"})

	var group sync.WaitGroup
	group.Go(func() { c.services.RunWithContext(ctx) })
	worker.Run(ctx, c.queue, workers, c.work, c.services.HasSynced, c.Bindings.Informer().HasSynced)
	group.Wait()
	return nil
}

func (c *Controller) work(ctx context.Context, name cache.ObjectName) error {
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	err := c.sync(ctx, name)
	if err != nil && !isStale(err) {
		klog.FromContext(ctx).Error(err, "Failed to sync a Service", "service", name)
	}
	return err
}

// isStale tells the errors that only mean that a cache was behind.
func isStale(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
}

func (c *Controller) claim(service *corev1.Service) *claim {
	c.mu.Lock()
	defer c.mu.Unlock()
	name := cache.MetaObjectToName(service)
	if found := c.claims[name]; found == nil || found.uid != service.UID {
		c.claims[name] = &claim{uid: service.UID}
	}
	return c.claims[name]
}

func (c *Controller) claimed(service *corev1.Service) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.claims[cache.MetaObjectToName(service)]
	return found != nil && found.uid == service.UID
}

func (c *Controller) unclaim(name cache.ObjectName) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.claims, name)
}
