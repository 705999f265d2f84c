package revocation

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	client "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
	informers "github.com/peer-apiserver/peer-apiserver/pkg/generated/informers/peering/v1alpha1"
)

const (
	workers     = 4
	syncTimeout = 10 * time.Second
	byTarget    = "target"
)

// Remover deletes the PeerEndpoints and Credentials of revoked machines, and takes replicas out of etcd.
// It goes on after it has set a Revocation's removalTime, because a write that was authorized just before can still arrive.
type Remover struct {
	client client.PeeringV1alpha1Interface
	// hostNamespace has the records of balancer hosts and replicas.
	hostNamespace string
	removeReplica func(ctx context.Context, name string) error
	revocations   cache.Indexer
	peers         cache.Store
	credentials   cache.Store
	synced        []cache.InformerSynced
	// queue has the names of Revocations.
	queue workqueue.TypedRateLimitingInterface[string]
}

// NewRemover must be called before the informers are started. removeReplica is nil with an external etcd.
func NewRemover(client client.PeeringV1alpha1Interface, informers informers.Interface, hostNamespace string, removeReplica func(context.Context, string) error) (*Remover, error) {
	revocations, peers, credentials := informers.Revocations().Informer(), informers.PeerEndpoints().Informer(), informers.Credentials().Informer()
	r := &Remover{
		client: client, hostNamespace: hostNamespace, removeReplica: removeReplica,
		revocations: revocations.GetIndexer(), peers: peers.GetStore(), credentials: credentials.GetStore(),
		synced: []cache.InformerSynced{revocations.HasSynced, peers.HasSynced, credentials.HasSynced},
	}
	err := errors.Join(
		revocations.AddIndexers(cache.Indexers{byTarget: func(object any) ([]string, error) {
			return []string{targetOf(object.(*v1alpha1.Revocation)).String()}, nil
		}}),
		onWrite(revocations, func(revocation *v1alpha1.Revocation) { r.queue.Add(revocation.Name) }),
		onWrite(peers, func(peer *v1alpha1.PeerEndpoint) { r.enqueue(targetOfPeer(peer)) }),
		onWrite(credentials, func(credential *v1alpha1.Credential) { r.enqueue(targetOfCredential(credential)) }),
	)
	r.queue = workqueue.NewTypedRateLimitingQueueWithConfig(
		workqueue.NewTypedItemExponentialFailureRateLimiter[string](10*time.Millisecond, time.Second),
		workqueue.TypedRateLimitingQueueConfig[string]{Name: "revocations"})
	return r, err
}

func onWrite[T any](informer cache.SharedIndexInformer, handle func(T)) error {
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { handle(object.(T)) },
		UpdateFunc: func(_, object any) { handle(object.(T)) },
	})
	return err
}

func (r *Remover) enqueue(t target) {
	names, _ := r.revocations.IndexKeys(byTarget, t.String()) // The index exists.
	for _, name := range names {
		r.queue.Add(name)
	}
}

// Run works until ctx ends.
func (r *Remover) Run(ctx context.Context) error {
	context.AfterFunc(ctx, r.queue.ShutDown)
	if !cache.WaitForCacheSync(ctx.Done(), r.synced...) {
		return nil
	}
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for r.syncNext(ctx) {
			}
		})
	}
	running.Wait()
	return nil
}

func (r *Remover) syncNext(ctx context.Context) bool {
	name, shutDown := r.queue.Get()
	if shutDown || ctx.Err() != nil {
		return false
	}
	defer r.queue.Done(name)
	syncing, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	err := r.sync(syncing, name)
	if err == nil {
		r.queue.Forget(name)
		return true
	}
	if !apierrors.IsConflict(err) && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot remove a revoked machine; retrying", "revocation", name)
	}
	r.queue.AddRateLimited(name)
	return true
}

// sync uses the caches only to see whether there is work. It deletes by what it reads from etcd.
func (r *Remover) sync(ctx context.Context, name string) error {
	object, exists, _ := r.revocations.GetByKey(name) // A store in memory cannot fail.
	if !exists {
		return nil
	}
	cached := object.(*v1alpha1.Revocation)
	target := targetOf(cached)
	record := cache.NewObjectName(cmp.Or(target.namespace, r.hostNamespace), target.name)
	if cached.Status.RemovalTime != nil && !r.seesLeftovers(cached, record) {
		return nil
	}

	var peer *v1alpha1.PeerEndpoint
	var credential *v1alpha1.Credential
	peers, credentials := r.client.PeerEndpoints(record.Namespace), r.client.Credentials(record.Namespace)
	// Admins and viewers have no records.
	if slices.Contains([]pki.Role{pki.PeerRole, pki.Balancer, pki.Replica}, target.role) {
		var peerErr, credentialErr error
		peer, peerErr = nilIfAbsent(peers.Get(ctx, record.Name, metav1.GetOptions{}))
		credential, credentialErr = nilIfAbsent(credentials.Get(ctx, record.Name, metav1.GetOptions{}))
		if err := errors.Join(peerErr, credentialErr); err != nil {
			return err
		}
	}
	// This is read last, so that a peer which was declared after removalTime is never judged by an older copy.
	revocation, err := nilIfAbsent(r.client.Revocations().Get(ctx, name, metav1.GetOptions{}))
	if revocation == nil || revocation.UID != cached.UID {
		return err
	}
	// A newer Credential means that the name has joined again, which it could only after the removal.
	rejoined := credential != nil && !removesCredential(revocation, credential)
	if target.role == pki.Replica && r.removeReplica != nil && revocation.Status.RemovalTime == nil && !rejoined {
		if err := r.removeReplica(ctx, revocation.Spec.Name); err != nil {
			return err
		}
	}
	// A peer that only waits for someone's finalizer is out of its balancers already.
	if peer != nil && peer.DeletionTimestamp == nil && removesPeer(revocation, peer, time.Now()) {
		if err := peers.Delete(ctx, peer.Name, ifUnchanged(peer)); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		klog.FromContext(ctx).Info("Deleted the PeerEndpoint of a revoked machine", "peer", klog.KObj(peer), "revocation", name)
	}
	if credential != nil && removesCredential(revocation, credential) {
		if err := credentials.Delete(ctx, credential.Name, ifUnchanged(credential)); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	if revocation.Status.RemovalTime == nil {
		revocation.Status.RemovalTime = new(metav1.Now())
		_, err = nilIfAbsent(r.client.Revocations().UpdateStatus(ctx, revocation, metav1.UpdateOptions{}))
	}
	return err
}

func (r *Remover) seesLeftovers(revocation *v1alpha1.Revocation, record cache.ObjectName) bool {
	peer, hasPeer, _ := r.peers.GetByKey(record.String())
	credential, hasCredential, _ := r.credentials.GetByKey(record.String())
	return hasPeer && removesPeer(revocation, peer.(*v1alpha1.PeerEndpoint), time.Now()) ||
		hasCredential && removesCredential(revocation, credential.(*v1alpha1.Credential))
}

func nilIfAbsent[T any](object *T, err error) (*T, error) {
	switch {
	case err == nil:
		return object, nil
	case apierrors.IsNotFound(err):
		return nil, nil
	}
	return nil, err
}

// ifUnchanged keeps a deletion from hitting an object that a later machine has written meanwhile.
func ifUnchanged(object metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}}
}
