package server

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	hostinformers "k8s.io/client-go/informers"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/instance"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/liveness"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/service"
	"github.com/peer-apiserver/peer-apiserver/internal/discovery/etcd"
	"github.com/peer-apiserver/peer-apiserver/internal/discovery/kubeapiserver"
	"github.com/peer-apiserver/peer-apiserver/internal/listwatch"
	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/informers"
)

type loop interface {
	Run(context.Context) error
}

// loops are the control loops of one term.
type loops struct {
	*leader
	term *election.Term

	informers informers.SharedInformerFactory
	// hostInformers is nil when the server stands alone.
	hostInformers hostinformers.SharedInformerFactory
	all           []loop
}

func (l *loops) add(next loop, err error) error {
	if err == nil {
		l.all = append(l.all, next)
	}
	return err
}

func (l *loops) build(ctx context.Context) error {
	l.informers = informers.NewSharedInformerFactoryWithOptions(l.loopback, 0, informers.WithTransform(trim))
	if l.host != nil {
		l.hostInformers = hostinformers.NewSharedInformerFactoryWithOptions(l.host.client, 0, hostinformers.WithTransform(trim))
	}
	spared := func(*v1alpha1.PeerEndpoint) bool { return false }
	if l.servesBindings() {
		bindings, err := binding.New(l.bindingConfig(ctx))
		if err := l.add(bindings, err); err != nil {
			return err
		}
		spared = bindings.KeepsLostPeer
	}
	return errors.Join(
		l.add(liveness.New(liveness.Config{
			Client: l.loopback, Peers: l.informers.Peering().V1alpha1().PeerEndpoints(), Leases: l.store.leases,
			Metrics: l.livenessMetrics, Spared: spared, ProbeCertificate: l.probeCertificate,
		})),
		l.addInstances(), l.addServices(), l.addDiscovery(),
	)
}

func (l *loops) bindingConfig(ctx context.Context) binding.Config {
	config := binding.Config{
		Client:       l.loopback,
		Peers:        l.informers.Peering().V1alpha1().PeerEndpoints(),
		Bindings:     l.informers.Peering().V1alpha1().LBBindings(),
		Providers:    l.providers.ByName,
		ClusterName:  l.clusterName,
		ResyncPeriod: l.options.ResyncPeriod,
		Metrics:      l.bindingMetrics,
		Leading:      l.term.Valid,
	}
	if l.host == nil {
		return config
	}
	core := l.host.client.CoreV1()
	// The cache answers for a host that is too busy to.
	namespaces := l.hostInformers.Core().V1().Namespaces().Lister()
	events := record.NewBroadcaster(record.WithContext(ctx))
	events.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: core.Events(metav1.NamespaceAll)})
	config.Host = &binding.Host{
		Nodes:  l.hostInformers.Core().V1().Nodes(),
		Events: events.NewRecorder(scheme, corev1.EventSource{Component: "peer-apiserver"}),
		Terminating: func(ctx context.Context, name string) bool {
			namespace, err := core.Namespaces().Get(ctx, name, metav1.GetOptions{})
			if err != nil {
				namespace, err = namespaces.Get(name)
			}
			return err == nil && namespace.DeletionTimestamp != nil
		},
	}
	return config
}

func (l *loops) addInstances() error {
	if len(l.providers.Clouds) == 0 {
		return nil
	}
	config := instance.Config{
		Client: l.loopback, Peers: l.informers.Peering().V1alpha1().PeerEndpoints(),
		Period: l.options.ResyncPeriod,
	}
	for _, cloud := range l.providers.Clouds {
		config.Clouds = append(config.Clouds, cloud)
	}
	if l.host != nil {
		config.Nodes = l.hostInformers.Core().V1().Nodes()
	}
	return l.add(instance.New(config))
}

func (l *loops) addServices() error {
	if l.host == nil || !l.servesBindings() {
		return nil
	}
	return l.add(service.New(service.Config{
		Host: l.host.client, Client: l.loopback, Bindings: l.informers.Peering().V1alpha1().LBBindings(),
		Class: l.options.LoadBalancerClass, Unclassed: l.options.HandleUnclassedServices,
	}))
}

func (l *loops) addDiscovery() error {
	var errs []error
	if l.host != nil && l.options.DiscoverKubeAPIServers.Enabled {
		errs = append(errs, l.add(kubeapiserver.New(kubeapiserver.Config{Client: l.loopback, Host: l.host.config})))
	}
	if l.options.DiscoverEtcd.Enabled() {
		errs = append(errs, l.add(etcd.New(etcd.Config{Client: l.loopback, Options: l.options.DiscoverEtcd})))
	}
	return errors.Join(errs...)
}

func (l *loops) start(ctx context.Context, running *errgroup.Group) {
	if l.hostInformers != nil {
		// Not waited for: one that is backing off from a host that is down is slow to notice the end.
		l.hostInformers.StartWithContext(ctx)
	}
	l.informers.StartWithContext(ctx)
	running.Go(func() error {
		<-ctx.Done()
		l.informers.Shutdown()
		return nil
	})
	for _, loop := range l.all {
		running.Go(func() error { return loop.Run(ctx) })
	}
}

// trim drops from cached objects the bulk that no loop reads.
func trim(object any) (any, error) {
	if node, ok := object.(*corev1.Node); ok {
		node.Status = corev1.NodeStatus{Addresses: node.Status.Addresses}
	}
	return listwatch.DropManagedFields(object)
}
