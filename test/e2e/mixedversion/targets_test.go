//go:build e2e

package mixedversion

import (
	"net/http"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestTargetsNeedNeitherLeaderNorEtcd(t *testing.T) {
	t.Parallel()
	etcd := framework.StartEtcd(t)
	leader := framework.StartServer(t, framework.ServerOptions{Etcd: etcd})
	createWeb(t, leader)
	follower := framework.StartServer(t, framework.ServerOptions{Join: leader})
	partial := framework.StartServer(t, framework.ServerOptions{Join: leader, Flags: []string{withoutBindings}})
	const path = bindingsPath + "/web/targets?port=9100"
	wantTargets := func(replica *framework.Server) {
		t.Helper()
		answer := get(t, replica.Client, path)
		framework.Must(t, answer.is(http.StatusOK))
		wantText(t, answer.body, `"__meta_peer_name": "web-1"`)
		wantText(t, answer.body, `:9100"`)
	}
	awaitRegistered(t, leader, follower)
	for _, replica := range []*framework.Server{leader, follower, partial} {
		awaitStatus(t, replica.Client, path, http.StatusOK)
		wantTargets(replica)
	}

	leader.Kill(t)
	etcd.Members[0].Freeze(t)
	defer etcd.Members[0].Resume(t)
	wantTargets(follower)
}
