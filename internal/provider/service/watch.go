package service

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/listwatch"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Watch reports the balancer of every owned object that is created, changed or deleted. That
// includes the provider's own writes, which is harmless: the Ensure that follows writes
// nothing.
func (p *Provider) Watch(ctx context.Context, changed func(provider.Ref)) {
	report := func(event any) {
		if tombstone, ok := event.(cache.DeletedFinalStateUnknown); ok {
			event = tombstone.Obj
		}
		if object, ok := event.(metav1.Object); ok {
			if ref, ok := refOf(object); ok {
				changed(ref)
			}
		}
	}
	handler := cache.ResourceEventHandlerFuncs{
		AddFunc:    report,
		DeleteFunc: report,
		UpdateFunc: func(old, _ any) {
			// Report the old object, because the edit may have removed the binding's name.
			report(old)
		},
	}

	factory := informers.NewSharedInformerFactoryWithOptions(p.client, 0,
		informers.WithTweakListOptions(func(options *metav1.ListOptions) { options.LabelSelector = labelBalancer }),
		informers.WithTransform(listwatch.DropManagedFields))
	defer factory.Shutdown()
	for _, informer := range []cache.SharedIndexInformer{
		factory.Core().V1().Services().Informer(),
		factory.Core().V1().Endpoints().Informer(),
		factory.Discovery().V1().EndpointSlices().Informer(),
	} {
		if _, err := informer.AddEventHandler(handler); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot watch published objects; edits are repaired at the next resync")
		}
	}
	factory.Start(ctx.Done())
	<-ctx.Done()
}
