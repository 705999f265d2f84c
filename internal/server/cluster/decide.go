package cluster

import (
	"fmt"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
)

const (
	howToJoinAgain   = `start it with --join and a new token from "kubectl peering invite replica"`
	howToStartAfresh = `run "kubectl peering revoke --role replica NAME", empty its data directory, and ` + howToJoinAgain
)

// findings are what a server has when it starts.
type findings struct {
	dataDir string
	// membership and token may be nil.
	membership  *datadir.Membership
	token       *join.Token
	hasEtcdData bool
	// caHash is that of the serving CA, or empty if there is none yet.
	caHash string
}

func (f findings) hasForeignToken() bool {
	return f.token != nil && f.caHash != "" && f.token.CAHash != f.caHash
}

// decide says whether the server must join before it starts etcd, or why it must not run. Once it
// has a membership it never founds a cluster: two clusters with the same CAs would both be trusted.
func (f findings) decide() (mustJoin bool, err error) {
	stored := f.membership
	if stored.IsMember() {
		if !f.hasEtcdData {
			return false, fmt.Errorf(`the etcd data of the replica %[1]s is missing from %[2]s, and it will not found a second cluster; run "kubectl peering revoke --role replica %[1]s" `+
				`and %[3]s, or if no other replica is left, run "peer-apiserver restore"`, stored.Name, datadir.Etcd(f.dataDir), howToJoinAgain)
		}
		return false, nil
	}
	switch {
	case f.hasForeignToken():
		return false, fmt.Errorf("%s belongs to another installation than the token; join with an empty --data-dir", f.dataDir)
	case stored == nil && f.token != nil && f.hasEtcdData:
		return false, fmt.Errorf("%s has data of its own; join with an empty --data-dir, or if this is the server that made the token, leave --join out", f.dataDir)
	case stored == nil:
		return f.token != nil, nil
	case stored.State == datadir.Removed && (f.token == nil || f.token.Invitation == stored.Invitation):
		return false, errRemoved(stored.Name)
	case f.token == nil:
		return false, fmt.Errorf("this replica has not finished joining: give --join its token again, or to found a new installation, empty %s", f.dataDir)
	}
	return true, nil
}

func errRemoved(name string) error {
	return fmt.Errorf("the replica %s was removed from its cluster, by a revocation or by a restore or recovery on another replica, and must not run; to make it a replica again, %s",
		name, howToJoinAgain)
}
