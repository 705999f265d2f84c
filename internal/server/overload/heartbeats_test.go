package overload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/peer-apiserver/peer-apiserver/pkg/registry/peerendpoint"
)

const shortLease = 2 * time.Second

// slowLeases takes its time over each renewal.
type slowLeases struct {
	peerendpoint.Leases
	delay  time.Duration
	lapsed bool
}

func (l *slowLeases) Renew(context.Context, types.UID, string, time.Duration) (bool, error) {
	time.Sleep(l.delay)
	return !l.lapsed, nil
}

func newShares() *Shares {
	return NewShares(func(caller user.Info) bool { return strings.HasPrefix(caller.GetName(), "peer") })
}

func as(t *testing.T, name string) context.Context {
	return request.WithUser(t.Context(), &user.DefaultInfo{Name: name})
}

// replica runs in a synctest bubble.
type replica struct {
	*Heartbeats
	t      *testing.T
	leases slowLeases
}

func newReplica(t *testing.T) *replica {
	r := &replica{t: t}
	isServer := func(ctx context.Context) bool { return callerOf(ctx).GetName() == "server" }
	r.Heartbeats = NewHeartbeats(&r.leases, newShares(), isServer, &Signal{})
	return r
}

// attempt is a call of AwaitTurn. done and err are nil while it waits.
type attempt struct {
	mu   sync.Mutex
	done func()
	err  error
}

func (r *replica) send(caller string, live, onStream bool, ttl time.Duration) *attempt {
	a := &attempt{}
	go func() {
		done, err := r.AwaitTurn(as(r.t, caller), live, onStream, ttl)
		a.mu.Lock()
		defer a.mu.Unlock()
		a.done, a.err = done, err
	}()
	synctest.Wait()
	return a
}

func (r *replica) returnAs(caller string) *attempt { return r.send(caller, false, false, shortLease) }

// occupy takes all the turns of returning peers.
func (r *replica) occupy() (writers []*attempt) {
	for range maxWriters {
		writers = append(writers, r.returnAs("admin"))
	}
	r.expect("the last writer", writers[maxWriters-1], "writing")
	return writers
}

func (r *replica) expect(what string, a *attempt, want string) {
	r.t.Helper()
	synctest.Wait()
	a.mu.Lock()
	defer a.mu.Unlock()
	got := "waiting"
	switch {
	case a.done != nil:
		got = "writing"
	case apierrors.IsTooManyRequests(a.err):
		got = "refused"
	case a.err != nil:
		got = a.err.Error()
	}
	if got != want {
		r.t.Fatalf("%s is %s, want %s", what, got, want)
	}
}

func (r *replica) expectOverloaded(want bool) {
	r.t.Helper()
	if got := r.signal.Raised(); got != want {
		r.t.Errorf("overloaded is %v, want %v", got, want)
	}
}

func (r *replica) renewAs(caller string) error {
	_, err := r.Renew(as(r.t, caller), "uid", "record", shortLease)
	return err
}

func TestReturningPeersHoldUpNobodyElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(t)
		writers := r.occupy()
		returning := r.returnAs("peer-a")
		r.expect("a returning peer", returning, "waiting")
		r.expect("a live peer", r.send("peer-b", true, false, shortLease), "writing")
		r.expect("the server", r.returnAs("server"), "writing")
		must(t, r.renewAs("peer-c"))
		writers[0].done()
		r.expect("the returning peer", returning, "writing")
		r.expectOverloaded(false)
	})
}

func TestAHeartbeatIsRefusedBeforeItsClientGivesUp(t *testing.T) {
	for _, c := range []struct {
		onStream  bool
		ttl, want time.Duration
	}{
		{false, 0, time.Second / 3},
		{false, shortLease, time.Second / 3},
		{false, 3 * time.Second, time.Second / 2},
		{false, time.Hour, maxPatience},
		{true, shortLease, streamPatience},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newReplica(t)
			r.occupy()
			a, what := r.send("peer", false, c.onStream, c.ttl), fmt.Sprintf("%+v", c)
			time.Sleep(c.want - time.Millisecond)
			r.expect(what, a, "waiting")
			time.Sleep(time.Millisecond)
			r.expect(what, a, "refused")
			r.expectOverloaded(true)
			time.Sleep(signalLinger)
			r.expectOverloaded(false)
		})
	}
}

func TestAClientThatHasGoneGetsNoTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(t)
		writers := r.occupy()
		ctx, cancel := context.WithTimeout(as(t, "peer-gone"), time.Millisecond)
		defer cancel()
		if _, err := r.AwaitTurn(ctx, false, false, shortLease); err == nil {
			t.Fatal("it got a turn")
		}
		next := r.returnAs("peer")
		writers[0].done()
		r.expect("the next", next, "writing")
		r.expectOverloaded(false)
	})
}

func TestOneIdentityCannotFillTheQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(t)
		writers := r.occupy()
		for range maxWaitingOfOneUser {
			r.expect("one of a fleet", r.returnAs("admin"), "waiting")
		}
		r.expect("one more of that fleet", r.returnAs("admin"), "refused")
		r.expectOverloaded(false)
		if !r.Behind() {
			t.Error("handshakes are not held back")
		}

		other := r.returnAs("peer")
		writers[0].done()
		writers[1].done()
		r.expect("another identity", other, "writing")

		for i := range maxWaiting - maxWaitingOfOneUser + 1 {
			r.expect("a peer", r.returnAs(fmt.Sprint("peer-", i)), "waiting")
		}
		r.expect("a peer at a full queue", r.returnAs("peer-last"), "refused")
		r.expectOverloaded(true)
	})
}

func TestSlowRenewalsHoldBackReturningPeers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(t)
		r.leases = slowLeases{delay: time.Second, lapsed: true}
		must(t, r.renewAs("peer"))
		if r.Behind() {
			t.Error("a lapsed lease counts as a slow renewal")
		}

		r.leases = slowLeases{delay: 2 * slowRenewal}
		must(t, r.renewAs("peer"))
		for range maxWritersWhenSlow {
			r.expect("a returning peer", r.returnAs("admin"), "writing")
		}
		r.expect("one more", r.returnAs("admin"), "waiting")
		r.expect("a live peer", r.send("admin", true, false, shortLease), "writing")
		r.expectOverloaded(false)

		r.leases.delay = 2 * longWait
		must(t, r.renewAs("peer"))
		r.expectOverloaded(true)
	})
}

func TestEachAllowanceIsOnePeersOwn(t *testing.T) {
	calls := map[use]func(r *replica, caller string) error{
		useRenewal: (*replica).renewAs,
		useRecord:  func(r *replica, caller string) error { return r.ChargeRecord(as(r.t, caller), false) },
		useLookup: func(r *replica, caller string) error {
			done, err := r.AwaitTurn(as(r.t, caller), true, false, shortLease)
			if err == nil {
				done()
			}
			return err
		},
	}
	for flooded, call := range calls {
		synctest.Test(t, func(t *testing.T) {
			r, allowance := newReplica(t), allowances[flooded]
			for range allowance.burst {
				must(t, call(r, "peer"))
			}
			if err := call(r, "peer"); !apierrors.IsTooManyRequests(err) {
				t.Errorf("past the share of %s: got %v", allowance.name, err)
			}
			r.expectOverloaded(false)
			for other, otherCall := range calls {
				if other != flooded {
					must(t, otherCall(r, "peer"))
				}
			}
			must(t, call(r, "peer-other"))
			for range 10 * allowance.burst {
				must(t, call(r, "admin"))
			}
			time.Sleep(allowance.every)
			must(t, call(r, "peer"))
		})
	}
}

func TestAPeerHasFewHeartbeatsInProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newReplica(t)
		var last *attempt
		for range maxLookupsOfAPeer {
			last = r.returnAs("peer")
		}
		r.expect("one too many", r.returnAs("peer"), "refused")
		last.done()
		r.expect("the next", r.returnAs("peer"), "writing")
	})
}

func TestTheQueueIsFairAndKeepsEachIdentitysOrder(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		var q fairQueue
		const identities = 5
		var (
			waiting [identities][]*ticket
			passed  [identities]int // turns of others since the identity's own, or since it began to wait
		)
		for range 1000 {
			switch i := min(random.IntN(2*identities), identities-1); random.IntN(5) {
			case 0, 1:
				if q.length == 0 {
					continue
				}
				got, found := q.pop(), false
				for i, own := range waiting {
					if len(own) > 0 && own[0] == got {
						waiting[i], passed[i], found = own[1:], 0, true
					} else if len(own) > 0 {
						if passed[i]++; passed[i] >= identities {
							t.Fatalf("seed %d: identity %d was passed over %d times", seed, i, passed[i])
						}
					}
				}
				if !found || q.remove(got) {
					t.Fatalf("seed %d: got a ticket that is nobody's oldest, or is still queued", seed)
				}
			case 2:
				if last := len(waiting[i]) - 1; last >= 0 && q.remove(waiting[i][last]) {
					waiting[i] = waiting[i][:last]
				}
			default:
				if len(waiting[i]) == 0 {
					passed[i] = 0
				}
				waiting[i] = append(waiting[i], &ticket{})
				q.push(fmt.Sprint(i), waiting[i][len(waiting[i])-1])
			}
			for i, own := range waiting {
				if got := q.lengthOf(fmt.Sprint(i)); got != len(own) {
					t.Fatalf("seed %d: identity %d has %d tickets, want %d", seed, i, got, len(own))
				}
			}
		}
	}
}
