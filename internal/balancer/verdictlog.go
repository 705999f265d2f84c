package balancer

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// verdictLogPause lets a burst of changes share one question to the data plane.
const verdictLogPause = 100 * time.Millisecond

// loggedVerdicts has the verdict that each of a balancer's servers had when it was last looked at.
type loggedVerdicts map[hostlb.ServerID]v1alpha1.CheckVerdict

// logVerdicts logs each backend that starts to pass or to fail, until ctx ends. The leader logs
// that too, but not while it is away, and not for each host.
func logVerdicts(ctx context.Context, plane hostlb.Provider, changes *changeLog) {
	var cursor string
	var logged map[string]loggedVerdicts
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		// Neither call can fail.
		changed, _ := changes.poll(ctx, protocol.Changes{Cursor: cursor})
		refs, _ := plane.List(ctx)
		// A new map leaves out the balancers that were deleted, or have lost their check.
		next := map[string]loggedVerdicts{}
		for _, ref := range refs {
			if spec := plane.Spec(ref.ID); spec == nil || spec.HealthCheck == nil {
				continue
			}
			next[ref.ID] = logged[ref.ID]
			if _, named := slices.BinarySearch(changed.IDs, ref.ID); !named && !changed.All {
				continue
			}
			// After an error, the driver announces a change once it can tell again.
			if servers, err := plane.Observe(ctx, ref.ID); err == nil {
				next[ref.ID] = logNewVerdicts(ctx, ref, logged[ref.ID], servers)
			}
		}
		cursor, logged = changed.Cursor, next
	}, verdictLogPause)
}

func logNewVerdicts(ctx context.Context, ref provider.Ref, before loggedVerdicts, servers []hostlb.Observation) loggedVerdicts {
	now := make(loggedVerdicts, len(servers))
	for _, s := range servers {
		now[s.ServerID] = s.Check
		if s.Check != before[s.ServerID] && (s.Check == v1alpha1.CheckPassing || s.Check == v1alpha1.CheckFailing) {
			klog.FromContext(ctx).Info("Health check changed", "binding", klog.KRef(ref.Namespace, ref.Name),
				"backend", s.Backend, "port", s.Listener, "verdict", s.Check, "message", s.Message)
		}
	}
	return now
}
