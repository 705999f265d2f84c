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

// host gives a cloud its clients, and finds the real Services and Nodes, of which
// clouds read more than a balancer's spec holds.
type host struct {
	present   bool
	config    *rest.Config
	client    kubernetes.Interface
	informers informers.SharedInformerFactory

	// Each starts its informer at first use, so that a server which balances only
	// over peers watches neither kind.
	services, nodes func() cache.SharedIndexInformer
}

var _ cloudprovider.ControllerClientBuilder = (*host)(nil)

func newHost(config *rest.Config, stop <-chan struct{}) (*host, error) {
	h := &host{present: config != nil, config: config}
	if !h.present {
		// Clouds insist on a client, if only to record events.
		h.config = &rest.Config{Host: "http://standalone.invalid", Transport: &http.Transport{
			DialContext: func(context.Context, string, string) (net.Conn, error) {
				return nil, errors.New("a standalone server has no host cluster")
			},
		}}
	}
	own := rest.CopyConfig(h.config)
	own.ContentType = runtime.ContentTypeProtobuf
	// Its reads are one to a cloud call at most, and those are bounded already.
	own.QPS, own.RateLimiter = -1, nil
	var err error
	if h.client, err = kubernetes.NewForConfig(own); err != nil {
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

// service returns the Service, or nil if there is none. The cache may lag behind
// the one that the binding was made from, so a copy that is not fresh is read anew.
func (h *host) service(ctx context.Context, namespace, name string, fresh func(*corev1.Service) bool) (*corev1.Service, error) {
	if !h.present {
		return nil, nil
	}
	if cached, err := corelisters.NewServiceLister(h.services().GetIndexer()).Services(namespace).Get(name); err == nil && fresh(cached) {
		return cached, nil
	}
	return orNil(h.client.CoreV1().Services(namespace).Get(ctx, name, metav1.GetOptions{}))
}

// node is like service, but waits for the cache: without it one call would read every Node.
func (h *host) node(ctx context.Context, name string, fresh func(*corev1.Node) bool) (*corev1.Node, error) {
	if !h.present {
		return nil, nil
	}
	informer := h.nodes()
	if !informer.HasSynced() && !cache.WaitFor(ctx, "", informer.HasSyncedChecker()) {
		return nil, errors.New("the host cluster has not listed its Nodes")
	}
	if cached, err := corelisters.NewNodeLister(informer.GetIndexer()).Get(name); err == nil && fresh(cached) {
		return cached, nil
	}
	return orNil(h.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{}))
}

func orNil[T any](object *T, err error) (*T, error) {
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read from the host cluster: %w", err)
	}
	return object, nil
}

func (h *host) Config(name string) (*rest.Config, error) { return h.ConfigOrDie(name), nil }

func (h *host) ConfigOrDie(name string) *rest.Config {
	return rest.AddUserAgent(rest.CopyConfig(h.config), name)
}

func (h *host) Client(name string) (kubernetes.Interface, error) {
	return kubernetes.NewForConfig(h.ConfigOrDie(name))
}

func (h *host) ClientOrDie(name string) kubernetes.Interface {
	return kubernetes.NewForConfigOrDie(h.ConfigOrDie(name))
}
