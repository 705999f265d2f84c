package pki

import (
	"crypto/x509"
	"errors"
	"testing"
	"time"

	clocktesting "k8s.io/utils/clock/testing"
)

func TestAChainIsVerifiedAgainOnlyWhenItMayHaveBecomeInvalid(t *testing.T) {
	start := time.Now()
	cert := func(raw string, life time.Duration) *x509.Certificate {
		return &x509.Certificate{Raw: []byte(raw), NotAfter: start.Add(life)}
	}
	leaf := cert("leaf", 24*time.Hour)
	for name, test := range map[string]struct {
		first, second []*x509.Certificate
		firstErr      error
		wait          time.Duration
		wantCached    bool
	}{
		"the same chain":          {first: []*x509.Certificate{leaf}, wait: time.Hour, wantCached: true},
		"past the maximum age":    {first: []*x509.Certificate{leaf}, wait: time.Hour + time.Second},
		"an expired leaf":         {first: []*x509.Certificate{cert("leaf", time.Second)}, wait: time.Minute},
		"an expired intermediate": {first: []*x509.Certificate{leaf, cert("intermediate", time.Second)}, wait: time.Minute},
		"another intermediate":    {first: []*x509.Certificate{leaf, cert("a", time.Hour)}, second: []*x509.Certificate{leaf, cert("b", time.Hour)}},
		"a failure":               {first: []*x509.Certificate{leaf}, firstErr: errors.New("unknown CA")},
	} {
		t.Run(name, func(t *testing.T) {
			clock := clocktesting.NewFakePassiveClock(start)
			cache := NewVerifiedCache[string](time.Hour, clock)
			if _, err := cache.Verify(test.first, func() (string, error) { return "cached", test.firstErr }); !errors.Is(err, test.firstErr) {
				t.Fatalf("got %v, want %v", err, test.firstErr)
			}
			clock.SetTime(start.Add(test.wait))
			if test.second == nil {
				test.second = test.first
			}
			got, err := cache.Verify(test.second, func() (string, error) { return "verified again", nil })
			if err != nil || (got == "cached") != test.wantCached {
				t.Errorf("got %q, %v", got, err)
			}
		})
	}
}
