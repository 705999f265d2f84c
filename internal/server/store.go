package server

import (
	"context"
	"fmt"
	"net"
	"path"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"k8s.io/apiserver/pkg/server/egressselector"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// store is the server's own access to etcd, beside that of the registry.
type store struct {
	prefix string
	// embedded is nil when etcd is external.
	embedded *embedded.Etcd
	leases   *lease.Store
	// control is kept apart from the heartbeats, so that their load cannot cost the election.
	control *clientv3.Client
}

func (s *store) key(elements ...string) string {
	return path.Join(append([]string{"/", s.prefix}, elements...)...)
}

// openStore starts etcd if it is embedded, and points the storage options at it.
func (s *Server) openStore(ctx context.Context) (err error) {
	options := s.options.API.Etcd
	config := &options.StorageConfig
	s.store.prefix = config.Prefix
	// With no host there is no collector, and a foreground delete would wait for ever.
	options.EnableGarbageCollection = options.EnableGarbageCollection && !s.options.Standalone

	config.Codec, config.EncodeVersioner, err = serverstorage.NewStorageCodec(serverstorage.StorageCodecConfig{
		StorageMediaType:  options.DefaultStorageMediaType,
		StorageSerializer: codecs,
		StorageVersion:    v1alpha1.SchemeGroupVersion,
		MemoryVersion:     peering.SchemeGroupVersion,
	})
	if err != nil {
		return fmt.Errorf("--storage-media-type: %w", err)
	}
	if s.options.embeddedEtcd() {
		if s.store.embedded, err = embedded.Start(ctx, s.options.DataDir); err != nil {
			return err
		}
		s.onClose(s.store.embedded.Close)
		s.tasks = append(s.tasks, s.store.embedded.Maintain)
		config.Transport.ServerList = []string{s.store.embedded.Endpoint()}
	}
	return nil
}

// connectStore dials etcd, the way that the registry does.
func (s *Server) connectStore(egress *egressselector.EgressSelector) error {
	config := s.options.API.Etcd.StorageConfig.Transport
	if egress != nil {
		config.EgressLookup = egress.Lookup
	}
	heartbeats, err := s.dialEtcd(config)
	if err != nil {
		return err
	}
	s.store.leases = lease.NewStore(heartbeats, s.store.key("leases"), registerMetrics)
	s.store.control, err = s.dialEtcd(config)
	return err
}

func (s *Server) dialEtcd(config storagebackend.TransportConfig) (*clientv3.Client, error) {
	// A restarted etcd refreshes every lease once. With gRPC's own backoff, which
	// grows to two minutes, we would be back too late to keep them.
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, time.Second
	clientConfig := clientv3.Config{
		Endpoints:            config.ServerList,
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 3 * time.Second,
		DialOptions:          []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 5 * time.Second})},
		Logger:               zap.NewNop(),
	}
	if config.CertFile != "" || config.KeyFile != "" || config.TrustedCAFile != "" {
		info := transport.TLSInfo{CertFile: config.CertFile, KeyFile: config.KeyFile, TrustedCAFile: config.TrustedCAFile}
		var err error
		if clientConfig.TLS, err = info.ClientConfig(); err != nil {
			return nil, fmt.Errorf("etcd client certificates: %w", err)
		}
	}
	if config.EgressLookup != nil {
		dial, err := config.EgressLookup(egressselector.Etcd.AsNetworkContext())
		if err != nil {
			return nil, err
		}
		if dial != nil {
			clientConfig.DialOptions = append(clientConfig.DialOptions, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				return dial(ctx, "tcp", address)
			}))
		}
	}
	client, err := clientv3.New(clientConfig)
	if err != nil {
		return nil, fmt.Errorf("etcd at %s: %w", strings.Join(config.ServerList, ", "), err)
	}
	s.onClose(func() { _ = client.Close() })
	return client, nil
}
