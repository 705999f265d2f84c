package election

import (
	"context"
	"errors"
	"strconv"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ErrNoLeader means that no replica is campaigning.
var ErrNoLeader = errors.New("no replica leads")

// addressKey is where the candidate with this lease publishes its address. The candidate's own key
// cannot carry it, because replicas of the first release read that key's whole value as the rank.
func addressKey(prefix string, lease clientv3.LeaseID) string {
	return prefix + "/addresses/" + strconv.FormatInt(int64(lease), 16)
}

// LeaderAddress returns the Address of the elected replica. That is empty if the replica is of a
// release that publishes none.
func LeaderAddress(ctx context.Context, client clientv3.KV, prefix string) (string, error) {
	// Read both at one revision, or a leader that has just left would seem to have no address.
	response, err := client.Txn(ctx).Then(
		clientv3.OpGet(prefix+"/candidates/", clientv3.WithFirstCreate()...),
		clientv3.OpGet(prefix+"/addresses/", clientv3.WithPrefix()),
	).Commit()
	if err != nil {
		return "", err
	}
	elected := response.Responses[0].GetResponseRange().Kvs
	if len(elected) == 0 {
		return "", ErrNoLeader
	}
	for _, address := range response.Responses[1].GetResponseRange().Kvs {
		if address.Lease == elected[0].Lease {
			return string(address.Value), nil
		}
	}
	return "", nil
}
