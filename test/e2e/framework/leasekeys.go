//go:build e2e

package framework

import (
	"context"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// LeaseKeys are the etcd keys that keep one peer alive, counted by kind.
type LeaseKeys struct{ Stream, Plain int }

// LeaseKeys shows how a peer in the namespace "default" holds its lease, which the API does not tell. store is
// a client of the server's etcd.
func (s *Server) LeaseKeys(ctx context.Context, store *clientv3.Client, name string) (keys LeaseKeys, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	peer, err := s.Direct.Peering.PeerEndpoints(metav1.NamespaceDefault).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return keys, err
	}
	prefix := fmt.Sprintf("/peer-apiserver/leases/%s/", peer.UID)
	stored, err := store.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return keys, err
	}
	for _, pair := range stored.Kvs {
		if strings.HasPrefix(string(pair.Key), prefix+"stream-") {
			keys.Stream++
		} else {
			keys.Plain++
		}
	}
	return keys, nil
}

// HasLeaseKeys returns nil if each of the peers has exactly those keys.
func (s *Server) HasLeaseKeys(ctx context.Context, store *clientv3.Client, want LeaseKeys, names ...string) error {
	for _, name := range names {
		if got, err := s.LeaseKeys(ctx, store, name); err != nil {
			return err
		} else if got != want {
			return fmt.Errorf("%s has the lease keys %+v, want %+v", name, got, want)
		}
	}
	return nil
}
