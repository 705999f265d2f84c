package proxy

import (
	"net/netip"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
)

func newProvider(t testing.TB) *Provider {
	t.Helper()
	p, err := New(Config{AllowedAddresses: []netip.Prefix{netip.MustParsePrefix("::1/128"), netip.MustParsePrefix("127.0.0.0/8")}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Close() })
	return p
}

func TestConformance(t *testing.T) {
	t.Parallel()
	conformance.Run(t, conformance.Config{
		New: func(t *testing.T) provider.Provider {
			t.Parallel()
			return newProvider(t)
		},
		Traffic: true, StrictChecks: true, SendExpect: true, Reports: true, Services: true, Standbys: true, ConnectionLimits: true, UDP: true,
	})
}
