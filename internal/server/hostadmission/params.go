package hostadmission

import (
	"context"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// hostTimeout bounds each call to the host cluster that a write waits for.
const hostTimeout = 5 * time.Second

// paramInformers is the factory from which a policy plugin gets an informer for
// each paramKind in the cluster, including those of policies for other resources.
//
// The server may well lack the right to read such a kind. k8s.io/apiserver's informer then
// never syncs, so the policy fails with no cause, and for a built-in kind /readyz
// fails too. These informers are no part of /readyz, and until they sync, reads go to the host cluster.
type paramInformers struct {
	informers.SharedInformerFactory
	client dynamic.Interface

	mu        sync.Mutex
	unstarted []cache.SharedIndexInformer
}

func (f *paramInformers) ForResource(resource schema.GroupVersionResource) (informers.GenericInformer, error) {
	indexers := cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}
	cached := dynamicinformer.NewFilteredDynamicInformer(f.client, resource, metav1.NamespaceAll, 0, indexers, nil)
	informer := cached.Informer()
	err := informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, reflector *cache.Reflector, err error) {
		if apierrors.IsForbidden(err) && !informer.HasSynced() {
			// This matters only if the policy matches a write, which then reports it.
			klog.FromContext(ctx).V(2).Info("Cannot watch the parameters of an admission policy", "err", err)
			return
		}
		cache.DefaultWatchErrorHandler(ctx, reflector, err)
	})
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.unstarted = append(f.unstarted, informer)
	return paramInformer{cached: cached, live: liveLister{client: f.client, resource: resource}}, nil
}

// Start is called after each ForResource. The plugin closes stop when no policy uses that kind any more.
func (f *paramInformers) Start(stop <-chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, informer := range f.unstarted {
		go informer.Run(stop)
	}
	f.unstarted = nil
}

type paramInformer struct {
	cached informers.GenericInformer
	live   liveLister
}

func (p paramInformer) Informer() cache.SharedIndexInformer { return alwaysSynced{p.cached.Informer()} }

func (p paramInformer) Lister() cache.GenericLister {
	if p.cached.Informer().HasSynced() {
		return p.cached.Lister()
	}
	return p.live
}

// alwaysSynced keeps the plugin from waiting for a cache that Lister does not need.
type alwaysSynced struct{ cache.SharedIndexInformer }

func (alwaysSynced) HasSynced() bool { return true }

// liveLister reads from the host cluster.
type liveLister struct {
	client    dynamic.Interface
	resource  schema.GroupVersionResource
	namespace string
}

func (l liveLister) ByNamespace(namespace string) cache.GenericNamespaceLister {
	l.namespace = namespace
	return l
}

func (l liveLister) Get(name string) (runtime.Object, error) {
	ctx, cancel := context.WithTimeout(context.Background(), hostTimeout)
	defer cancel()
	object, err := l.client.Resource(l.resource).Namespace(l.namespace).Get(ctx, name, metav1.GetOptions{})
	return object, l.explain(err)
}

func (l liveLister) List(selector labels.Selector) ([]runtime.Object, error) {
	ctx, cancel := context.WithTimeout(context.Background(), hostTimeout)
	defer cancel()
	list, err := l.client.Resource(l.resource).Namespace(l.namespace).List(ctx, metav1.ListOptions{LabelSelector: selector.String()})
	if err != nil {
		return nil, l.explain(err)
	}
	return meta.ExtractList(list)
}

func (l liveLister) explain(err error) error {
	if !apierrors.IsForbidden(err) {
		return err
	}
	return fmt.Errorf("peer-apiserver may not read the policy's parameters; grant it get, list and watch on %s (see docs/admission.md): %w",
		l.resource.GroupResource(), err)
}
