package lease

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"
)

// progressRetry is how soon to ask again for a watch's progress. etcd ignores the request while the
// watch is behind, and a member that lags answers with an older revision.
const progressRetry = 10 * time.Millisecond

// listTimeout is ample for the keys of 100,000 peers.
const listTimeout = 5 * time.Second

// Changes watches which objects under a prefix are written, and knows up to which revision it has
// seen them all. It decodes none of them.
type Changes struct {
	client *clientv3.Client
	// watcher has a gRPC stream to itself, since etcd reports progress only for a whole stream.
	watcher  clientv3.Watcher
	prefix   string
	revision atomic.Int64
	advanced chan struct{}

	mu sync.Mutex
	// lastWrites has the revision at which each object that exists was last written.
	lastWrites map[string]int64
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
			revision, err := c.list(ctx)
			if err != nil {
				return
			}
			missed(revision)
			c.advance(revision)
		}
		resumable = c.watch(ctx, changed)
	}, retryPause)
}

// list fills lastWrites, and returns the revision that it is from.
func (c *Changes) list(ctx context.Context) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	response, err := c.client.Get(ctx, c.prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastWrites = make(map[string]int64, len(response.Kvs))
	for _, kv := range response.Kvs {
		c.lastWrites[string(kv.Key[len(c.prefix):])] = kv.ModRevision
	}
	return response.Header.Revision, nil
}

// note records an event, and returns its key after the prefix.
func (c *Changes) note(event *clientv3.Event) string {
	key := string(event.Kv.Key[len(c.prefix):])
	c.mu.Lock()
	defer c.mu.Unlock()
	if event.Type == clientv3.EventTypeDelete {
		delete(c.lastWrites, key)
	} else {
		c.lastWrites[key] = event.Kv.ModRevision
	}
	return key
}

// LastWrite returns the revision at which an object was last written, as of Revision or later. It is 0
// if there is no such object.
func (c *Changes) LastWrite(key string) int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lastWrites[key]
}

// watch returns when the watch breaks, and tells whether another can go on from where it ended.
func (c *Changes) watch(ctx context.Context, changed func(key string, revision int64)) (resumable bool) {
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for response := range c.watcher.Watch(ctx, c.prefix, clientv3.WithPrefix(), clientv3.WithRev(c.Revision()+1)) {
		for _, event := range response.Events {
			changed(c.note(event), event.Kv.ModRevision)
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
