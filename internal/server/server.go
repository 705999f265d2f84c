// Package server assembles one replica from an options.Config, and runs it.
// Its subpackages do the work, and none of them imports it.
package server

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	genericapiserver "k8s.io/apiserver/pkg/server"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/backends"
	"github.com/peer-apiserver/peer-apiserver/internal/server/cluster"
	"github.com/peer-apiserver/peer-apiserver/internal/server/coreapi"
	"github.com/peer-apiserver/peer-apiserver/internal/server/credentials"
	"github.com/peer-apiserver/peer-apiserver/internal/server/leader"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/internal/server/overload"
	"github.com/peer-apiserver/peer-apiserver/internal/server/replicas"
	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
	"github.com/peer-apiserver/peer-apiserver/internal/server/storage"
	"github.com/peer-apiserver/peer-apiserver/internal/server/streams"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

// Server is one replica, ready to run.
type Server struct {
	config *options.Config

	// The steps of New set these, in this order.
	apiOptions    *genericoptions.RecommendedOptions
	member        *cluster.Member // nil with an external etcd
	credentials   *credentials.Files
	store         *storage.Store
	genericConfig *genericapiserver.RecommendedConfig
	loopback      clientset.Interface
	replica       *replicas.Replica
	shares        *overload.Shares
	heartbeats    *overload.Heartbeats
	revocations   *revocation.List
	clusterName   string
	providers     *providerconfig.Set
	eventStore    *coreapi.EventStore
	streams       *streams.Hub
	generic       *genericapiserver.GenericAPIServer

	// overloaded is raised while this replica keeps peers waiting.
	overloaded overload.Signal
	// backends is the view of the bindings that this replica has while it leads.
	backends backends.Local

	// tasks run from when the server listens until it begins to shut down. It
	// serves until they have returned, so they can still write through loopback.
	tasks   []func(context.Context)
	closers []func()
}

// New locks the data directory, opens etcd, the port and the providers, and builds the server.
func New(ctx context.Context, config *options.Config) (*Server, error) {
	release, err := datadir.Lock(config.DataDir)
	if err != nil {
		return nil, err
	}
	s := &Server{config: config, apiOptions: config.CopyAPIOptions(), closers: []func(){release}}
	for _, step := range []func(context.Context) error{
		s.connectHostCluster,
		s.prepareMember,
		s.openCredentials,
		s.rehearseBeforeVoting,
		s.startMember,
		s.openStore,
		s.listen,
		s.limitLoad,
		s.checkStoredLevel,
		s.loadRevocations,
		s.claimClusterName,
		s.openProviders,
		s.openEventStore,
		s.buildAPIServer,
		s.addTasks,
	} {
		if err := step(ctx); err != nil {
			s.close()
			return nil, err
		}
	}
	return s, nil
}

// addTasks lists the background work of a replica.
func (s *Server) addTasks(ctx context.Context) error {
	elector, err := leader.NewElector(ctx, leader.Dependencies{
		Config: s.config, Client: s.loopback, Store: s.store, Member: s.member, Providers: s.providers, ClusterName: s.clusterName, RegisterMetrics: registerMetrics,
		Backends: &s.backends, EventStore: s.eventStore, Overloaded: s.overloaded.Raised,
	})
	s.tasks = append(s.tasks, s.credentials.KeepFresh, s.replica.Proxy.Run, s.onceReady(
		// A replica that cannot serve must not register, or take the lead from one that can.
		s.replica.Register, elector.Run,
		// This waits because the listener subscribes to its certificates only when it starts.
		func(ctx context.Context) { s.credentials.FollowListener(ctx, s.genericConfig.SecureServing) },
	))
	s.tasks = append(s.tasks, s.streamTasks()...)
	if s.config.InjectCABundle {
		s.tasks = append(s.tasks, func(ctx context.Context) { s.config.HostCluster.KeepCABundle(ctx, s.credentials.CAs[pki.Serving].Cert) })
	}
	return err
}

// onceReady returns a task that waits until the server is ready, and then runs the given tasks side by side.
func (s *Server) onceReady(tasks ...func(context.Context)) func(context.Context) {
	return func(ctx context.Context) {
		if s.WaitReady(ctx) != nil {
			return
		}
		var running sync.WaitGroup
		for _, task := range tasks {
			running.Go(func() { task(ctx) })
		}
		running.Wait()
	}
}

// WaitReady returns once the server's own /readyz passes.
func (s *Server) WaitReady(ctx context.Context) error {
	return wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		return s.loopback.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error() == nil, nil
	})
}

// storageError is why a running server can no longer use its storage.
type storageError struct{ error }

// Run serves until ctx ends, shuts down gracefully, and releases what New opened.
func (s *Server) Run(ctx context.Context) error {
	defer s.close()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if s.member != nil {
		s.tasks = append(s.tasks, func(ctx context.Context) {
			if err := s.member.Supervise(ctx); ctx.Err() == nil {
				// Say why now, before the errors of everything that has lost its storage.
				klog.FromContext(ctx).Error(err, "Stopping")
				stop(storageError{err})
			}
		})
	}
	go func() { stop(storageError{s.store.AwaitUnusableLevel(ctx)}) }()

	// The port is open already, so requests that the tasks make now wait until it is served.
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
	if cause := context.Cause(ctx); errors.As(cause, &storageError{}) {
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
