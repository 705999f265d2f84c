package lease

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// termEtcd renews every lease, as an etcd leader does until it learns that it was replaced.
type termEtcd struct {
	etcdserverpb.UnimplementedLeaseServer
	etcdserverpb.UnimplementedKVServer
	// readTerm is 0 if reads get no answer, as without a majority.
	keepAliveTerm, readTerm uint64
	// lostReads is how many of the first reads get no answer, as from a frozen member.
	lostReads int32
	reads     atomic.Int32
}

func (e *termEtcd) LeaseKeepAlive(stream etcdserverpb.Lease_LeaseKeepAliveServer) error {
	for {
		request, err := stream.Recv()
		if err == nil {
			err = stream.Send(&etcdserverpb.LeaseKeepAliveResponse{Header: &etcdserverpb.ResponseHeader{RaftTerm: e.keepAliveTerm}, ID: request.ID, TTL: 15})
		}
		if err != nil {
			return err
		}
	}
}

func (e *termEtcd) Range(ctx context.Context, request *etcdserverpb.RangeRequest) (*etcdserverpb.RangeResponse, error) {
	if e.reads.Add(1) <= e.lostReads || e.readTerm == 0 && !request.Serializable {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return &etcdserverpb.RangeResponse{Header: &etcdserverpb.ResponseHeader{RaftTerm: e.readTerm}}, nil
}

func TestOnlyEtcdsCurrentLeaderRenewsALease(t *testing.T) {
	for name, c := range map[string]struct {
		keepAliveTerm, readTerm uint64
		want                    bool
	}{
		"the leader answers":                  {5, 5, true},
		"a newer leader answers":              {6, 5, true},
		"the leader is cut off from the rest": {5, 0, false},
		"the rest have elected another":       {5, 6, false},
	} {
		t.Run(name, func(t *testing.T) {
			store := storeOn(t, &termEtcd{keepAliveTerm: c.keepAliveTerm, readTerm: c.readTerm})
			// Without an error, false would mean that the lease has ended.
			if renewed, err := store.Renew(t.Context(), "uid", "record", 15*time.Second); renewed != c.want || (err == nil) != c.want {
				t.Errorf("got %v, %v, want %v", renewed, err, c.want)
			}
		})
	}
}

func TestAFrozenEtcdMemberFailsNoRenewalThatAnotherAnswered(t *testing.T) {
	store := storeOn(t, &termEtcd{keepAliveTerm: 5, readTerm: 5, lostReads: 1})
	if renewed, err := store.Renew(t.Context(), "uid", "record", 15*time.Second); !renewed || err != nil {
		t.Errorf("got %v, %v, want a renewal", renewed, err)
	}
}

// lost is the duration of a read that outlasts any test's renewals.
const lost = time.Minute

// checkWithReads returns a leaderCheck whose reads take the durations in turn, and give the terms in turn.
// It also returns the count of its reads. Call it inside synctest.Test.
func checkWithReads(t *testing.T, durations []time.Duration, terms ...uint64) (*leaderCheck, *atomic.Int64) {
	var reads atomic.Int64
	ctx := t.Context()
	return newLeaderCheck(func() (uint64, error) {
		n := int(reads.Add(1) - 1)
		select {
		case <-time.After(durations[n%len(durations)]):
			return terms[n%len(terms)], nil
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}), &reads
}

func TestSteadyRenewalsShareReadsAndDoNotWaitForThem(t *testing.T) {
	for name, durations := range map[string][]time.Duration{
		"etcd is quick":                 {time.Millisecond},
		"etcd has a slow disk":          {150 * time.Millisecond},
		"one member of three is frozen": {time.Millisecond, lost, time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				leader, reads := checkWithReads(t, durations, 5)
				began := time.Now()
				for i := range 2000 {
					sent := time.Now()
					if err := leader.check(t.Context(), 5, sent); err != nil || i > 0 && time.Since(sent) > 0 {
						t.Fatalf("renewal %d got %v after %v, want success at once", i, err, time.Since(sent))
					}
					time.Sleep(time.Millisecond)
				}
				if limit := int64(time.Since(began)/leaderReadInterval) + 1; reads.Load() > limit {
					t.Errorf("got %d reads, want at most %d", reads.Load(), limit)
				}

				synctest.Wait()
				before := reads.Load()
				time.Sleep(time.Hour)
				if reads.Load() != before {
					t.Errorf("got %d reads with no renewal", reads.Load()-before)
				}
			})
		})
	}
}

