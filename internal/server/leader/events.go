package leader

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/events"
)

// addEvents makes the term's recorder. It stores in the host cluster or, when standalone, in the server's own etcd.
func (l *loops) addEvents(ctx context.Context) error {
	sink := l.createInHostCluster
	if l.Config.Standalone {
		sink = l.EventStore.Create
		l.all = append(l.all, l.EventStore)
	}
	l.events = events.NewRecorder(klog.FromContext(ctx), sink)
	return l.add(l.events, l.events.WatchPeers(l.informers.Peering().V1alpha1().PeerEndpoints()))
}

func (l *loops) createInHostCluster(ctx context.Context, event *corev1.Event) error {
	_, err := l.Config.HostCluster.Client.CoreV1().Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
	return err
}
