package peerendpoint

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const (
	ready    = peering.LeaseStateReady
	notReady = peering.LeaseStateNotReady
)

// dampedPeer is a marked peer with its holder, and the replicas that take its heartbeats.
type dampedPeer struct {
	clock    *clocktesting.FakePassiveClock
	peer     *peering.PeerEndpoint
	replicas []*damper
	beat     peering.PeerLeaseSpec
	writes   int
}

// newDampedPeer returns a peer that has just fallen, at replica 0.
func newDampedPeer(delaySeconds int32) *dampedPeer {
	p := &dampedPeer{clock: clocktesting.NewFakePassiveClock(time.Unix(1e9, 0)), peer: &peering.PeerEndpoint{}}
	p.replicas = []*damper{newDamper(p.clock), newDamper(p.clock), newDamper(p.clock)}
	p.peer.Spec.Lease, p.beat.Holder = &peering.LeasePolicy{DurationSeconds: 3600}, "one"
	p.say(0, ready)
	p.say(0, notReady)
	p.peer.Status.Flapping = &peering.FlappingStatus{DelaySeconds: delaySeconds, EndTime: metav1.NewTime(p.clock.Now().Add(time.Hour))}
	p.writes = 0
	return p
}

func (p *dampedPeer) wait(d time.Duration) { p.clock.SetTime(p.clock.Now().Add(d)) }

func (p *dampedPeer) say(replica int, state peering.LeaseState) {
	p.beat.State = state
	p.beat.Sequence++
	p.send(replica, p.beat)
}

// renew repeats the last heartbeat once a second.
func (p *dampedPeer) renew(replica, seconds int) {
	for range seconds {
		p.wait(time.Second)
		p.send(replica, p.beat)
	}
}

func (p *dampedPeer) send(replica int, beat peering.PeerLeaseSpec) {
	beat = p.replicas[replica].damp(p.peer, beat)
	if record := p.peer.Status.Lease; !isHeld(record) || !matchesRecord(record, beat) {
		p.peer.Status.Lease = nextRecord(record, beat, p.clock.Now())
		p.writes++
	}
}

func (p *dampedPeer) expire() { p.peer.Status.Lease.EndTime = new(metav1.NewMicroTime(p.clock.Now())) }

func TestWhatAMarkedPeersHeartbeatsWrite(t *testing.T) {
	for name, test := range map[string]struct {
		play func(*dampedPeer)
		// want has the record's holder, state and message.
		want   string
		writes int
	}{
		"ready for less than the delay": {func(p *dampedPeer) { p.renew(0, 60); p.say(0, ready); p.renew(0, 9) }, "one NotReady", 0},
		"ready for the delay":           {func(p *dampedPeer) { p.say(0, ready); p.renew(0, 10) }, "one Ready", 1},
		"a fall is written at once":     {func(p *dampedPeer) { p.say(0, ready); p.renew(0, 10); p.say(0, notReady) }, "one NotReady", 2},
		"a long silence on a stream":    {func(p *dampedPeer) { p.wait(time.Minute); p.say(0, ready) }, "one NotReady", 0},
		"a break starts the wait over": {func(p *dampedPeer) {
			p.say(0, ready)
			p.renew(0, 9)
			p.say(0, notReady)
			p.say(0, ready)
			p.renew(0, 9)
		}, "one NotReady", 0},
		"so does a break at another replica": {func(p *dampedPeer) {
			p.say(0, ready)
			p.renew(0, 9)
			p.say(1, notReady)
			p.say(0, ready)
			p.renew(0, 9)
		}, "one NotReady", 0},
		"so does a fall at another replica": {func(p *dampedPeer) {
			p.say(0, ready)
			p.renew(0, 25)
			p.say(1, notReady)
			p.say(0, ready)
			p.renew(0, 9)
		}, "one NotReady", 2},
		"so does an expiry": {func(p *dampedPeer) { p.say(0, ready); p.renew(0, 9); p.expire(); p.renew(0, 9) }, "one NotReady", 1},
		"a move does not":   {func(p *dampedPeer) { p.say(0, ready); p.renew(0, 9); p.renew(1, 1) }, "one Ready", 1},
		"nor does a move back": {func(p *dampedPeer) {
			p.say(1, ready)
			p.say(1, notReady)
			p.renew(1, 60)
			p.say(1, ready)
			p.renew(1, 9)
			p.renew(0, 1)
		}, "one Ready", 1},
		"a sequence that rises with every heartbeat": {func(p *dampedPeer) {
			for range 11 {
				p.wait(time.Second)
				p.beat.Sequence += 1000
				p.say(0, ready)
			}
		}, "one Ready", 1},
		"a sequence that jumps, with renewals between": {func(p *dampedPeer) {
			for range 6 {
				p.beat.Sequence += 1000
				p.say(0, ready)
				p.renew(0, 5)
			}
		}, "one Ready", 1},
		"a holder that returns after another, and counts from 1 again": {func(p *dampedPeer) {
			p.beat.Sequence = 100
			p.say(0, notReady)
			p.wait(time.Second)
			p.beat.Holder = "two"
			p.say(0, ready)
			p.beat.Holder, p.beat.Sequence = "one", 0
			p.say(0, ready)
			p.say(0, notReady)
			p.say(0, ready)
			p.renew(0, 10)
		}, "one Ready", 4},
		"a late Ready": {func(p *dampedPeer) {
			p.say(0, ready)
			late := p.beat
			p.say(0, notReady)
			p.renew(0, 20)
			p.send(0, late)
		}, "one NotReady", 0},
		"a new message":         {func(p *dampedPeer) { p.beat.Message = "full"; p.say(0, notReady); p.renew(0, 9) }, "one NotReady", 0},
		"a message that lasts":  {func(p *dampedPeer) { p.beat.Message = "full"; p.say(0, notReady); p.renew(0, 10) }, "one NotReady full", 1},
		"a drain":               {func(p *dampedPeer) { p.say(0, peering.LeaseStateDraining) }, "one Draining", 1},
		"a release":             {func(p *dampedPeer) { p.say(0, peering.LeaseStateReleased) }, "one Released", 1},
		"a take-over":           {func(p *dampedPeer) { p.beat.Holder = "two"; p.say(0, ready) }, "two Ready", 1},
		"a restart":             {func(p *dampedPeer) { p.say(0, peering.LeaseStateReleased); p.beat.Holder = "two"; p.say(0, ready) }, "two Ready", 2},
		"a crash":               {func(p *dampedPeer) { p.expire(); p.wait(time.Minute); p.beat.Holder = "two"; p.say(0, ready) }, "two NotReady", 1},
		"a lifted mark":         {func(p *dampedPeer) { p.say(0, ready); p.peer.Status.Flapping = nil; p.renew(0, 1) }, "one Ready", 1},
		"a mark that has ended": {func(p *dampedPeer) { p.renew(0, 3600); p.say(0, ready) }, "one Ready", 1},
	} {
		t.Run(name, func(t *testing.T) {
			p := newDampedPeer(10)
			test.play(p)
			record := p.peer.Status.Lease
			if got := strings.TrimSpace(fmt.Sprintf("%s %s %s", record.Holder, record.State, record.Message)); got != test.want || p.writes != test.writes {
				t.Errorf("the record is %q after %d writes, want %q after %d", got, p.writes, test.want, test.writes)
			}
		})
	}
}

