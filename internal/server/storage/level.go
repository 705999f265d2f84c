package storage

import (
	"context"
	"fmt"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
)

// levelKey holds the highest API level that a user has chosen a feature of. It is absent at the
// first level. Nothing lowers it, since another replica may be about to store such a feature.
const levelKey = "api-level"

// StoredLevel is the API level that the storage uses, as read at one moment.
type StoredLevel struct {
	key   string
	value string
	// changedAt is the revision of the key's last change, or 0 if it is absent. readAt is that of the read.
	changedAt, readAt int64
}

// ReadLevel reads the API level that the storage uses.
func (s *Store) ReadLevel(ctx context.Context) (StoredLevel, error) {
	stored := StoredLevel{key: s.Key(levelKey), value: strconv.Itoa(int(apilevel.First))}
	response, err := s.Control.Get(ctx, stored.key)
	if err != nil {
		return stored, s.unreachable(err)
	}
	stored.readAt = response.Header.Revision
	if len(response.Kvs) > 0 {
		stored.value, stored.changedAt = string(response.Kvs[0].Value), response.Kvs[0].ModRevision
	}
	return stored, nil
}

// Usable returns the level, or an error if this build would damage the storage.
func (l StoredLevel) Usable() (apilevel.Level, error) {
	number, err := strconv.Atoi(l.value)
	if err != nil {
		return 0, fmt.Errorf("the etcd key %s must hold an API level, but has %.32q", l.key, l.value)
	}
	if apilevel.Level(number) > apilevel.Current {
		return 0, fmt.Errorf("the storage uses API level %d (etcd key %s), and this release knows only level %d, so it would drop fields: "+
			`run the newer release, or see "Rolling back" in its docs/upgrading.md`, number, l.key, apilevel.Current)
	}
	return apilevel.Level(number), nil
}

// RaiseLevel records that the storage uses at least this level.
func (s *Store) RaiseLevel(ctx context.Context, level apilevel.Level) error {
	for {
		stored, err := s.ReadLevel(ctx)
		if err != nil {
			return err
		}
		if current, err := stored.Usable(); err != nil || current >= level {
			return err
		}
		// A newer replica may be raising it further at this moment.
		unchanged := clientv3.Compare(clientv3.ModRevision(stored.key), "=", stored.changedAt)
		response, err := s.Control.Txn(ctx).If(unchanged).Then(clientv3.OpPut(stored.key, strconv.Itoa(int(level)))).Commit()
		if err != nil || response.Succeeded {
			return err
		}
	}
}

// AwaitUnusableLevel returns an error once the storage's level is above this build's, or ctx ends.
// The gate of a newer replica cannot prevent that while this one is not registered, as when it is starting.
func (s *Store) AwaitUnusableLevel(ctx context.Context) error {
	return wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		readCtx, stop := context.WithTimeout(ctx, 5*time.Second)
		defer stop()
		stored, err := s.ReadLevel(readCtx)
		if err != nil {
			return false, nil // The readiness checks report an etcd that does not answer.
		}
		if _, err := stored.Usable(); err != nil {
			return false, err
		}
		watchCtx, stopWatching := context.WithCancel(clientv3.WithRequireLeader(ctx))
		defer stopWatching()
		<-s.Control.Watch(watchCtx, stored.key, clientv3.WithRev(stored.readAt+1))
		return false, nil
	})
}
