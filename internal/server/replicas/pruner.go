package replicas

import (
	"context"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	listers "github.com/peer-apiserver/peer-apiserver/pkg/generated/listers/peering/v1alpha1"
)

// Pruner deletes the PeerEndpoints of replicas that have left the embedded etcd or changed their address,
// so that machines stop dialling them. It runs on the leader.
type Pruner struct {
	Client clientset.Interface
	Peers  listers.PeerEndpointLister
	// MemberAddresses returns none if there is nothing to compare with.
	MemberAddresses func(context.Context) ([]string, error)
}

// Run prunes until ctx ends. It tries again after any failure.
func (p Pruner) Run(ctx context.Context) error {
	const period = 2 * time.Second
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, period)
		defer cancel()
		// A replica is a member before it registers, so in this order a new one is never taken for a stray.
		records, _ := p.Peers.PeerEndpoints(options.SystemNamespace).List(selector) // A cache cannot fail.
		addresses, err := p.MemberAddresses(ctx)
		if err != nil || len(addresses) == 0 {
			return
		}
		for _, record := range records {
			if slices.Contains(addresses, addressOf(*record)) {
				continue
			}
			unchanged := metav1.NewRVDeletionPrecondition(record.ResourceVersion)
			if p.Client.PeeringV1alpha1().PeerEndpoints(record.Namespace).Delete(ctx, record.Name, *unchanged) == nil {
				klog.FromContext(ctx).Info("Deleted the PeerEndpoint of a replica that was removed or has moved", "peer", klog.KObj(record))
			}
		}
	}, period)
	return nil
}
