// Package storage makes the clients of etcd for leases and the election. k8s.io/apiserver makes its
// own clients for the API objects.
package storage

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"path"
	"strings"
	"time"

	etcdtransport "go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apiserver/pkg/server/egressselector"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/lease"
	"github.com/peer-apiserver/peer-apiserver/internal/server/etcdmembers"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	clusterNameKey = "cluster-name"
	// LeasesKey is the prefix of the keys that say which peers are alive.
	LeasesKey = "leases"
)

// Store is the server's direct access to etcd.
type Store struct {
	// Leases is for heartbeats. Connect sets it.
	Leases *lease.Store
	// Control is for the election, the cluster name, the API level and lease streams. Connect sets it. It has its
	// own connection, so that heartbeat load cannot delay the leader's renewals.
	Control *clientv3.Client

	backend *storagebackend.Config
	// caFollower is nil unless --etcd-cafile is followed.
	caFollower *caFollower
	// members is nil unless etcd has several members to choose from.
	members *etcdmembers.Pool
	clients []*clientv3.Client
	// stopChecks is nil unless the members are being checked.
	stopChecks context.CancelFunc
}

var dialDirect utilnet.DialFunc = (&net.Dialer{}).DialContext

// Open edits backend so that k8s.io/apiserver's clients use the embedded etcd at embeddedEndpoint. If that
// is empty, they avoid the failing members of the external one, and follow --etcd-cafile.
func Open(ctx context.Context, config *options.Config, embeddedEndpoint string, backend *storagebackend.Config) (s *Store, err error) {
	s, transport := &Store{backend: backend}, &backend.Transport
	if embeddedEndpoint != "" {
		transport.ServerList = []string{embeddedEndpoint}
		return s, nil
	}
	several, followCAs := len(transport.ServerList) > 1, config.EtcdCAs != nil
	if !several && !followCAs {
		return s, nil
	}
	// Both need a dialer of our own. NewPool fails where that is impossible: for a unix socket, or behind HTTPS_PROXY.
	pool, err := etcdmembers.NewPool(transport.ServerList)
	if err != nil {
		klog.FromContext(ctx).Error(err, "The server cannot dial etcd itself, so it will not avoid a frozen member or follow a replaced --etcd-cafile")
		return s, nil
	}
	dial := dialDirect
	if several {
		s.members, dial = pool, pool.Dialer(dial)
	}
	if followCAs {
		if s.caFollower, err = newCAFollower(config.EtcdCAs, config.EtcdCertificate); err != nil {
			return nil, err
		}
		transport.TrustedCAFile, dial = datadir.EtcdCAs(config.DataDir), s.caFollower.dialer(dial)
		if err := atomicfile.Write(transport.TrustedCAFile, s.caFollower.clientCAs(), 0o600); err != nil {
			return nil, err
		}
	}
	transport.EgressLookup = func(egressselector.NetworkContext) (utilnet.DialFunc, error) { return dial, nil }
	return s, nil
}

// Key returns the etcd key for a path under --etcd-prefix.
func (s *Store) Key(elements ...string) string {
	return path.Join(append([]string{"/", s.backend.Prefix}, elements...)...)
}

// Connect makes the clients. egress is nil without --egress-selector-config-file.
func (s *Store) Connect(egress *egressselector.EgressSelector, registerMetrics func(...metrics.Registerable)) (err error) {
	// Nil leaves the dialling to gRPC.
	var dial utilnet.DialFunc
	if egress != nil {
		if dial, err = egress.Lookup(egressselector.Etcd.AsNetworkContext()); err != nil {
			return err
		}
	}
	if dial == nil && s.backend.Transport.EgressLookup != nil {
		dial = dialDirect
	}
	endpoints := s.backend.Transport.ServerList
	if s.members != nil {
		if err := s.checkMembers(endpoints, dial); err != nil {
			return err
		}
		dial = s.members.Dialer(dial)
	}
	heartbeats, err := s.dialEtcd(endpoints, dial)
	if err != nil {
		return err
	}
	s.Leases = lease.NewStore(heartbeats, s.Key(LeasesKey), registerMetrics)
	s.Control, err = s.dialEtcd(endpoints, dial)
	return err
}

