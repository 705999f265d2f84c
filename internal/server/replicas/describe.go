package replicas

import (
	"cmp"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/internal/server/cluster"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Observations are what one replica knows of them all.
type Observations struct {
	Records []v1alpha1.PeerEndpoint
	// Members are those of the embedded etcd. Without any, External describes the etcd that all share.
	Members  []cluster.Status
	External peering.ReplicaEtcd
	// Leader is the address of the replica that runs the control loops, if that is known.
	Leader string
}

// Describe returns a replica for each member of the embedded etcd, or else for each PeerEndpoint.
func (o Observations) Describe() (replicas []peering.ServerReplica) {
	members := o.Members
	if len(members) == 0 {
		for _, record := range o.Records {
			members = append(members, cluster.Status{Name: record.Name, APIAddress: addressOf(record), Etcd: o.External})
		}
	}
	differing := differences(o.Records)
	for _, member := range members {
		replica := peering.ServerReplica{
			ObjectMeta: metav1.ObjectMeta{Name: member.Name},
			Status:     peering.ServerReplicaStatus{Address: member.APIAddress, Etcd: member.Etcd, Leader: o.Leader != "" && o.Leader == member.APIAddress},
		}
		if i := slices.IndexFunc(o.Records, func(r v1alpha1.PeerEndpoint) bool { return addressOf(r) == member.APIAddress }); i >= 0 {
			record, status := o.Records[i], &replica.Status
			replica.CreationTimestamp = record.CreationTimestamp
			status.Version, status.Ready, status.Differences = record.Spec.Version, HoldsLease(record) && member.Etcd.Healthy, differing[record.Name]
			if lease := record.Status.Lease; lease != nil {
				status.APILevel = int32(apilevel.Of(record.Annotations, lease.Holder))
			}
		}
		replicas = append(replicas, replica)
	}
	slices.SortFunc(replicas, func(a, b peering.ServerReplica) int { return cmp.Compare(a.Name, b.Name) })
	return replicas
}
