package etcd

import (
	"context"
	"errors"
	"fmt"
	"math/rand"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/quick"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

func addresses(text string) (parsed []netip.Addr) {
	for _, field := range strings.Fields(text) {
		parsed = append(parsed, netip.MustParseAddr(field))
	}
	return parsed
}

func TestMembersAreDescribed(t *testing.T) {
	s := &source{resolve: func(_ context.Context, host string) ([]netip.Addr, error) {
		if host == "e1.example" {
			return addresses("2001:db8::1 ::ffff:192.0.2.9 192.0.2.8"), nil
		}
		return nil, errors.New("no such host")
	}}
	for name, test := range map[string]struct {
		client, peer, stored string
		learner              bool
		want, notReady       string
	}{
		"plain":              {client: "https://192.0.2.1:2379", want: "[192.0.2.1] https://192.0.2.1:2379"},
		"loopback first":     {client: "http://127.0.0.1:2378 https://192.0.2.1:2379", want: "[192.0.2.1] https://192.0.2.1:2379"},
		"unspecified":        {client: "http://0.0.0.0:2379", want: "[192.0.2.2] http://192.0.2.2:2379"},
		"name":               {client: "https://e1.example:2379", want: "[192.0.2.8 2001:db8::1] https://e1.example:2379"},
		"name, known before": {client: "https://e1.example:2379", stored: "192.0.2.9", want: "[192.0.2.9 2001:db8::1] https://e1.example:2379"},
		"DNS is down":        {client: "https://e2.example:2379", stored: "192.0.2.7", want: "[192.0.2.7] https://e2.example:2379"},
		"never resolved":     {client: "https://e2.example:2379", peer: "https://e2.example:2380", want: "[] https://e2.example:2379", notReady: "resolves"},
		"unstarted":          {want: "[192.0.2.2] ", notReady: "has not started"},
		"learner":            {client: "http://192.0.2.1:2379", learner: true, want: "[192.0.2.1] http://192.0.2.1:2379", notReady: "learner"},
		"socket":             {client: "unix:///run/etcd", want: "[192.0.2.2] ", notReady: "no HTTP or HTTPS client URL"},
	} {
		t.Run(name, func(t *testing.T) {
			listed := &etcdserverpb.Member{ID: 0xab, Name: "E1.example", ClientURLs: strings.Fields(test.client), PeerURLs: []string{"http://192.0.2.2:2380"}, IsLearner: test.learner}
			if test.peer != "" {
				listed.PeerURLs[0] = test.peer
			}
			m := s.describe(t.Context(), listed, addresses(test.stored))
			if got := fmt.Sprint(m.Addresses, " ", m.Annotations[annotationClientURL]); got != test.want || m.Name != "etcd-ab" || m.Hostname != "e1" {
				t.Errorf("got %+v, want %s", m, test.want)
			}
			if (m.NotReady == "") != (test.notReady == "") || !strings.Contains(m.NotReady, test.notReady) {
				t.Errorf("it is ruled out by %q, want %q", m.NotReady, test.notReady)
			}
		})
	}
}

func TestRotatingDNSAnswersChangeNothing(t *testing.T) {
	pool := addresses("192.0.2.1 192.0.2.2 ::ffff:192.0.2.3 2001:db8::1 2001:db8::2 127.0.0.1 fe80::1 0.0.0.0")
	pick := func(picks []uint8) (picked []netip.Addr) {
		for _, n := range picks[:min(len(picks), 4)] {
			picked = append(picked, pool[int(n)%len(pool)])
		}
		return picked
	}
	property := func(first, more []uint8) bool {
		chosen := chooseAddresses(pick(first), nil)
		if len(chosen) == 2 {
			return chosen[0].Is4() && chosen[1].Is6() && slices.Equal(chooseAddresses(append(pick(more), pick(first)...), chosen), chosen)
		}
		return len(chosen) < 2
	}
	if err := quick.Check(property, &quick.Config{MaxCount: 2000, Rand: rand.New(rand.NewSource(1))}); err != nil {
		t.Error(err)
	}
}
