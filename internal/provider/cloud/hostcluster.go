package cloud

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	cloudprovider "k8s.io/cloud-provider"
)

// hostCluster gives a cloud its Kubernetes clients. It also looks up the real Services and
// Nodes, because clouds read fields of them that a provider.Spec does not have.
type hostCluster struct {
	// exists is false for a standalone server.
	exists    bool
	config    *rest.Config
	client    kubernetes.Interface
	informers informers.SharedInformerFactory

	// These start their informer on first use, so that a server whose bindings select only
	// peers watches neither Services nor Nodes.
	services, nodes func() cache.SharedIndexInformer
}

var _ cloudprovider.ControllerClientBuilder = (*hostCluster)(nil)

func newHostCluster(config *rest.Config, stop <-chan struct{}) (*hostCluster, error) {
	h := &hostCluster{exists: config != nil, config: config}
	if !h.exists {
		// Clouds require a client, if only to record events. Give them one whose requests all
		// fail.
		h.config = &rest.Config{Host: "http://standalone.invalid", Transport: &http.Transport{
			DialContext: func(context.Context, string, string) (net.Conn, error) {
				return nil, errors.New("a standalone server has no host cluster")
			},
		}}
	}
	clientConfig := rest.CopyConfig(h.config)
	clientConfig.ContentType = runtime.ContentTypeProtobuf
	// No client-side rate limit: this client only reads for a cloud call, and those calls are
	// already limited.
	clientConfig.QPS, clientConfig.RateLimiter = -1, nil
	var err error
	if h.client, err = kubernetes.NewForConfig(clientConfig); err != nil {
		return nil, fmt.Errorf("make a client for the host cluster: %w", err)
	}
	h.informers = informers.NewSharedInformerFactory(h.client, 0)
	lazily := func(informer func() cache.SharedIndexInformer) func() cache.SharedIndexInformer {
		return sync.OnceValue(func() cache.SharedIndexInformer {
			defer h.informers.Start(stop)
			return informer()
		})
	}
	h.services = lazily(func() cache.SharedIndexInformer { return h.informers.Core().V1().Services().Informer() })
	h.nodes = lazily(func() cache.SharedIndexInformer { return h.informers.Core().V1().Nodes().Informer() })
	return h, nil
}

// service returns the Service, or nil if there is none. This cache may be older than the
// Service controller's, from which the binding was made. So if upToDate rejects the cached
// copy, the Service is read from the API server.
func (h *hostCluster) service(ctx context.Context, namespace, name string, upToDate func(*corev1.Service) bool) (*corev1.Service, error) {
	if !h.exists {
		return nil, nil
	}
	if cached, err := corelisters.NewServiceLister(h.services().GetIndexer()).Services(namespace).Get(name); err == nil && upToDate(cached) {
		return cached, nil
	}
	return nilIfNotFound(h.client.CoreV1().Services(namespace).Get(ctx, name, metav1.GetOptions{}))
}

// node is like service, but waits for the cache to sync. Otherwise the first call would make
// one API request for each Node.
func (h *hostCluster) node(ctx context.Context, name string, upToDate func(*corev1.Node) bool) (*corev1.Node, error) {
	if !h.exists {
		return nil, nil
	}
	informer := h.nodes()
	if !informer.HasSynced() && !cache.WaitFor(ctx, "", informer.HasSyncedChecker()) {
		return nil, errors.New("timed out waiting for the list of the host cluster's Nodes")
	}
	if cached, err := corelisters.NewNodeLister(informer.GetIndexer()).Get(name); err == nil && upToDate(cached) {
		return cached, nil
	}
	return nilIfNotFound(h.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{}))
}

func nilIfNotFound[T any](object *T, err error) (*T, error) {
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read from the host cluster: %w", err)
	}
	return object, nil
}

func (h *hostCluster) Config(name string) (*rest.Config, error) { return h.ConfigOrDie(name), nil }

func (h *hostCluster) ConfigOrDie(name string) *rest.Config {
	return rest.AddUserAgent(rest.CopyConfig(h.config), name)
}

func (h *hostCluster) Client(name string) (kubernetes.Interface, error) {
	return kubernetes.NewForConfig(h.ConfigOrDie(name))
}

func (h *hostCluster) ClientOrDie(name string) kubernetes.Interface {
	return kubernetes.NewForConfigOrDie(h.ConfigOrDie(name))
}