// checkMembers starts the pool's health checks. They run until Close, not just while
// the server serves, because start-up and shutdown use etcd too.
func (s *Store) checkMembers(endpoints []string, dial utilnet.DialFunc) (err error) {
	clients := map[string]*clientv3.Client{}
	for _, endpoint := range endpoints {
		if clients[endpoint], err = s.dialEtcd([]string{endpoint}, dial); err != nil {
			return err
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stopChecks = stop
	go s.members.Run(ctx, func(ctx context.Context, endpoint string) error {
		// A linearizable read, which only a member in touch with a quorum can answer.
		_, err := clients[endpoint].Get(ctx, s.Key("health"), clientv3.WithCountOnly())
		return err
	})
	return nil
}

// MembersChecked is a readiness check that waits for the first verdict on each member of etcd.
func (s *Store) MembersChecked(*http.Request) error {
	if s.members == nil {
		return nil
	}
	return s.members.Ready()
}

// AvoidsAMember says whether a member of an external etcd does not work, or has only just come back.
func (s *Store) AvoidsAMember() bool { return s.members != nil && s.members.AvoidsAny() }

func (s *Store) dialEtcd(endpoints []string, dial utilnet.DialFunc) (_ *clientv3.Client, err error) {
	// A restarted etcd gives every lease one more full duration. With gRPC's default
	// backoff, which grows to two minutes, we would reconnect too late to renew them.
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, time.Second
	clientConfig := clientv3.Config{
		Endpoints:            endpoints,
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: 3 * time.Second,
		DialOptions:          []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 5 * time.Second})},
		Logger:               zap.NewNop(),
	}
	if files := s.backend.Transport; files.CertFile != "" || files.TrustedCAFile != "" {
		info := etcdtransport.TLSInfo{CertFile: files.CertFile, KeyFile: files.KeyFile, TrustedCAFile: files.TrustedCAFile}
		if clientConfig.TLS, err = info.ClientConfig(); err != nil {
			return nil, fmt.Errorf("etcd client certificates: %w", err)
		}
	}
	if s.caFollower != nil {
		dial = s.caFollower.dialer(dial)
	}
	if dial != nil {
		clientConfig.DialOptions = append(clientConfig.DialOptions, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return dial(ctx, "tcp", address)
		}))
	}
	client, err := clientv3.New(clientConfig)
	if err != nil {
		return nil, fmt.Errorf("etcd at %s: %w", strings.Join(endpoints, ", "), err)
	}
	s.clients = append(s.clients, client)
	return client, nil
}

// Close closes the clients.
func (s *Store) Close() {
	if s.stopChecks != nil {
		s.stopChecks()
	}
	for _, client := range s.clients {
		_ = client.Close()
	}
}

// ClusterName returns the recorded cluster name, which is empty in a new etcd, and how many bindings exist.
func (s *Store) ClusterName(ctx context.Context) (name string, bindings int64, err error) {
	response, err := s.Control.Txn(ctx).Then(
		clientv3.OpGet(s.Key(clusterNameKey)),
		clientv3.OpGet(s.Key(v1alpha1.GroupName, options.LBBindings)+"/", clientv3.WithPrefix(), clientv3.WithCountOnly()),
	).Commit()
	if err != nil {
		return "", 0, s.unreachable(err)
	}
	if stored := response.Responses[0].GetResponseRange().Kvs; len(stored) > 0 {
		name = string(stored[0].Value)
	}
	return name, response.Responses[1].GetResponseRange().Count, nil
}

// unreachable wraps the error of a call at start-up, which has to explain a wrong address or proxy.
func (s *Store) unreachable(err error) error {
	endpoints := s.Control.Endpoints()
	return httpproxy.ExplainGRPC(fmt.Errorf("cannot reach etcd at %s: %w", strings.Join(endpoints, ", "), err), endpoints[0])
}

// SetClusterName records the cluster name.
func (s *Store) SetClusterName(ctx context.Context, name string) error {
	_, err := s.Control.Put(ctx, s.Key(clusterNameKey), name)
	return err
}
