package heartbeat

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// sender gets a Heartbeat's state to the server and renews it, over whichever link answers.
//
// Run's goroutine sends, in await. Each link has a goroutine that receives, and which wakes Run's
// only if there is something to do. So a renewal on a stream wakes each of the two once.
type sender struct {
	config    *Config
	heartbeat *Heartbeat
	ctx       context.Context     // has Run's values, and outlasts Run's context for the release
	transport *failover.Transport // nil with any client but the agent's
	dial      dialStream          // nil if streams cannot be used
	timer     *time.Timer
	woken     chan struct{}
	posts     sync.WaitGroup // the calls of Client.CreateLease
	// hasUnacknowledged is a field so that tests need no socket.
	hasUnacknowledged func(net.Conn) bool

	mu sync.Mutex
	routes
	// outgoing is a stream from before the transport's last change, and generation counts those changes.
	outgoing   *link
	generation int
	streams    streamPolicy
	log        failureLog
	// takeOver is set until the first success, so that a restarted process displaces its predecessor.
	takeOver bool
	sequence int64 // of the newest heartbeat
	// round rises whenever a plain heartbeat becomes due, and answeredRound is the round in which the
	// link that last answered was opened. While they differ, a heartbeat is still to be delivered.
	round, answeredRound int
	nextRenewal          time.Time // zero until the first answer
	// outcome is what await will return. With reportRenewals, even an unchanged answer is one.
	outcome        *outcome
	reportRenewals bool
}

// outcome is an answer to a heartbeat, or an error that a retry cannot cure.
type outcome struct {
	beat  v1alpha1.PeerLeaseSpec
	lease *v1alpha1.PeerLease
	err   error
}

func newSender(ctx context.Context, h *Heartbeat) *sender {
	s := &sender{
		config: &h.config, heartbeat: h, ctx: context.WithoutCancel(ctx), takeOver: true,
		timer: time.NewTimer(0), woken: make(chan struct{}, 1),
		routes:            routes{servers: make([]backoff, 1), duration: defaultDuration, lastAnswer: time.Now()},
		hasUnacknowledged: hasUnacknowledged,
	}
	if seconds := h.config.Peer.Spec.Lease.DurationSeconds; seconds > 0 {
		s.duration = time.Duration(seconds) * time.Second
	}
	client := restClientOf(h.config.Client)
	if client == nil || client.Client == nil {
		return s
	}
	if transport, ok := client.Client.Transport.(*failover.Transport); ok {
		s.transport, s.generation, s.servers = transport, transport.Generation(), make([]backoff, len(transport.URLs()))
	}
	if !h.config.DisableStreams {
		s.dial = webSocketDialer(client, h.config.Peer)
	}
	return s
}

// await sends heartbeats and renewals until there is an outcome. It returns nil if ctx ends or the
// Heartbeat changes first. Nothing is sent between two calls.
func (s *sender) await(ctx context.Context, reportRenewals bool) *outcome {
	for ctx.Err() == nil {
		s.mu.Lock()
		result := s.outcome
		s.outcome, s.reportRenewals = nil, reportRenewals
		if result == nil {
			now := time.Now()
			s.act(now)
			s.schedule(now)
		}
		s.mu.Unlock()
		if result != nil {
			return result
		}
		select {
		case <-ctx.Done():
		case <-s.heartbeat.changed:
			return nil
		case <-s.timer.C:
		case <-s.woken:
		}
	}
	return nil
}

// act does whatever is due.
func (s *sender) act(now time.Time) {
	s.followTransport()
	beat := s.heartbeat.nextHeartbeat(s.takeOver)
	if beat.Sequence != s.sequence {
		s.sequence = beat.Sequence
		s.round++
		// It starts the server's timer again, so no more renewals may be skipped.
		if !s.nextRenewal.IsZero() {
			s.renewWithinInterval(now)
		}
		// A new state is worth an attempt at once.
		for i := range s.servers {
			s.servers[i].retryAt = now
		}
		for _, l := range s.links {
			l.retryAt = now
		}
	}
	renewalDue := !s.nextRenewal.IsZero() && !now.Before(s.nextRenewal)
	if renewalDue {
		// Keep the phase, so that an outage does not line up the renewals of a fleet.
		interval := s.duration / 3
		s.nextRenewal = now.Add(interval - now.Sub(s.nextRenewal)%interval)
		s.round++
	}

	s.sendOnOutgoing(beat, renewalDue, now)
	for i := len(s.links) - 1; i >= 0; i-- { // backwards, since a link that fails is removed
		l := s.links[i]
		if !l.waitingSince.IsZero() && l.conn != nil && now.Sub(l.lastSent) >= overdueAfter(s.duration, s.roundTrip) {
			l.unacknowledged = s.hasUnacknowledged(l.conn)
		}
		if l.waited(now) >= l.maxWait() {
			s.giveUp(l, now)
		} else if err := l.sendOnStream(beat, renewalDue, now); err != nil {
			s.linkFailed(l, fmt.Errorf("on the lease stream: %w", err), now)
		}
	}

	if !s.needsLink() {
		return
	}
	if server, replace, ok := s.choose(s.currentServer(), now); ok {
		if replace != nil {
			s.giveUp(replace, now)
		}
		// A stream is not worth opening for the one message that releases the lease.
		s.open(server, s.streams.wanted(s.links) && beat.State != v1alpha1.LeaseStateReleased, beat, now)
	}
}

