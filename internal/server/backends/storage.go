// Package backends serves lbbindings/NAME/backends. Only the leader's binding controller has the
// answer, so Storage asks that, and on the other replicas Router forwards the request to the leader.
package backends

import (
	"context"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Subresource is the last element of the path.
const Subresource = "backends"

const (
	// catchUpTimeout is how long a request waits for the controller to hear of a new binding.
	catchUpTimeout  = time.Second
	catchUpInterval = 25 * time.Millisecond
)

// View is the binding controller's Backends method.
type View func(ctx context.Context, namespace, name string) (*v1alpha1.LBBindingBackends, error)

// Local is this replica's own view, which it has only while it leads. The zero value has none.
type Local struct{ term atomic.Pointer[term] }

type term struct {
	view  View
	valid func() bool
}

// Lead answers from view until ctx ends, whenever valid says that this replica still leads.
func (l *Local) Lead(ctx context.Context, view View, valid func() bool) {
	t := &term{view, valid}
	l.term.Store(t)
	context.AfterFunc(ctx, func() { l.term.CompareAndSwap(t, nil) })
}

// view returns nil unless this replica leads.
func (l *Local) view() View {
	if t := l.term.Load(); t != nil && t.valid() {
		return t.view
	}
	return nil
}

// Storage is the subresource's REST storage.
type Storage struct {
	Local *Local
	// Bindings is the storage of lbbindings.
	Bindings rest.Getter
}

// New implements rest.Storage.
func (Storage) New() runtime.Object { return &v1alpha1.LBBindingBackends{} }

// Destroy implements rest.Storage.
func (Storage) Destroy() {}

// Get implements rest.Getter. It answers 404 only if etcd has no such binding, because
// kubectl-peering takes a 404 to mean that it must do without the balancer's verdicts.
func (s Storage) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	backends, err := s.ask(ctx, name)
	if !isBehind(err) {
		return backends, err
	}
	if _, err := s.Bindings.Get(ctx, name, &metav1.GetOptions{}); err != nil {
		return nil, err
	}
	// The timeout ends the polling, but not a call that is under way.
	_ = wait.PollUntilContextTimeout(ctx, catchUpInterval, catchUpTimeout, false, func(context.Context) (bool, error) {
		backends, err = s.ask(ctx, name)
		return !isBehind(err), nil
	})
	switch {
	case apierrors.IsNotFound(err):
		return nil, unavailable("the leader has yet to see this binding")
	case apierrors.IsServiceUnavailable(err):
		return nil, unavailable(err.Error())
	}
	return backends, err
}

func (s Storage) ask(ctx context.Context, name string) (*v1alpha1.LBBindingBackends, error) {
	view := s.Local.view()
	if view == nil {
		return nil, unavailable(notLeading)
	}
	return view(ctx, request.NamespaceValue(ctx), name)
}

// isBehind tells whether the error may only mean that the controller has not caught up with etcd.
func isBehind(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsServiceUnavailable(err)
}

// unavailable is a 503 with Retry-After.
func unavailable(message string) error {
	err := apierrors.NewServiceUnavailable(message)
	err.ErrStatus.Details = &metav1.StatusDetails{RetryAfterSeconds: 1}
	return err
}
