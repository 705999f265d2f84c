package revocation

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// loadTimeout is short, so that a read that went to a frozen etcd member is soon tried on another.
	loadTimeout = 2 * time.Second
	retryPause  = 100 * time.Millisecond
)

// Source fills a List straight from etcd, and not through the API. So a replica has the list before
// it serves its first request, and follows it until it has served its last.
type Source struct {
	Client *clientv3.Client
	// Prefix is the etcd directory of the Revocations, with no slash at its end.
	Prefix string
	// Transformer decrypts them. It may be nil.
	Transformer value.Transformer
	List        *List

	// decoded spares a load the decoding of what has not changed.
	decoded map[version]*v1alpha1.Revocation
}

type version struct {
	key      string
	revision int64
}

func versionOf(stored *mvccpb.KeyValue) version {
	return version{string(stored.Key), stored.ModRevision}
}

// Load reads all Revocations. If some cannot be decoded, it puts the others into force and returns an error.
func (s *Source) Load(ctx context.Context) error {
	response, err := s.Client.Get(ctx, s.Prefix+"/", clientv3.WithPrefix())
	if err != nil {
		return fmt.Errorf("reading the Revocations: %w", err)
	}
	var all []*v1alpha1.Revocation
	var errs []error
	decoded := map[version]*v1alpha1.Revocation{}
	for _, stored := range response.Kvs {
		r, err := s.decode(ctx, stored)
		if err != nil {
			errs = append(errs, fmt.Errorf("decoding %s: %w", stored.Key, err))
			continue
		}
		all, decoded[versionOf(stored)] = append(all, r), r
	}
	s.decoded = decoded
	s.List.Replace(all)
	return errors.Join(errs...)
}

func (s *Source) decode(ctx context.Context, stored *mvccpb.KeyValue) (r *v1alpha1.Revocation, err error) {
	if known := s.decoded[versionOf(stored)]; known != nil {
		return known, nil
	}
	data := stored.Value
	if s.Transformer != nil {
		if data, _, err = s.Transformer.TransformFromStorage(ctx, data, value.DefaultContext(stored.Key)); err != nil {
			return nil, err
		}
	}
	r = &v1alpha1.Revocation{}
	err = runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), data, r)
	r.ManagedFields = nil
	return r, err
}

// Follow loads the list again after each change, until ctx ends.
func (s *Source) Follow(ctx context.Context) {
	stale := make(chan struct{}, 1)
	markStale := func() {
		select {
		case stale <- struct{}{}:
		default:
		}
	}
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() {
		lease.NewChanges(s.Client, s.Prefix).Run(ctx, func(string, int64) { markStale() }, func(int64) { markStale() })
	})
	for failing := false; ; {
		select {
		case <-stale:
		case <-ctx.Done():
			return
		}
		loading, cancel := context.WithTimeout(ctx, loadTimeout)
		err := s.Load(loading)
		cancel()
		if err != nil && ctx.Err() == nil {
			if !failing {
				klog.FromContext(ctx).Error(err, "The list of revoked certificates may be out of date; retrying")
			}
			time.AfterFunc(retryPause, markStale)
		}
		failing = err != nil
	}
}
