package integration

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
)

func TestOneReplicaLeadsAtATimeAndCampaignsAgain(t *testing.T) {
	t.Parallel()
	const prefix = "/election-test"
	type leadership struct {
		name string
		term int64
	}
	leaderships := make(chan leadership, 16)
	var leading sync.Mutex
	campaign := func(name string, rank int) (stop func()) {
		elector := &election.Elector{Client: shared.etcd(t), Prefix: prefix, Rank: rank, Lead: func(ctx context.Context, term *election.Term) error {
			if !leading.TryLock() {
				t.Errorf("%s leads beside another", name)
				return nil
			}
			defer leading.Unlock()
			leaderships <- leadership{name, term.Number}
			<-ctx.Done()
			return nil
		}}
		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { elector.Run(ctx) })
		stop = func() {
			cancel()
			running.Wait()
		}
		t.Cleanup(stop)
		return stop
	}
	var last int64
	expect := func(name string) {
		t.Helper()
		select {
		case got := <-leaderships:
			if got.name != name || got.term <= last {
				t.Fatalf("%s leads in term %d after term %d, want %s", got.name, got.term, last, name)
			}
			last = got.term
		case <-time.After(waitTimeout):
			t.Fatalf("%s did not lead", name)
		}
	}

	campaign("old", 1)
	expect("old")
	// Deleting the election's keys simulates a wiped etcd. The next term's number must still be higher.
	_, err := shared.etcd(t).Delete(t.Context(), prefix, clientv3.WithPrefix())
	must(t, err)
	expect("old")
	stop := campaign("new", 2)
	expect("new")
	stop()
	expect("old")
}

func TestAReplicaThatLacksAProviderInUseLeadsOnlyAsALastResort(t *testing.T) {
	t.Parallel()
	etcd, err := embedded.Start(t.Context(), t.TempDir())
	must(t, err)
	t.Cleanup(etcd.Close)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{etcd.Endpoint()}, Logger: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	// join returns once the replica is the last of that many candidates.
	join := func(hasProvider bool, candidates int64) *testServer {
		s := newServer(t, func(o *options.Options) {
			o.ClusterName, o.API.Etcd.StorageConfig.Transport.ServerList = "one", []string{etcd.Endpoint()}
			if !hasProvider {
				o.ExtraProviders = nil
			}
		})
		eventually(t, func() error {
			response, err := client.Get(t.Context(), "/peer-apiserver/election/candidates/", clientv3.WithPrefix(), clientv3.WithCountOnly())
			if err == nil && response.Count != candidates {
				err = fmt.Errorf("there are %d candidates", response.Count)
			}
			return err
		})
		return s
	}
	terms := func() int64 {
		response, err := client.Get(t.Context(), "/peer-apiserver/election/term")
		must(t, err)
		return response.Kvs[0].Version
	}

	s := join(false, 1).newNamespace(t)
	join(false, 2)
	equipped := join(true, 3)
	s.addPeer("a")
	before := terms()
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	if got := terms() - before; got != 1 {
		t.Errorf("the handover took %d terms; the replica that was next in line should have led in none", got)
	}

	must(t, equipped.stop())
	eventually(t, s.bindingIs("web", "Accepted", "False/UnknownProvider"))
	must(t, equipped.start())
	eventually(t, s.bindingIs("web", "Accepted", "True/Accepted"))
}
