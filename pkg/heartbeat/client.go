package heartbeat

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// ListWatcher lists and watches the PeerEndpoints of one namespace. It is the part of Client that
// WatchPeers needs.
type ListWatcher interface {
	List(ctx context.Context, options metav1.ListOptions) (*v1alpha1.PeerEndpointList, error)
	Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error)
}

// Client reads and writes the PeerEndpoints of one namespace. The generated clientset's
// PeeringV1alpha1().PeerEndpoints(namespace) implements it. This package does not import that
// clientset, because it links every Kubernetes API and doubles the size of a small program.
//
// Its methods may be called from several goroutines at once. That includes CreateLease itself, while
// an answer is overdue.
type Client interface {
	ListWatcher
	Get(ctx context.Context, name string, options metav1.GetOptions) (*v1alpha1.PeerEndpoint, error)
	Create(ctx context.Context, peer *v1alpha1.PeerEndpoint, options metav1.CreateOptions) (*v1alpha1.PeerEndpoint, error)
	Update(ctx context.Context, peer *v1alpha1.PeerEndpoint, options metav1.UpdateOptions) (*v1alpha1.PeerEndpoint, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, options metav1.PatchOptions, subresources ...string) (*v1alpha1.PeerEndpoint, error)
	CreateLease(ctx context.Context, name string, lease *v1alpha1.PeerLease, options metav1.CreateOptions) (*v1alpha1.PeerLease, error)
}