func TestAReadConfirmsTheLeaderForAShortTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leader, _ := checkWithReads(t, append([]time.Duration{0}, slices.Repeat([]time.Duration{lost}, 100)...), 5)
		for _, pause := range []time.Duration{0, leaderTrustTime - 1} {
			time.Sleep(pause)
			if err := leader.check(t.Context(), 5, time.Now()); err != nil {
				t.Fatalf("%v after the read: %v", pause, err)
			}
		}
		time.Sleep(time.Nanosecond)
		sent := time.Now()
		if err := leader.check(t.Context(), 5, sent); !errors.Is(err, context.DeadlineExceeded) || time.Since(sent) != renewTimeout {
			t.Errorf("got %v after %v, want a timeout after %v", err, time.Since(sent), renewTimeout)
		}
	})
}

func TestTheReadThatBeganLastNamesTheLeader(t *testing.T) {
	for name, c := range map[string]struct {
		lateTerm, nextTerm, keepAliveTerm uint64
		want                              error
	}{
		"another leader was elected":      {5, 6, 5, errFormerLeader},
		"etcd was restored from a backup": {5, 2, 2, nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const late = leaderReadInterval + 10*time.Millisecond
				leader, _ := checkWithReads(t, []time.Duration{late, 0}, c.lateTerm, c.nextTerm)
				for _, when := range []string{"before", "after"} {
					if err := leader.check(t.Context(), c.keepAliveTerm, time.Now()); !errors.Is(err, c.want) {
						t.Errorf("%s the first read's late answer: got %v, want %v", when, err, c.want)
					}
					time.Sleep(20 * time.Millisecond)
				}
			})
		})
	}
}

func TestASlowReadConfirmsOnlyTheMomentThatItBegan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leader, _ := checkWithReads(t, append([]time.Duration{2 * leaderTrustTime}, slices.Repeat([]time.Duration{lost}, 100)...), 5)
		if err := leader.check(t.Context(), 5, time.Now()); err != nil {
			t.Errorf("the renewal that started the read got %v, want success", err)
		}
		if err := leader.check(t.Context(), 5, time.Now()); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a renewal after the read's answer got %v, want a timeout", err)
		}
	})
}

func TestARefusedRenewalSaysWhyEtcdsReadsFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		refused := errors.New("too many requests")
		leader := newLeaderCheck(func() (uint64, error) { return 0, refused })
		if err := leader.check(t.Context(), 5, time.Now()); !errors.Is(err, refused) {
			t.Errorf("got %v, want %v", err, refused)
		}
	})
}

func TestARenewalDoesNotBlameAnErrorThatHasPassed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		answers := make(chan error, 2)
		answers <- errors.New("too many requests")
		answers <- nil
		defer close(answers)
		leader := newLeaderCheck(func() (uint64, error) { return 5, <-answers })
		if err := leader.check(t.Context(), 5, time.Now()); err != nil {
			t.Fatalf("got %v after one failed read, want success", err)
		}
		time.Sleep(leaderTrustTime)
		if err := leader.check(t.Context(), 5, time.Now()); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v while reads get no answer, want a timeout", err)
		}
	})
}

func TestACanceledRenewalStopsWaitingForARead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leader, _ := checkWithReads(t, []time.Duration{lost}, 5)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if err := leader.check(ctx, 5, time.Now()); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want %v", err, context.Canceled)
		}
	})
}
