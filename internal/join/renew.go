package join

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
)

const (
	// startWindow spreads the renewals of a fleet that starts at once. Its servers are busy with the
	// handshakes for its leases, which cannot wait.
	startWindow = 5 * time.Minute
	// clockCheckPeriod is how soon a suspend or a jump of the clock is noticed. Timers see neither.
	clockCheckPeriod = 30 * time.Second
	// unauthorizedPause spaces the renewals that refused requests cause.
	unauthorizedPause = 5 * time.Second

	firstRetryDelay = 250 * time.Millisecond
	// maxJoinDelay also applies once a certificate has expired. Until then nobody is waiting.
	maxJoinDelay  = 5 * time.Second
	maxRenewDelay = 5 * time.Minute
)

// age is the time since the grant, by the wall clock or the monotonic one, whichever says more. The
// first counts a suspend, and the second cannot be set back. It is negative if the clock was set back
// before this process started.
func (c *credentials) age(now time.Time) time.Duration {
	return max(now.Round(0).Sub(c.grantTime), now.Sub(c.grantTime))
}

func (c *credentials) expired(now time.Time) bool { return c.age(now) >= c.lifetime()-time.Second }

// renewalAge picks the age at which to renew: about a third of the lifetime. It can come soon instead,
// as after a start, to bring the current URLs and to make a lost Credential again.
func renewalAge(lifetime, age time.Duration, soon bool) time.Duration {
	if soon {
		left := lifetime - max(age, 0)
		return age + rand.N(max(min(startWindow, left/10), 1))
	}
	return wait.Jitter(lifetime*3/10, 0.2)
}

// keepRenewed returns nil when ctx ends, or else the refusal of a renewal.
func (m *Machine) keepRenewed(ctx context.Context) error {
	for m.waitUntilDue(ctx) {
		if err := m.renew(ctx); err != nil {
			return err
		}
	}
	return nil
}

// waitUntilDue returns false if ctx ends first.
func (m *Machine) waitUntilDue(ctx context.Context) bool {
	c := m.current.Load()
	startAge := c.age(m.now())
	due := renewalAge(c.lifetime(), startAge, !m.granted)
	var follow <-chan time.Time
	for window := firstFollowWindow; ctx.Err() == nil; {
		age := c.age(m.now())
		if age >= due || age < startAge { // in the second case, the clock was set back
			return true
		}
		select {
		case <-ctx.Done():
		case <-m.signals.unauthorized:
			// Only a renewal tells a revoked certificate from one that has expired by the server's clock.
			if due = min(due, unauthorizedPause); !m.granted {
				return true
			}
		case <-m.signals.recordLost:
			// After a restore the Credential may be lost too, and only an unexpired certificate makes it again.
			due = min(due, renewalAge(c.lifetime(), c.age(m.now()), true))
		case <-m.signals.serversAnnounced:
			if follow == nil && m.hasNewServers() {
				follow, window = time.After(rand.N(window)), min(2*window, startWindow)
			}
		case <-follow:
			follow = nil
			m.followServers(ctx)
		case <-time.After(min(due-age, m.clockCheckPeriod)):
			if m.unsaved {
				m.save(ctx)
			}
		}
	}
	return false
}

// renew retries until it has a new certificate or ctx ends, and returns only a final refusal.
func (m *Machine) renew(ctx context.Context) error {
	c := m.current.Load()
	transport, err := m.renewalTransport(c)
	if err != nil {
		return err
	}
	maxDelay := func() time.Duration {
		return min(max((c.lifetime()-c.age(m.now()))/20, min(maxJoinDelay, c.lifetime()/10)), maxRenewDelay)
	}
	err = retry(ctx, "Cannot renew the certificate yet; retrying", maxDelay, m.signals.unauthorized, func() (final bool, err error) {
		grant, err := call(ctx, transport, PathRenew, nil)
		if apierrors.IsUnauthorized(err) {
			// This is not final, since only one replica may have another CA.
			return false, fmt.Errorf("%w; if the CA of this machine's role was replaced, revoke its name and invite it again; %s", err, m.howToStartAfresh())
		} else if err != nil {
			return mustJoinAgain(err), err
		}
		return false, m.accept(ctx, m.state.Key, grant, m.renewalURLs(c))
	})
	if ctx.Err() != nil {
		return nil
	}
	if err == nil {
		klog.FromContext(ctx).Info("Renewed the certificate", "notAfter", m.Certificate().Leaf.NotAfter)
	}
	return err
}

func (m *Machine) renewalTransport(c *credentials) (*failover.Transport, error) {
	return failover.New(failover.ConfigForTLS(c.tlsConfig()), m.servers(m.renewalURLs(c)))
}

// renewalURLs adds the token's URLs. If the servers have all moved while the machine was off, a new token says where to.
func (m *Machine) renewalURLs(c *credentials) []string {
	if m.token == nil {
		return c.serverURLs
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(c.serverURLs, m.token.ServerURLs))))
}

// retry calls attempt until that succeeds or says that its error is final, or ctx ends. A signal on
// unauthorized, which may be nil, shortens a pause.
func retry(ctx context.Context, message string, maxDelay func() time.Duration, unauthorized <-chan struct{}, attempt func() (final bool, err error)) error {
	var logged time.Time
	for delay := firstRetryDelay; ; delay *= 2 {
		final, err := attempt()
		if err == nil || final || ctx.Err() != nil {
			return err
		}
		if time.Since(logged) > 30*time.Second {
			klog.FromContext(ctx).Error(err, message)
			logged = time.Now()
		}
		delay = min(delay, maxDelay())
		// A refused request shows that a server is back, and that the renewal is urgent.
		urgent := unauthorized
		for pause := time.After(wait.Jitter(delay/2, 1)); pause != nil; {
			select {
			case <-ctx.Done():
				return err
			case <-pause:
				pause = nil
			case <-urgent:
				urgent, pause = nil, time.After(wait.Jitter(min(delay, maxJoinDelay)/2, 1))
			}
		}
	}
}
