//go:build e2e

package database

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const clock = "15:04:05.000"

// write is one attempt to write, over a connection of its own.
type write struct {
	dialled, ended time.Time
	// reached is the IP of the member that answered, or empty if none did.
	reached string
	err     error
}

func (w write) String() string {
	return fmt.Sprintf("dialled at %s, reached %q, error: %v", w.dialled.Format(clock), w.reached, w.err)
}

// rule says what must not happen to a write that is dialled within a period.
type rule struct {
	text string
	// until is zero while the period lasts.
	from, until time.Time
	brokenBy    func(write) bool
}

// writer writes steadily through one balancer and keeps every outcome. When the test ends, it checks the
// outcomes against its rules.
type writer struct {
	provider string
	// bans has the latest rule that keeps each member out.
	bans map[*member]*rule
	// inFlight is held for reading by each write.
	inFlight sync.RWMutex

	mu     sync.Mutex
	writes []write
	rules  []*rule
}

func startWriter(t *testing.T, provider string, perSecond int, request func(context.Context) (reached string, err error)) *writer {
	w := &writer{provider: provider, bans: map[*member]*rule{}}
	load := framework.StartLoad(t, perSecond, func(ctx context.Context) (string, error) {
		w.inFlight.RLock()
		defer w.inFlight.RUnlock()
		dialled := time.Now()
		reached, err := request(ctx)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.writes = append(w.writes, write{dialled: dialled, ended: time.Now(), reached: reached, err: err})
		return reached, err
	})
	t.Cleanup(func() {
		result := load.Stop()
		t.Logf("through %s, %d writes succeeded and %d failed", provider, result.Succeeded, len(result.Failures))
		w.judge(t)
	})
	return w
}

func (w *writer) judge(t *testing.T) {
	for _, rule := range w.rules {
		var broken []write
		for _, write := range w.writes {
			if write.dialled.After(rule.from) && (rule.until.IsZero() || write.dialled.Before(rule.until)) && rule.brokenBy(write) {
				broken = append(broken, write)
			}
		}
		if len(broken) > 0 {
			t.Errorf("through %s, %d writes %s (from %s): %q", w.provider, len(broken), rule.text, rule.from.Format(clock), broken[:min(len(broken), 3)])
		}
	}
}

func (w *writer) begin(text string, brokenBy func(write) bool) *rule {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := &rule{text: text, from: time.Now(), brokenBy: brokenBy}
	w.rules = append(w.rules, r)
	return r
}

// end waits for the writes in flight, so that what the test does next cannot make them break the rule.
func (w *writer) end(r *rule) {
	w.inFlight.Lock()
	defer w.inFlight.Unlock()
	r.until = time.Now()
}

// ban forbids new connections to a member, until allow is called.
func (w *writer) ban(m *member, why string) {
	w.bans[m] = w.begin("reached "+m.name+", "+why, func(write write) bool { return write.reached == m.address })
}

func (w *writer) allow(m *member) { w.end(w.bans[m]) }

// wroteTo returns nil if a write that was dialled after that time has succeeded at the member.
func (w *writer) wroteTo(m *member, after time.Time) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.writes) == 0 {
		return errors.New("no write has ended")
	}
	for _, write := range slices.Backward(w.writes) {
		if write.ended.Before(after) {
			break
		}
		if write.err == nil && write.reached == m.address && write.dialled.After(after) {
			return nil
		}
	}
	return fmt.Errorf("the last write through %s was %v", w.provider, w.writes[len(w.writes)-1])
}