// needsLink is false only between two plain heartbeats.
func (s *sender) needsLink() bool {
	return len(s.links) > 0 || s.streams.offered || s.answeredRound != s.round
}

// schedule sets the timer for when act may next have something to do.
func (s *sender) schedule(now time.Time) {
	delay := s.duration / 3
	consider := func(at time.Time) {
		if at.After(now) {
			delay = min(delay, at.Sub(now))
		}
	}
	if !s.nextRenewal.IsZero() {
		delay = s.nextRenewal.Sub(now)
	}
	for _, l := range s.links {
		consider(l.retryAt)
	}
	if at, owed := s.overdueAt(); owed && s.needsLink() {
		consider(at)
		if !at.After(now) {
			if !s.onlyAwaitsHandshakes() {
				consider(now.Add(overdueAfter(s.duration, 0))) // to look at the links again
			}
			for _, server := range s.servers {
				consider(server.retryAt)
			}
		}
	}
	if s.outcome != nil || delay <= 0 {
		s.wake()
	} else {
		s.timer.Reset(delay)
	}
}

// wake makes await act at once. Resetting the timer to zero would do that too, but Go would then
// scan all timers of the process, which is slow when it has thousands of Heartbeats.
func (s *sender) wake() {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

// report runs update under the lock, unless the link has been closed.
func (s *sender) report(l *link, update func(now time.Time)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l == s.outgoing || slices.Contains(s.links, l) {
		update(time.Now())
	}
}

func (s *sender) currentServer() int {
	if s.transport == nil {
		return 0
	}
	return s.transport.Current()
}

// setDuration takes the lease duration from an answer.
func (s *sender) setDuration(seconds int32, now time.Time) {
	if seconds > 0 {
		s.duration = time.Duration(seconds) * time.Second
	}
	s.renewWithinInterval(now)
}

// renewWithinInterval makes sure that a renewal is due within a third of the lease. It picks a random time,
// so that peers which start together do not renew together.
func (s *sender) renewWithinInterval(now time.Time) {
	if interval := s.duration / 3; s.nextRenewal.IsZero() || s.nextRenewal.Sub(now) > interval {
		s.nextRenewal = now.Add(interval - rand.N(interval))
	}
}

// giveUp closes a link that has owed an answer for too long.
func (s *sender) giveUp(l *link, now time.Time) {
	s.linkFailed(l, fmt.Errorf("no answer in %v", l.waited(now).Round(time.Millisecond)), now)
}

// closeLinks closes the links for which unwanted returns true.
func (s *sender) closeLinks(unwanted func(*link) bool) {
	s.links = slices.DeleteFunc(s.links, func(l *link) bool {
		if !unwanted(l) {
			return false
		}
		l.cancel()
		return true
	})
}

// reset closes every link, and forgets any outcome. The next one is to a heartbeat sent after this.
func (s *sender) reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeLinks(func(*link) bool { return true })
	s.closeOutgoing()
	s.outcome = nil
	s.round++
}

// close closes every link, and returns once the Client is no longer in use.
func (s *sender) close() {
	s.reset()
	s.posts.Wait()
}

// acquireAgain makes the next heartbeats displace whoever holds the lease.
func (s *sender) acquireAgain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.takeOver = true
}

// prepareRelease keeps only the open streams, and paces the attempts to fit in timeout.
func (s *sender) prepareRelease(timeout time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeLinks(func(l *link) bool { return l.stream == nil })
	if s.outgoing != nil {
		s.links, s.outgoing = append(s.links, s.outgoing), nil
	}
	// A process that is stopping must not displace its successor.
	s.takeOver = false
	s.round++
	s.outcome, s.onlyReplica, s.duration = nil, false, min(s.duration, max(timeout, time.Second))
}

// expectRoundTrip gives an estimate for as long as no heartbeat has been answered.
func (s *sender) expectRoundTrip(estimate time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.nextRenewal.IsZero() {
		s.roundTrip, s.lastAnswer = min(estimate, s.duration), time.Now()
	}
}

func (s *sender) leaseDuration() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.duration
}
