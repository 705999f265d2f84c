package pki

import (
	"crypto/sha256"
	"crypto/x509"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/utils/clock"
)

// maxCachedChains is well above the number of peers that one replica serves.
const maxCachedChains = 1 << 16

// VerifiedCache remembers the certificate chains that have passed verification, and
// who each belongs to. Checking a signature on every request, as k8s.io/apiserver
// does, would be the largest cost of a heartbeat.
type VerifiedCache[Identity any] struct {
	maxAge     time.Duration
	clock      clock.PassiveClock
	identities *cache.LRUExpireCache
}

// NewVerifiedCache returns a cache that forgets a chain when a certificate in it
// expires, or after maxAge. So a chain whose CA is withdrawn is accepted for at most maxAge more.
func NewVerifiedCache[Identity any](maxAge time.Duration, clock clock.PassiveClock) *VerifiedCache[Identity] {
	return &VerifiedCache[Identity]{maxAge: maxAge, clock: clock, identities: cache.NewLRUExpireCacheWithClock(maxCachedChains, clock)}
}

// Verify returns the cached identity of the chain, or else calls verify. Failures are not cached.
func (c *VerifiedCache[Identity]) Verify(chain []*x509.Certificate, verify func() (Identity, error)) (Identity, error) {
	hash := sha256.New()
	for _, cert := range chain {
		hash.Write(cert.Raw)
	}
	var key [sha256.Size]byte
	hash.Sum(key[:0])
	if identity, ok := c.identities.Get(key); ok {
		return identity.(Identity), nil
	}
	identity, err := verify()
	if err != nil {
		return identity, err
	}
	ttl := c.maxAge
	for _, cert := range chain {
		ttl = min(ttl, cert.NotAfter.Sub(c.clock.Now()))
	}
	c.identities.Add(key, identity, ttl)
	return identity, nil
}

// VerifyChain checks a leaf, and the intermediates that follow it, against options.
func VerifyChain(chain []*x509.Certificate, options x509.VerifyOptions) error {
	options.Intermediates = x509.NewCertPool()
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	_, err := chain[0].Verify(options)
	return err
}
