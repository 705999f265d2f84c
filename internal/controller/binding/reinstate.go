package binding

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// reinstateTimeout bounds how long bindings that wait for Nodes hold up the others.
const reinstateTimeout = 3 * time.Second

// reinstate gives a provider that starts empty the balancers that it had, before
// its workers start. Otherwise a binding that was refused a listener could take it
// from the incumbent, and with it another namespace's clients.
func (c *Controller) reinstate(ctx context.Context, l *lane) {
	type incumbent struct {
		entry *entry
		spec  *v1alpha1.LBBindingSpec
	}
	var incumbents []incumbent
	c.mu.Lock()
	for _, e := range c.entries {
		if e.lane == l && e.applied != nil && !deleting(e.binding) {
			e.work.generation = e.binding.Generation
			incumbents = append(incumbents, incumbent{e, e.applied})
		}
	}
	c.mu.Unlock()

	// Failures are left to the workers, which try again and report.
	deadline := time.Now().Add(reinstateTimeout)
	_ = wait.PollUntilContextCancel(ctx, nodesRetry, true, func(ctx context.Context) (bool, error) {
		incumbents = slices.DeleteFunc(incumbents, func(i incumbent) bool { return !c.apply(ctx, i.entry, i.spec).skipped })
		return len(incumbents) == 0 || time.Now().After(deadline), nil
	})
}
