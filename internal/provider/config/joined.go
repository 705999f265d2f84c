package config

import (
	"iter"
	"maps"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
)

// Joined is an LBProvider as the binding controller uses it.
type Joined struct {
	// Provider stays the same for as long as the LBProvider is in use.
	Provider *Provider
	// Allow has no NamespaceLabels: the binding controller supplies them.
	Allow *Allow
	// Hosts is how many balancer hosts have joined, alive or not.
	Hosts int
	// Addresses is the LBProvider's spec.addresses. Pool is set even if that is empty, and stays the same as Provider does.
	Addresses []string
	Pool      pool.Source
}

// OpenJoined returns a provider for the hosts that have joined under a name, and its implementation, to
// which the caller gives those hosts. Call CloseJoined before opening the same name again.
func (s *Set) OpenJoined(name string) (*Provider, *remote.Provider, error) {
	hosts, err := remote.NewJoined(remote.JoinedConfig{
		Name: name, CAFile: s.env.BalancerCAFile, CredentialFile: s.env.ReplicaCredentialFile, CheckRevoked: s.env.CheckRevoked,
		DeriveKey: s.env.DeriveKey,
	})
	if err != nil {
		return nil, nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.joined[name] = hosts
	return &Provider{Provider: hosts, Workers: batchWorkers}, hosts, nil
}

// CloseJoined ends the calls of a provider from OpenJoined. Its balancers keep running.
func (s *Set) CloseJoined(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.joined[name].Close() // It cannot fail.
	delete(s.joined, name)
}

// Remotes yields each provider that has balancer hosts. A name comes twice if hosts have joined a remote provider of the file.
func (s *Set) Remotes() iter.Seq2[string, *remote.Provider] {
	s.mu.Lock()
	joined := maps.Clone(s.joined)
	s.mu.Unlock()
	return func(yield func(string, *remote.Provider) bool) {
		for name, configured := range s.ByName {
			if p, ok := configured.Provider.(*remote.Provider); ok && !yield(name, p) {
				return
			}
		}
		maps.All(joined)(yield)
	}
}
