//go:build e2e

package main

import (
	"context"
	"crypto/tls"
	"sync"

	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
)

// Machines is the RPC service for what the released fleet cannot do: join with tokens, and use several replicas.
type Machines struct {
	// configs has a *rest.Config for each state directory.
	configs sync.Map
	// servers, if there are any, replace the one in each peer's configuration.
	servers []string
}

// UseServers must come before the first peer.
func (m *Machines) UseServers(urls []string, _ *fleet.None) error {
	m.servers = urls
	return nil
}

// Join gets a certificate as peer-agent does. Fleet.Join then takes the state directory for a kubeconfig.
func (m *Machines) Join(wanted fleet.Machine, _ *fleet.None) error {
	ctx := context.Background()
	machine, err := join.Open(ctx, join.Config{Flags: join.Flags{Token: wanted.Token}, Dir: wanted.StateDir, Role: v1alpha1.CredentialRolePeer, Name: wanted.Name})
	if err != nil {
		return err
	}
	defer machine.Close()
	if err := machine.Run(ctx, func(context.Context, pki.Machine) {}); err != nil {
		return err
	}
	// The machine's own transport has no place for an observer.
	roots, err := certutil.NewPoolFromBytes(wanted.ServingCA)
	config := failover.ConfigForTLS(&tls.Config{ServerName: join.ServerName, RootCAs: roots, Certificates: []tls.Certificate{*machine.Certificate()}})
	config.Host = machine.Transport().URLs()[0].String()
	m.configs.Store(wanted.StateDir, config)
	return err
}

func (m *Machines) configOf(stateDir string) *rest.Config {
	stored, _ := m.configs.Load(stateDir)
	config, _ := stored.(*rest.Config)
	return config
}