func TestTheDelayIsBoundedAndNotReadyIsNeverIgnored(t *testing.T) {
	const interval = waitingDurationSeconds * time.Second / 3
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		p, replica := newDampedPeer(20), 0
		// A client either sends each heartbeat to any replica, or stays with one until that is lost.
		spread := seed%2 == 0
		for range 40 {
			state := ready
			if p.beat.State == ready {
				state = notReady
			}
			p.say(replica, state)
			since, beats := p.clock.Now(), random.IntN(1+random.IntN(90))
			lostAt := random.IntN(200)
			for i := range beats {
				if spread {
					replica = random.IntN(len(p.replicas))
				} else if i == lostAt {
					p.replicas[replica] = newDamper(p.clock)
					replica = random.IntN(len(p.replicas))
				}
				p.wait(interval)
				p.send(replica, p.beat)
				if stored := p.peer.Status.Lease.State; stored != state && (state == notReady || p.clock.Since(since) > 29*time.Second) {
					t.Fatalf("seed %d: the record says %s after %v of %s", seed, stored, p.clock.Since(since), state)
				}
			}
		}
	}
}

func TestFlappingAcrossReplicasWritesLittle(t *testing.T) {
	const changes = 200
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		p := newDampedPeer(20)
		for i := range changes {
			p.say(random.IntN(3), []peering.LeaseState{ready, notReady}[i%2])
			for range random.IntN(6) {
				p.renew(random.IntN(3), 1)
			}
		}
		if p.writes > changes/10 {
			t.Errorf("seed %d: %d changes made %d writes", seed, changes, p.writes)
		}
	}
}

func TestTheDampersMemoryIsBounded(t *testing.T) {
	p := newDampedPeer(10)
	for i := range 2 * maxReports {
		p.peer.UID = types.UID(fmt.Sprint(i))
		p.send(0, p.beat)
	}
	if got := p.replicas[0].reports.Len(); got != maxReports {
		t.Errorf("it remembers %d peers, want %d", got, maxReports)
	}
}

func TestAMarkChangesOnlyTheReasonOfAPeerThatIsOut(t *testing.T) {
	for name, test := range map[string]struct {
		play            func(*dampedPeer)
		reason, message string
	}{
		"held out": {func(*dampedPeer) {}, "Flapping", "The peer is flapping, so it must be ready for 10 s without a break to get traffic. The holder reported that it is not ready."},
		"let in":   {func(p *dampedPeer) { p.say(0, ready); p.renew(0, 10) }, "Ready", ""},
		"expired":  {(*dampedPeer).expire, "LeaseExpired", "The peer is flapping, so it must be ready for 10 s without a break to get traffic. Heartbeats have stopped."},
		"drained":  {func(p *dampedPeer) { p.peer.Spec.Drain = true }, "Draining", "spec.drain is set."},
		"ended":    {func(p *dampedPeer) { p.wait(time.Hour) }, "NotReady", "The holder reported that it is not ready."},
	} {
		p := newDampedPeer(10)
		test.play(p)
		deriveStatus(p.peer, nil, metav1.NewTime(p.clock.Now()))
		if got := p.peer.Status.Conditions[0]; got.Reason != test.reason || got.Message != test.message {
			t.Errorf("%s: got %s %q, want %s %q", name, got.Reason, got.Message, test.reason, test.message)
		}
	}
}
