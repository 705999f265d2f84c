package remote

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var floatingIP = netip.MustParseAddr("192.0.2.100")

// watchAddresses runs what a leader runs for an LBProvider.
func (f *fixture) watchAddresses(t *testing.T) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { f.WatchAddresses(t.Context()) })
	running.Go(func() { f.Watch(t.Context(), func(provider.Ref) {}) })
}

// awaitAnnounce waits for an Announce that reads as want, and takes it from the host.
func (h *fakeHost) awaitAnnounce(t *testing.T, want string) (got protocol.Announce) {
	t.Helper()
	eventually(t, "the announcement "+want, func() bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.announced == nil {
			return false
		}
		got = *h.announced
		words := []string{string(got.Mode), got.Name, fmt.Sprint("drained=", got.Drained)}
		for _, other := range got.Others {
			words = append(words, other.Name)
		}
		if strings.Join(words, " ") != want {
			return false
		}
		h.announced = nil
		return true
	})
	return got
}

func (f *fixture) awaitHost(t *testing.T, i int, what string, done func(pool.Host) bool) {
	t.Helper()
	eventually(t, what, func() bool { return done(f.HostAddresses()[i]) })
}

func TestEachHostIsToldOfEveryChangeAndAgainAfterARestart(t *testing.T) {
	f, a, b := newJoinedFixture(t)
	f.SetAnnounce(v1alpha1.AnnounceLayer2)
	f.watchAddresses(t)
	f.SetHosts([]Host{a, b})
	if first := f.a.awaitAnnounce(t, "Layer2 a drained=false b"); first.Others[0].Address != b.Address || first.Sequence == 0 {
		t.Errorf("got %+v", first)
	}
	f.SetAnnounce(v1alpha1.AnnounceRouted)
	f.a.awaitAnnounce(t, "Routed a drained=false b")
	f.SetHosts([]Host{drained(a), b})
	f.a.awaitAnnounce(t, "Routed a drained=true b")

	f.awaitHost(t, 0, "a ping", func(h pool.Host) bool { return !h.SeenAt.IsZero() })
	f.a.with(func() { f.a.epoch = "next" })
	f.a.awaitAnnounce(t, "Routed a drained=true b")

	f.a.fail(protocol.CodeFailed, protocol.PathAnnounce)
	f.SetHosts([]Host{a, b})
	f.awaitHost(t, 0, "the refusal to show", func(h pool.Host) bool { return strings.Contains(h.Unable, "injected") })
	f.a.setFault(nil)
	f.a.awaitAnnounce(t, "Routed a drained=false b")

	f.awaitHost(t, 1, "a ping", func(h pool.Host) bool { return !h.SeenAt.IsZero() })
	f.revoke(f.b)
	f.a.awaitAnnounce(t, "Routed a drained=false")
}

func TestAPairOfHostsHasAKeyOfItsOwnUnderEveryLeader(t *testing.T) {
	f, a, b := newJoinedFixture(t)
	c := Host{Name: "c", UID: "uid-c", Address: netip.MustParseAddrPort("127.0.0.1:1")}
	// keys returns those that a host is sent, with no call made.
	keys := func(provider string, i int, hosts ...Host) (keys [][]byte) {
		p, err := NewJoined(JoinedConfig{Name: provider, CAFile: f.config.CAFile, CredentialFile: f.config.CertFile, DeriveKey: f.cas[pki.Balancer].DeriveKey})
		must(t, err)
		p.SetHosts(hosts)
		h := p.hosts[i]
		message, _, err := p.announcementFor(h)
		must(t, err)
		for _, other := range message.Others {
			keys = append(keys, other.Key)
		}
		must(t, p.Close())
		if message, _, _ := p.announcementFor(h); message != nil {
			t.Errorf("after Close, the host would be sent %+v", message)
		}
		return keys
	}
	ab := keys("edge", 0, a, b, c)[0]
	if ba := keys("edge", 1, a, b)[0]; len(ab) != 32 || !bytes.Equal(ab, ba) {
		t.Errorf("a has %x, and b %x", ab, ba)
	}
	rejoined := b
	rejoined.UID = "another"
	for _, other := range slices.Concat(keys("edge", 2, a, b, c), keys("other", 0, a, b), keys("edge", 0, a, rejoined)) {
		if bytes.Equal(other, ab) {
			t.Error("the key of a and b is used elsewhere")
		}
	}
}

