package server

import (
	"context"
	"errors"
	"net/http"

	"github.com/spf13/pflag"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/peerproxy"
)

// peerProxyOptions replace the certificates that replicas issue to themselves.
type peerProxyOptions struct {
	CAFile, CertFile, KeyFile string
}

func (o *peerProxyOptions) addFlags(fs *pflag.FlagSet) {
	fs.StringVar(&o.CAFile, "peer-ca-file", o.CAFile,
		"CA that signs the certificates with which replicas know each other. Unset means the server's own replica CA.")
	fs.StringVar(&o.CertFile, "proxy-client-cert-file", o.CertFile,
		"Client certificate from --peer-ca-file that this replica shows to the others. Whoever has one with the same common name is a replica, and may act as any user.")
	fs.StringVar(&o.KeyFile, "proxy-client-key-file", o.KeyFile, "Private key for --proxy-client-cert-file.")
}

func (o *peerProxyOptions) validate() error {
	return together(
		fileFlag{"peer-ca-file", o.CAFile},
		fileFlag{"proxy-client-cert-file", o.CertFile},
		fileFlag{"proxy-client-key-file", o.KeyFile},
	)
}

// configurePeerProxy routes what this replica does not serve to one that does.
func (s *Server) configurePeerProxy(context.Context) error {
	files := s.options.PeerProxy
	if files.CAFile == "" {
		files = peerProxyOptions{CAFile: s.caFile(pki.Replica), CertFile: s.replicaCredential(), KeyFile: s.replicaCredential()}
	}
	proxy, err := peerproxy.New(peerproxy.Config{
		Client: s.loopback.PeeringV1alpha1().PeerEndpoints(systemNamespace),
		Self:   s.self(),
		CAFile: files.CAFile, CertFile: files.CertFile, KeyFile: files.KeyFile,
	})
	if err != nil {
		return err
	}
	chain := s.config.BuildHandlerChainFunc
	s.config.BuildHandlerChainFunc = func(handler http.Handler, config *genericapiserver.Config) http.Handler {
		return chain(proxy.WrapHandler(handler), config)
	}
	s.config.AddReadyzChecks(healthz.NamedCheck("replicas-synced", func(*http.Request) error {
		if !proxy.HasSynced() {
			return errors.New("the other replicas have yet to be listed")
		}
		return nil
	}))
	s.tasks = append(s.tasks, proxy.Run)
	proxy.RegisterMetrics(registerMetrics)
	return proxy.ApplyTo(&s.config.Config)
}
