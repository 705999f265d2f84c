package server

import (
	"context"
	"errors"
	"slices"
	"sync"

	"k8s.io/apiserver/pkg/authentication/request/union"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

// Server is one replica, ready to run.
type Server struct {
	options   *Options
	resources []string
	// host is nil when standalone.
	host        *host
	authorities pki.Set
	servingCA   []byte
	store       store
	clusterName string
	providers   *providerconfig.Set

	config   *genericapiserver.RecommendedConfig
	generic  *genericapiserver.GenericAPIServer
	loopback clientset.Interface
	// heartbeats is the storage of peerendpoints/lease.
	heartbeats rest.NamedCreater

	// tasks run from when the server listens until it begins to shut down. It
	// serves until they have returned, so they can still write through loopback.
	tasks   []func(context.Context)
	closers []func()
}

// New claims the data directory and the port, and builds a server from options
// that have been validated.
func New(ctx context.Context, o *Options) (*Server, error) {
	s := &Server{options: o}
	o.completeAddresses(ctx)
	for _, step := range []func(context.Context) error{
		s.claimDataDir,
		s.connectHost,
		s.openCertificates,
		s.openStore,
		s.configure,
		s.configurePeerProxy,
		s.resolveClusterName,
		s.openProviders,
		s.build,
	} {
		if err := step(ctx); err != nil {
			s.close()
			return nil, err
		}
	}
	return s, nil
}

func (s *Server) claimDataDir(context.Context) (err error) {
	if s.resources, err = s.options.resources(); err != nil {
		return err
	}
	release, err := embedded.Lock(s.options.DataDir)
	if err == nil {
		s.onClose(release)
	}
	return err
}

func (s *Server) build(ctx context.Context) (err error) {
	completed := s.config.Complete()
	// Complete has put the library's own check of the loopback token first, which yields only a name.
	authentication := &s.config.Authentication
	authentication.Authenticator = union.New(auth.Loopback(s.config.LoopbackClientConfig.BearerToken), authentication.Authenticator)

	if s.generic, err = completed.New("peer-apiserver", genericapiserver.NewEmptyDelegate()); err != nil {
		return err
	}
	if err := s.installAPI(&s.config.Config); err != nil {
		return err
	}
	if s.options.Standalone {
		if err := errors.Join(s.installCoreAPI(), s.writeAdminKubeconfig()); err != nil {
			return err
		}
	}
	if s.options.InjectCABundle {
		s.tasks = append(s.tasks, s.keepCABundle)
	}
	return errors.Join(s.writeAccess(), s.addRegistration(), s.addControlLoops(ctx))
}

// Run serves until ctx ends, shuts down gracefully, and releases what New claimed.
func (s *Server) Run(ctx context.Context) error {
	defer s.close()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	errEtcdStopped := errors.New("the embedded etcd stopped; its log above says why")
	if s.store.embedded != nil {
		go func() {
			<-s.store.embedded.Stopped()
			stop(errEtcdStopped)
		}()
	}

	// The port is open already, so requests that the tasks make now wait in its backlog.
	prepared := s.generic.PrepareRun()
	var tasks sync.WaitGroup
	s.generic.AddPreShutdownHookOrDie("stop-tasks", func() error {
		tasks.Wait()
		return nil
	})
	for _, task := range s.tasks {
		tasks.Go(func() { task(ctx) })
	}
	err := prepared.RunWithContext(ctx)
	if cause := context.Cause(ctx); errors.Is(cause, errEtcdStopped) {
		err = cause
	}
	stop(nil)
	tasks.Wait()
	return err
}

func (s *Server) onClose(closer func()) { s.closers = append(s.closers, closer) }

func (s *Server) close() {
	for _, closer := range slices.Backward(s.closers) {
		closer()
	}
}
