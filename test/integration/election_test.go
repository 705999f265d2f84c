package integration

import (
	"context"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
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
