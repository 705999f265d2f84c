package lease

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"
)

// progressRetry is how soon to ask again for a watch's progress. etcd ignores the request while the
// watch is behind, and a member that lags answers with an older revision.
const progressRetry = 10 * time.Millisecond

// Changes watches which objects under a prefix are written, and knows up to which revision it has
// seen them all. It decodes none of them.
type Changes struct {
	client *clientv3.Client
	// watcher has a gRPC stream to itself, since etcd reports progress only for a whole stream.
	watcher  clientv3.Watcher
	prefix   string
	revision atomic.Int64
	advanced chan struct{}
}

// NewChanges contacts nobody.
func NewChanges(client *clientv3.Client, keyPrefix string) *Changes {
	return &Changes{
		client: client, prefix: asDirectory(keyPrefix), advanced: make(chan struct{}, 1),
		watcher: clientv3.NewWatcher(client),
	}
}

// Run calls changed for each write or deletion, with the key after the prefix, until ctx ends. It calls
// missed at the start, and when etcd has compacted changes away: any object may have changed up to that revision.
func (c *Changes) Run(ctx context.Context, changed func(key string, revision int64), missed func(revision int64)) {
	defer c.watcher.Close()
	var resumable bool
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if !resumable {
			reading, cancel := context.WithTimeout(ctx, renewTimeout)
			defer cancel()
			response, err := c.client.Get(reading, c.prefix, clientv3.WithCountOnly())
			if err != nil {
				return
			}
			missed(response.Header.Revision)
			c.advance(response.Header.Revision)
		}
		resumable = c.watch(ctx, changed)
	}, retryPause)
}

// watch returns when the watch breaks, and tells whether another can go on from where it ended.
func (c *Changes) watch(ctx context.Context, changed func(key string, revision int64)) (resumable bool) {
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for response := range c.watcher.Watch(ctx, c.prefix, clientv3.WithPrefix(), clientv3.WithRev(c.Revision()+1)) {
		for _, event := range response.Events {
			changed(strings.TrimPrefix(string(event.Kv.Key), c.prefix), event.Kv.ModRevision)
		}
		switch {
		case response.Err() != nil:
			return response.CompactRevision == 0
		case response.IsProgressNotify():
			c.advance(response.Header.Revision)
		case len(response.Events) > 0:
			// Not the header's revision, which is ahead of the events while the watch catches up.
			c.advance(response.Events[len(response.Events)-1].Kv.ModRevision)
		}
	}
	return true
}

func (c *Changes) advance(revision int64) {
	c.revision.Store(max(revision, c.Revision()))
	select {
	case c.advanced <- struct{}{}:
	default:
	}
}

// Revision is the one up to which Run has reported every change.
func (c *Changes) Revision() int64 { return c.revision.Load() }

// Await returns once Revision has reached revision. Only one goroutine may call it at a time.
func (c *Changes) Await(ctx context.Context, revision int64) error {
	for c.Revision() < revision {
		// The context's metadata picks the gRPC stream, so it must match the watch's.
		if err := c.watcher.RequestProgress(clientv3.WithRequireLeader(ctx)); err != nil {
			return err
		}
		for retry := time.After(progressRetry); retry != nil && c.Revision() < revision; {
			select {
			case <-c.advanced:
			case <-retry:
				retry = nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
	return nil
}
