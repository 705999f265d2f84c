package election

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/sets"
)

var (
	errDeposed   = errors.New("the election key is gone")
	errOutranked = errors.New("another replica can run more of the control loops")
)

// standing is where the winner of an election stands among the candidates.
type standing struct {
	// stepDown is why it must not lead, or nil.
	stepDown error
	// revision is that of etcd when the candidates were read.
	revision int64
}

// readStanding returns an error if it cannot tell, which is no reason to step down.
func (e *Elector) readStanding(ctx context.Context, ownKey string) (standing, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*renewPeriod)
	defer cancel()
	list, err := e.Client.Get(ctx, e.Prefix+"/", clientv3.WithPrefix())
	if err != nil {
		return standing{}, err
	}
	values := map[string]string{}
	for _, kv := range list.Kvs {
		values[string(kv.Key)] = string(kv.Value)
	}
	if _, present := values[ownKey]; !present {
		return standing{stepDown: errDeposed}, nil
	}
	var rivals []rival
	for _, kv := range list.Kvs {
		if key := string(kv.Key); key == ownKey || !strings.HasPrefix(key, e.candidates()+"/") {
			continue
		}
		switch rank, _ := strconv.Atoi(string(kv.Value)); {
		case rank > e.Rank:
			return standing{stepDown: errOutranked}, nil
		case rank == e.Rank:
			var r rival
			if names, published := values[e.providersKey(clientv3.LeaseID(kv.Lease))]; published {
				r.providers = sets.New(strings.Fields(names)...)
			}
			rivals = append(rivals, r)
		}
	}
	missing, err := e.missingProvider(ctx, rivals)
	if missing != "" {
		return standing{stepDown: fmt.Errorf("a binding uses the provider %q, which this replica lacks; giving way to another", missing)}, nil
	}
	return standing{revision: list.Header.Revision}, err
}

// awaitStepDown returns why the leader should stop: its key is gone, or another candidate should lead.
func (e *Elector) awaitStepDown(ctx context.Context, ownKey string, term *Term) error {
	for ctx.Err() == nil {
		now, err := e.readStanding(ctx, ownKey)
		if now.stepDown != nil {
			return now.stepDown
		}
		if err != nil {
			// Retry. If etcd stays unreachable, renew ends the term.
			pause(ctx)
			continue
		}
		watchCtx, stop := context.WithCancel(clientv3.WithRequireLeader(ctx))
		select {
		case <-e.Client.Watch(watchCtx, e.candidates()+"/", clientv3.WithPrefix(), clientv3.WithRev(now.revision+1)):
		case <-term.bindingsChanged:
			// Each look may list all bindings, so take a burst of changes together.
			pause(ctx)
		}
		stop()
	}
	return ctx.Err()
}

func pause(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(renewPeriod):
	}
}
