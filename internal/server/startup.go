package server

import (
	"context"
	"crypto/x509"
	"fmt"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/coreapi"
	"github.com/peer-apiserver/peer-apiserver/internal/server/credentials"
	"github.com/peer-apiserver/peer-apiserver/internal/server/storage"
)

const (
	// startupTimeout bounds each wait for etcd or the host cluster before the server serves.
	startupTimeout = 30 * time.Second
	// startupAttempt is short enough to retry on another etcd member or kube-apiserver if one is frozen.
	startupAttempt = 5 * time.Second
)

func (s *Server) connectHostCluster(ctx context.Context) error {
	if s.config.HostCluster == nil {
		return nil
	}
	return retryAtStartup(ctx, func(ctx context.Context) error { return s.config.HostCluster.ConfigureAdmission(ctx, s.apiOptions) })
}

func (s *Server) openCredentials(ctx context.Context) (err error) {
	s.credentials, err = credentials.Open(ctx, s.config)
	return err
}

func (s *Server) openStore(ctx context.Context) (err error) {
	var endpoint string
	if s.member != nil {
		endpoint = s.member.Endpoint()
	}
	if s.store, err = storage.Open(ctx, s.config, endpoint, &s.apiOptions.Etcd.StorageConfig); err == nil {
		s.onClose(s.store.Close)
	}
	return err
}

// checkStoredLevel comes before the first write to etcd.
func (s *Server) checkStoredLevel(ctx context.Context) error {
	var stored storage.StoredLevel
	err := retryAtStartup(ctx, func(ctx context.Context) (err error) {
		stored, err = s.store.ReadLevel(ctx)
		return err
	})
	if err == nil {
		_, err = stored.Usable()
	}
	return err
}

// claimClusterName finds the cluster name and records it in etcd. It fails if bindings exist under
// another name: their balancers would all be created a second time, and the first ones leaked.
func (s *Server) claimClusterName(ctx context.Context) (err error) {
	switch {
	case s.config.ClusterName != "":
		s.clusterName = s.config.ClusterName
	case s.config.HostCluster != nil:
		err = retryAtStartup(ctx, func(ctx context.Context) (err error) {
			s.clusterName, err = s.config.HostCluster.UID(ctx)
			return err
		})
	default:
		s.clusterName, err = datadir.ClusterName(s.config.DataDir)
	}
	if err != nil {
		return err
	}
	var previous string
	var bindings int64
	err = retryAtStartup(ctx, func(ctx context.Context) (err error) {
		previous, bindings, err = s.store.ClusterName(ctx)
		return err
	})
	if err != nil || previous == s.clusterName {
		return err
	}
	if previous != "" && bindings > 0 {
		return fmt.Errorf("the cluster name is %q, but %d LBBindings were made under %q: start with --cluster-name=%s, and delete them first if the name must change",
			s.clusterName, bindings, previous, previous)
	}
	return retryAtStartup(ctx, func(ctx context.Context) error { return s.store.SetClusterName(ctx, s.clusterName) })
}

func (s *Server) openProviders(context.Context) (err error) {
	if !s.config.ServesBindings() {
		s.providers = &providerconfig.Set{}
		return nil
	}
	if s.providers, err = providerconfig.Open(s.config.ProviderConfigs, s.providerEnvironment(s.clusterName)); err != nil {
		return err
	}
	s.onClose(s.providers.Close)
	maps.Copy(s.providers.ByName, s.config.ExtraProviders)
	return nil
}

func (s *Server) providerEnvironment(clusterName string) providerconfig.Environment {
	env := providerconfig.Environment{
		ClusterName:           clusterName,
		BalancerCAFile:        pki.CertPath(datadir.PKI(s.config.DataDir), pki.Balancer),
		ReplicaCredentialFile: datadir.ReplicaCredential(s.config.DataDir),
		DeriveKey:             s.credentials.CAs[pki.Balancer].DeriveKey,
		CheckRevoked:          func(cert *x509.Certificate) error { return s.revocations.Check(pki.Balancer, cert) },
	}
	if s.config.HostCluster != nil {
		env.HostCluster = s.config.HostCluster.Config
	}
	return env
}

// openEventStore does nothing in a host cluster, which stores the Events.
func (s *Server) openEventStore(context.Context) (err error) {
	if !s.config.Standalone {
		return nil
	}
	if s.eventStore, err = coreapi.OpenEventStore(s.genericConfig.RESTOptionsGetter); err == nil {
		s.onClose(s.eventStore.Close)
	}
	return err
}

// retryAtStartup repeats a call to etcd or the host cluster until it succeeds or startupTimeout passes. After a
// power cut they start along with the server, and refuse calls or change leader for the first seconds.
func retryAtStartup(ctx context.Context, call func(context.Context) error) (err error) {
	var logged bool
	_ = wait.PollUntilContextTimeout(ctx, 250*time.Millisecond, startupTimeout, true, func(context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, startupAttempt)
		defer cancel()
		if err = call(ctx); err != nil && !logged {
			klog.FromContext(ctx).Error(err, "Cannot start yet; retrying", "timeout", startupTimeout)
			logged = true
		}
		return err == nil, nil
	})
	return err
}
