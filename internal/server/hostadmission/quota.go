package hostadmission

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/admission"
	admissioninitializer "k8s.io/apiserver/pkg/admission/initializer"
	"k8s.io/apiserver/pkg/admission/plugin/resourcequota"
	"k8s.io/apiserver/pkg/quota/v1/generic"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

// quotaWorkers is how many namespaces can have their quotas updated at once.
const quotaWorkers = 5

// quotaPlugin enforces count/RESOURCE.GROUP in the host cluster's ResourceQuotas. It
// adds each new object to status.used, and kube-controller-manager subtracts deleted ones.
//
// k8s.io/apiserver's plugin does the same, but without the right to read quotas it would
// fail /readyz and every create. Roles from earlier releases lack that right.
type quotaPlugin struct {
	*admission.Handler
	client kubernetes.Interface
	stop   <-chan struct{}

	// informer spares namespaces with no quota a call to the host cluster, so that peers can register there while it is down.
	informer  cache.SharedIndexInformer
	evaluator resourcequota.Evaluator
	// watchForbidden is set if the informer lacks the right to sync, as opposed to not having synced yet.
	watchForbidden atomic.Bool
	reminder       rate.Sometimes
}

var (
	_ admission.ValidationInterface                 = (*quotaPlugin)(nil)
	_ admissioninitializer.WantsDrainedNotification = (*quotaPlugin)(nil)
	_ resourcequota.QuotaAccessor                   = (*quotaPlugin)(nil)
)

func newQuotaPlugin() *quotaPlugin {
	return &quotaPlugin{Handler: admission.NewHandler(admission.Create), reminder: rate.Sometimes{Interval: time.Hour}}
}

func (p *quotaPlugin) SetDrainedNotification(stop <-chan struct{}) { p.stop = stop }

// ValidateInitialization also starts the plugin, as k8s.io/apiserver's policy plugins do here.
func (p *quotaPlugin) ValidateInitialization() error {
	if p.client == nil || p.stop == nil {
		return errors.New("missing the host cluster's client or the stop channel")
	}
	p.evaluator = resourcequota.NewQuotaEvaluator(p, nil, generic.NewRegistry(nil), nil, nil, quotaWorkers, p.stop)
	p.informer = coreinformers.NewResourceQuotaInformer(p.client, metav1.NamespaceAll, 0, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
	err := p.informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, reflector *cache.Reflector, err error) {
		if p.ignoreForbidden(err) == nil {
			p.watchForbidden.Store(true)
			return
		}
		cache.DefaultWatchErrorHandler(ctx, reflector, err)
	})
	if err == nil {
		go p.informer.Run(p.stop)
	}
	return err
}

func (p *quotaPlugin) Validate(_ context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	if !p.mayBeLimited(a) {
		return nil
	}
	return p.evaluator.Evaluate(a)
}

func (p *quotaPlugin) mayBeLimited(a admission.Attributes) bool {
	if !p.informer.HasSynced() {
		return !p.watchForbidden.Load()
	}
	count := generic.ObjectCountQuotaResourceNameFor(a.GetResource().GroupResource())
	quotas, err := corelisters.NewResourceQuotaLister(p.informer.GetIndexer()).ResourceQuotas(a.GetNamespace()).List(labels.Everything())
	return err != nil || slices.ContainsFunc(quotas, func(quota *corev1.ResourceQuota) bool {
		_, limited := quota.Spec.Hard[count]
		return limited
	})
}

// GetQuotas asks the host cluster and not the cache. The evaluator retries at once when another
// replica has updated a quota first, and the cache would not have that update yet.
func (p *quotaPlugin) GetQuotas(namespace string) ([]corev1.ResourceQuota, error) {
	ctx, cancel := context.WithTimeout(context.Background(), hostTimeout)
	defer cancel()
	list, err := p.client.CoreV1().ResourceQuotas(namespace).List(ctx, metav1.ListOptions{})
	if err == nil {
		return list.Items, nil
	}
	if err := p.ignoreForbidden(err); err != nil {
		return nil, apierrors.NewServiceUnavailable(fmt.Sprintf("cannot read the namespace's ResourceQuotas from the host cluster: %v", err))
	}
	return nil, nil
}

func (p *quotaPlugin) UpdateQuotaStatus(quota *corev1.ResourceQuota) error {
	ctx, cancel := context.WithTimeout(context.Background(), hostTimeout)
	defer cancel()
	_, err := p.client.CoreV1().ResourceQuotas(quota.Namespace).UpdateStatus(ctx, quota, metav1.UpdateOptions{})
	return p.ignoreForbidden(err)
}

// ignoreForbidden logs a missing permission and returns nil for it.
func (p *quotaPlugin) ignoreForbidden(err error) error {
	if !apierrors.IsForbidden(err) {
		return err
	}
	p.reminder.Do(func() {
		klog.ErrorS(err, "ResourceQuotas are not enforced; grant the server list and watch on resourcequotas, and update on resourcequotas/status")
	})
	return nil
}
