package config

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"io"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/dns"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/service"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// cloudCallTimeout allows for clouds that return only once a balancer is provisioned.
	cloudCallTimeout = 10 * time.Minute
	// batchWorkers lets many bindings wait on one HAProxy reload.
	batchWorkers = 256
)

// Two providers of these kinds can share a balancer host, or the host cluster.
var (
	_ PlaceLister = (*remote.Provider)(nil)
	_ PlaceLister = (*service.Provider)(nil)
)

// Provider is a configured provider. One value serves every term of a process.
type Provider struct {
	// Provider is the implementation. Call it through a Caller.
	Provider provider.Provider
	// Kind is the key of its entry in the file, such as proxy.
	Kind string
	// Allow is that of the file. An LBProvider's is in Joined.
	Allow Allow

	// Workers bounds the bindings that are worked on at once. Zero means 32.
	Workers int
	// CallTimeout is the deadline of each call. Zero means 30 seconds.
	CallTimeout time.Duration
	// TargetsInstances says that it sends to cloud instances, so backends need their Nodes' provider IDs.
	TargetsInstances bool
	// StartsEmpty says that its balancers run in this process, and are lost when that ends.
	StartsEmpty bool
	// MinDrain is how long clients may go on finding a backend after it has been taken out, as from a DNS cache.
	MinDrain time.Duration

	// inFlight has the IDs of the balancers with a call under way. It is here and not
	// in Caller because a call that ignores its deadline can outlast its term.
	inFlight sync.Map
}

// RunsInServer says whether its balancers run on the server's own machine.
func (p *Provider) RunsInServer() bool { return p.Kind == "proxy" || p.Kind == "haproxy" }

// Environment is what providers need of the server.
type Environment struct {
	ClusterName string
	// HostCluster is nil for a standalone server.
	HostCluster *rest.Config
	// BalancerCAFile and ReplicaCredentialFile are the defaults of a remote provider.
	BalancerCAFile, ReplicaCredentialFile string
	// CheckRevoked returns an error for a balancer host's certificate that is revoked.
	CheckRevoked func(*x509.Certificate) error
	// DeriveKey is that of the balancer CA.
	DeriveKey func(purpose string) ([]byte, error)
}

// Set is the providers of a running server.
type Set struct {
	ByName map[string]*Provider
	Clouds []*cloud.Provider

	env Environment
	mu  sync.Mutex
	// joined has the providers that OpenJoined has opened and CloseJoined has not closed.
	joined map[string]*remote.Provider
}

// Open starts the providers of a configuration that is valid.
func Open(config *Configuration, env Environment) (*Set, error) {
	set := &Set{ByName: map[string]*Provider{}, env: env, joined: map[string]*remote.Provider{}}
	for _, warning := range config.Warnings {
		klog.ErrorS(warning, "Check --provider-config")
	}
	for _, entry := range config.Providers {
		opened, err := open(entry, env)
		if err != nil {
			set.Close()
			return nil, fmt.Errorf("provider %s: %w", entry.Name, err)
		}
		set.ByName[entry.Name] = opened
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
		p.Kind, p.StartsEmpty = "proxy", true
		p.Provider, err = proxy.New(config)
	case entry.HAProxy != nil:
		config := *entry.HAProxy
		config.AllowedAddresses = entry.Allow.Networks()
		p.Kind, p.Workers = "haproxy", batchWorkers
		p.Provider, err = haproxy.New(config)
	case entry.Remote != nil:
		config := *entry.Remote
		config.CAFile, config.CertFile = cmp.Or(config.CAFile, env.BalancerCAFile), cmp.Or(config.CertFile, env.ReplicaCredentialFile)
		config.CheckRevoked = env.CheckRevoked
		p.Kind, p.Workers = "remote", batchWorkers
		p.Provider, err = remote.New(config)
	case entry.DNS != nil:
		p.Kind, p.MinDrain = "dns", entry.DNS.TTL()
		p.Provider, err = dns.New(*entry.DNS)
	case entry.Cloud != nil:
		p.Kind, p.Workers, p.CallTimeout, p.TargetsInstances = "cloud", entry.Cloud.Concurrency, cloudCallTimeout, true
		p.Provider, err = cloud.New(*entry.Cloud, cloud.Cluster{Name: env.ClusterName, HostCluster: env.HostCluster})
	default:
		p.Kind = "service"
		config := rest.CopyConfig(env.HostCluster)
		config.ContentType = runtime.ContentTypeProtobuf
		// Endpoints are deprecated, and the host cluster would say so at every write.
		config.WarningHandler = rest.NoWarnings{}
		var client kubernetes.Interface
		if client, err = kubernetes.NewForConfig(config); err == nil {
			p.Provider, err = service.New(*entry.Service, client)
		}
	}
	return p, err
}

// Close closes the providers. The balancers of a proxy provider stop, and all others keep running.
func (s *Set) Close() {
	for _, p := range s.ByName {
		if closer, ok := p.Provider.(io.Closer); ok {
			_ = closer.Close()
		}
	}
}
