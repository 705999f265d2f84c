package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"sync/atomic"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/internal/ownaddress"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// connection reaches the servers. If its credentials are a kubeconfig's, it reads that again
// after a failed request, so that renewed credentials need no restart of the service.
type connection struct {
	*failover.Transport
	// namespace and identity are read from the kubeconfig once, at startup.
	namespace string
	identity  pki.Peer
	// unroutable counts the failures of sourceAddress. It tries the servers in the given order, and
	// not the Transport's random one, so that every start of the agent finds the same address.
	unroutable atomic.Uint32
}

func checkServers(servers []string) error {
	for _, server := range servers {
		if u, err := url.Parse(server); err != nil || u.Scheme != "https" || u.Hostname() == "" {
			return fmt.Errorf("--server %q: want a URL such as https://192.0.2.1:6443", server)
		}
	}
	return nil
}

func newConnection(kubeconfig, context string, servers []string) (*connection, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = kubeconfig, nil
	overrides := &clientcmd.ConfigOverrides{CurrentContext: context}
	if len(servers) > 0 {
		overrides.ClusterInfo.Server = servers[0]
	}

	c := &connection{}
	loaded := contents(rules.GetLoadingPrecedence())
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("--kubeconfig: no server is configured, and this machine has not joined; give --join with the token that \"kubectl peering invite peer\" prints, or a file from \"peer-apiserver issue peer\"")
	}
	if err == nil {
		c.Transport, err = failover.New(config, servers)
	}
	if err == nil {
		c.identity = identityOf(config)
		c.namespace, _, err = loader.Namespace()
	}
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig: %w", err)
	}
	c.Reload = func() (*rest.Config, error) {
		// Reading the files costs far less than parsing them.
		current := contents(rules.GetLoadingPrecedence())
		if current == loaded {
			return nil, nil
		}
		config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides).ClientConfig()
		if err == nil {
			loaded = current
		}
		return config, err
	}
	return c, nil
}

// contents joins the contents of those files that can be read.
func contents(paths []string) string {
	var all []byte
	for _, path := range paths {
		data, _ := os.ReadFile(path)
		all = append(all, data...)
	}
	return string(all)
}

// sourceAddress returns the address from which this machine reaches the server, and the server's.
func (c *connection) sourceAddress(ctx context.Context) (source, destination netip.Addr, err error) {
	servers := c.URLs()
	server := servers[int(c.unroutable.Load())%len(servers)]
	if source, destination, err = ownaddress.Route(ctx, server.Hostname()); err != nil {
		c.unroutable.Add(1)
		c.Refresh(ctx)
		return source, destination, fmt.Errorf("finding the route to the server, for lack of --address: %w", err)
	}
	return source, destination, nil
}
