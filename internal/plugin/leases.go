package plugin

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// secondsLeft has an entry for each peer whose lease could be read.
type secondsLeft map[*v1alpha1.PeerEndpoint]int32

// readLeases returns what it could read, along with the first error.
func (e *env) readLeases(ctx context.Context, views []bindingView) (secondsLeft, error) {
	var (
		group errgroup.Group
		mu    sync.Mutex
		left  = secondsLeft{}
		seen  = map[*v1alpha1.PeerEndpoint]bool{}
	)
	group.SetLimit(readers)
	for _, b := range views {
		for _, backend := range b.backends {
			peer := backend.peer
			if seen[peer] || !holdsLease(peer) {
				continue
			}
			seen[peer] = true
			group.Go(func() error {
				lease, err := e.client.PeerEndpoints(peer.Namespace).GetLease(ctx, peer.Name, metav1.GetOptions{})
				if apierrors.IsNotFound(err) {
					return nil
				}
				if err != nil {
					return err
				}
				mu.Lock()
				defer mu.Unlock()
				left[peer] = lease.Status.RemainingSeconds
				return nil
			})
		}
	}
	return left, group.Wait()
}

func holdsLease(peer *v1alpha1.PeerEndpoint) bool {
	return peer.Spec.Lease != nil && peer.Status.Lease != nil && peer.Status.Lease.EndTime == nil
}
