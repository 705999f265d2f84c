package plugin

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// readers bounds the requests in flight.
	readers = 16
	// liveTimeout allows for a change of leader.
	liveTimeout = 20 * time.Second
)

// liveGetter reads a binding's backends subresource.
type liveGetter func(ctx context.Context, namespace, name string) (*v1alpha1.LBBindingBackends, error)

// getLive retries for ten seconds while there is no leader, as the server's Retry-After asks.
func (e *env) getLive(ctx context.Context, namespace, name string) (*v1alpha1.LBBindingBackends, error) {
	return e.client.LBBindings(namespace).GetBackends(ctx, name, metav1.GetOptions{})
}

// liveWithoutRetries is for status, which is wanted most when there is no leader, and then must not
// spend ten seconds on each binding.
func liveWithoutRetries(client rest.Interface) liveGetter {
	return func(ctx context.Context, namespace, name string) (*v1alpha1.LBBindingBackends, error) {
		live := &v1alpha1.LBBindingBackends{}
		return live, client.Get().Namespace(namespace).Resource("lbbindings").Name(name).SubResource("backends").MaxRetries(0).Do(ctx).Into(live)
	}
}

// readLive sets live or liveErr in each view. It sets neither on a 404 or 403, which is what an
// older leader, or the roles that came with one, give.
func readLive(ctx context.Context, views []bindingView, get liveGetter) {
	var group errgroup.Group
	group.SetLimit(readers)
	for i := range views {
		b := &views[i]
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, liveTimeout)
			defer cancel()
			live, err := get(ctx, b.binding.Namespace, b.binding.Name)
			switch {
			case err == nil:
				b.live = make(map[string]*v1alpha1.BackendStatus, len(live.Backends))
				for i := range live.Backends {
					b.live[live.Backends[i].Name] = &live.Backends[i]
				}
			case !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err):
				b.liveErr = err
			}
			return nil
		})
	}
	_ = group.Wait()
}