func TestAHostsReportIsFollowedAndSanitized(t *testing.T) {
	f, a, _ := newJoinedFixture(t)
	f.SetHosts([]Host{a})
	f.watchAddresses(t)
	f.awaitHost(t, 0, "the first report", func(h pool.Host) bool { return h.Listed && h.Answers })
	f.a.with(func() {
		f.a.version++
		f.a.held = []protocol.AddressReport{{IP: floatingIP, Held: true, Reason: "two words", Message: "a\x1bb", AnsweredBy: "\x1b"}}
	})
	want := []protocol.AddressReport{{IP: floatingIP, Held: true, Reason: v1alpha1.ReasonCannotAnnounce, Message: "a b", AnsweredBy: "(unreadable)"}}
	f.awaitHost(t, 0, "the next", func(h pool.Host) bool { return slices.Equal(h.Report.Addresses, want) })

	f.a.fail(protocol.CodeFailed)
	f.awaitHost(t, 0, "the host to be lost", func(h pool.Host) bool { return !h.Answers && h.Listed })
	f.a.setFault(nil)
	f.awaitHost(t, 0, "it to be back", func(h pool.Host) bool { return h.Answers })
}

func TestAHostThatIsDownOrLacksTheCallsDoesNotHoldUpThePool(t *testing.T) {
	f, a, b := newJoinedFixture(t)
	f.a.fail(protocol.CodeFailed)
	f.b.fail(protocol.CodeUnimplemented, protocol.PathAnnounce, protocol.PathAddresses, protocol.PathList)
	f.SetHosts([]Host{a, b})
	if hosts := f.HostAddresses(); !hosts[0].Awaited || !hosts[1].Awaited {
		t.Errorf("at first, the hosts are %+v", hosts)
	}
	f.watchAddresses(t)
	f.awaitHost(t, 0, "the wait to end", func(h pool.Host) bool { return !h.Awaited && !h.Listed })
	f.awaitHost(t, 1, "the other to count", func(h pool.Host) bool { return h.Listed && strings.Contains(h.Unable, "does not implement") })
}

func TestAListThatACallOvertakesDoesNotUndoIt(t *testing.T) {
	f, a, _ := newJoinedFixture(t)
	retained := provider.Ref{ID: "bootstrap", Namespace: "default", Name: "api"}
	asked, answer := make(chan struct{}), make(chan struct{})
	f.a.replies = map[string]http.HandlerFunc{protocol.PathList: func(w http.ResponseWriter, r *http.Request) {
		select {
		case asked <- struct{}{}:
		case <-r.Context().Done():
		}
		select {
		case <-answer:
		case <-r.Context().Done():
		}
		_ = json.NewEncoder(w).Encode(protocol.ListReply{
			Balancers: []provider.Ref{retained}, Addresses: map[string][]netip.Addr{retained.ID: {floatingIP.Next()}},
		})
	}}
	f.SetHosts([]Host{a})
	f.watchAddresses(t)
	<-asked
	ensure := request(80, "x")
	ensure.Spec.Addresses = []netip.Addr{floatingIP}
	_, err := f.Ensure(t.Context(), ensure)
	must(t, err)
	answer <- struct{}{}
	f.awaitHost(t, 0, "the list", func(h pool.Host) bool { return h.Listed })
	if got := fmt.Sprint(f.HostAddresses()[0].Balancers); got != "[{default/api [192.0.2.101]} {default/web [192.0.2.100]}]" {
		t.Errorf("got %s", got)
	}
	must(t, f.delete(t))
	if got := fmt.Sprint(f.HostAddresses()[0].Balancers); got != "[{default/api [192.0.2.101]}]" {
		t.Errorf("after the deletion, got %s", got)
	}
}
