package config

import (
	"cmp"
	"fmt"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/service"
)

const (
	// cloudCallTimeout allows for clouds that return only once a balancer is provisioned.
	cloudCallTimeout = 10 * time.Minute
	// batchWorkers lets many bindings wait on one HAProxy reload.
	batchWorkers = 256
)

// Two entries of these kinds can name one place.
var (
	_ PlaceLister = (*remote.Provider)(nil)
	_ PlaceLister = (*service.Provider)(nil)
)

// Environment is what providers need of the server.
type Environment struct {
	ClusterName string
	// Host is nil when the server stands alone.
	Host *rest.Config
	// BalancerCAFile and ReplicaCredentialFile are the defaults of a remote provider.
	BalancerCAFile, ReplicaCredentialFile string
}

// Set is the providers of a running server.
type Set struct {
	// Default is empty if each binding must name its provider.
	Default string
	ByName  map[string]*Provider
	Clouds  []*cloud.Provider

	closers []io.Closer
}

// Open starts the providers of a configuration that is valid.
func Open(config *Configuration, env Environment) (*Set, error) {
	set := &Set{Default: config.Default, ByName: map[string]*Provider{}}
	for _, doubt := range config.Doubts {
		klog.ErrorS(doubt, "Check --provider-config")
	}
	if len(config.Providers) == 1 {
		set.Default = config.Providers[0].Name
	}
	for _, entry := range config.Providers {
		opened, err := open(entry, env)
		if err != nil {
			set.Close()
			return nil, fmt.Errorf("provider %s: %w", entry.Name, err)
		}
		set.ByName[entry.Name] = opened
		if closer, ok := opened.Provider.(io.Closer); ok {
			set.closers = append(set.closers, closer)
		}
		if instances, ok := opened.Provider.(*cloud.Provider); ok {
			set.Clouds = append(set.Clouds, instances)
		}
	}
	return set, nil
}

func open(entry Entry, env Environment) (p *Provider, err error) {
	p = &Provider{Allow: entry.Allow}
	switch {
	case entry.Proxy != nil:
		config := *entry.Proxy
		config.AllowedAddresses = entry.Allow.Networks()
		p.Volatile = true
		p.Provider, err = proxy.New(config)
	case entry.HAProxy != nil:
		config := *entry.HAProxy
		config.AllowedAddresses = entry.Allow.Networks()
		p.Workers = batchWorkers
		p.Provider, err = haproxy.New(config)
	case entry.Remote != nil:
		config := *entry.Remote
		config.CAFile, config.CertFile = cmp.Or(config.CAFile, env.BalancerCAFile), cmp.Or(config.CertFile, env.ReplicaCredentialFile)
		p.Workers = batchWorkers
		p.Provider, err = remote.New(config)
	case entry.Cloud != nil:
		p.Workers, p.CallTimeout, p.TargetsInstances = entry.Cloud.Concurrency, cloudCallTimeout, true
		p.Provider, err = cloud.New(*entry.Cloud, cloud.Cluster{Name: env.ClusterName, Host: env.Host})
	default:
		config := rest.CopyConfig(env.Host)
		config.ContentType = runtime.ContentTypeProtobuf
		// Endpoints are deprecated, and the host would say so at every write.
		config.WarningHandler = rest.NoWarnings{}
		var client kubernetes.Interface
		if client, err = kubernetes.NewForConfig(config); err == nil {
			p.Provider, err = service.New(*entry.Service, client)
		}
	}
	return p, err
}

// Close lets go of the providers. Only the proxy's balancers stop with it.
func (s *Set) Close() {
	for _, closer := range s.closers {
		_ = closer.Close()
	}
}
