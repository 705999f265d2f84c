package pool

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var floating = netip.MustParseAddr("192.0.2.100")

type report = protocol.AddressReport

// site has the hosts a and b, which run a balancer on one address. It records each change of what is shown.
type site struct {
	t       *testing.T
	tracker *Tracker
	mode    v1alpha1.AnnounceMode
	entries []string
	a, b    *Host
	hosts   []Host
	// lost is a host that has stopped, although the leader's calls to it have yet to fail.
	lost *Host
	now  time.Time

	last    Result
	shown   string
	changes []string
}

// newSite starts with a as the holder.
func newSite(t *testing.T) *site {
	s := &site{
		t: t, tracker: NewTracker(&v1alpha1.LBProviderStatus{}), mode: v1alpha1.AnnounceLayer2, entries: []string{floating.String()}, now: time.Unix(1, 0),
	}
	for _, name := range []string{"a", "b"} {
		s.hosts = append(s.hosts, Host{Name: name, Listed: true, Balancers: []Balancer{{web, []netip.Addr{floating}}}})
	}
	s.a, s.b = &s.hosts[0], &s.hosts[1]
	says(s.a, report{Held: true})
	says(s.b, report{})
	s.pass(time.Second)
	s.changes = nil
	return s
}

func says(h *Host, r report, unheard ...string) {
	r.IP = floating
	h.Answers, h.Report = true, protocol.AddressesReply{Addresses: []report{r}, Unheard: unheard}
}

// pass observes now, and again every 100 ms. Hosts are pinged on each full second.
func (s *site) pass(d time.Duration) {
	for end, first := s.now.Add(d), true; s.now.Before(end); s.now, first = s.now.Add(100*time.Millisecond), false {
		for i := range s.hosts {
			if h := &s.hosts[i]; h.Answers && h != s.lost {
				h.SeenAt = s.now.Truncate(time.Second)
			}
		}
		r := s.tracker.Observe(Observation{s.mode, New(Config{Entries: s.entries, Hosts: s.hosts}), []netip.Addr{floating}, s.hosts}, s.now)
		holding := r.Addresses[floating]
		shown := strings.Join(holding.Holders, "+") + "/" + holding.Reason
		for _, pair := range r.Unheard {
			shown += "/" + pair.By + " misses " + pair.Host
		}
		if shown != s.shown {
			if s.changes = append(s.changes, shown); !first && !s.last.Unsettled {
				s.t.Errorf("%s came with time alone, after a settled result", shown)
			}
		}
		for move := range r.Moves {
			s.changes = append(s.changes, move.From+" to "+move.To)
		}
		s.shown, s.last = shown, r
	}
}

// newLeader starts from the status that the last result gives, and has heard from no host.
func (s *site) newLeader() {
	holding := s.last.Addresses[floating]
	status := v1alpha1.LBProviderStatus{Pool: &v1alpha1.PoolStatus{Addresses: []v1alpha1.PoolAddress{
		{IP: floating.String(), Holders: holding.Holders, Reason: holding.Reason, Message: holding.Message},
	}}}
	if len(s.last.Unheard) > 0 {
		status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionDegraded, Reason: v1alpha1.ReasonHostsUnheard}}
	}
	s.tracker = NewTracker(&status)
	a, b := *s.a, *s.b
	*s.a, *s.b = Host{Name: "a", Awaited: true}, Host{Name: "b", Awaited: true}
	s.pass(moment)
	*s.b = b
	s.pass(moment)
	*s.a = a
}

const (
	moment = 500 * time.Millisecond
	long   = 15 * time.Second
)

func TestWhatIsShownOfAnAddress(t *testing.T) {
	const mac = "02:00:00:00:00:01"
	offSubnet := report{Reason: v1alpha1.ReasonNotOnSubnet, Message: "no such subnet"}
	routed := func(s *site) {
		s.mode = v1alpha1.AnnounceRouted
		says(s.b, report{Held: true})
		s.pass(long)
	}
	for name, test := range map[string]struct {
		story         func(*site)
		want, mention string
	}{
		"nothing happens": {func(*site) {}, "", ""},
		"the holder's machine is lost": {func(s *site) {
			s.lost = s.a
			s.pass(moment)
			says(s.b, report{Held: true}, "a")
			s.pass(4 * time.Second)
			s.a.Answers = false
		}, "b/, a to b", ""},
		"the holder hands over": {func(s *site) { says(s.a, report{}); s.pass(moment); says(s.b, report{Held: true}) }, "b/, a to b", ""},
		"the holder restarts slowly": {func(s *site) {
			s.a.Answers = false
			s.pass(moment)
			says(s.b, report{HeldBy: "a"}, "a")
			s.pass(long)
			says(s.a, report{}, "b")
			says(s.b, report{})
			s.pass(moment)
			says(s.a, report{Held: true})
		}, "", ""},
		"only the leader is cut off from it": {func(s *site) { s.a.Answers = false }, "", ""},
		"both hosts restart": {func(s *site) {
			s.a.Answers, s.b.Answers = false, false
			s.pass(8 * time.Second)
			says(s.a, report{})
			s.pass(moment)
			says(s.a, report{Held: true})
		}, "", ""},
		"both stay away":     {func(s *site) { s.a.Answers, s.b.Answers = false, false }, "/AddressNotHeld", "No host answers"},
		"the leader changes": {(*site).newLeader, "", ""},
		"it moves meanwhile": {func(s *site) { says(s.a, report{}); says(s.b, report{Held: true}); s.newLeader() }, "b/, a to b", ""},

		"the standby cannot hold it": {func(s *site) { says(s.b, offSubnet) }, "a/NotOnSubnet", "On b: no such subnet"},
		"but is drained":             {func(s *site) { says(s.b, offSubnet); s.b.Drained = true }, "", ""},
		"it does not know the call":  {func(s *site) { s.b.Unable = "too old" }, "a/CannotAnnounce", "On b: too old"},
		"that outlasts a leader":     {func(s *site) { says(s.b, offSubnet); s.pass(long); s.newLeader() }, "a/NotOnSubnet", ""},
		"and a restart": {func(s *site) {
			says(s.b, offSubnet)
			s.pass(long)
			s.b.Answers = false
			s.pass(moment)
			s.b.Answers = true
		}, "a/NotOnSubnet", ""},
		"and is mended":               {func(s *site) { says(s.b, offSubnet); s.pass(long); says(s.b, report{}) }, "a/NotOnSubnet, a/", ""},
		"neither can":                 {func(s *site) { says(s.a, offSubnet); says(s.b, offSubnet) }, "/NotOnSubnet", "On a, and likewise on b"},
		"nobody takes it":             {func(s *site) { says(s.a, report{}) }, "/AddressNotHeld", "No host that answers"},
		"a stranger answers":          {func(s *site) { says(s.a, report{AnsweredBy: mac}) }, "/AddressInUse", mac},
		"and leaves":                  {func(s *site) { says(s.a, report{AnsweredBy: mac}); s.pass(long); says(s.b, report{Held: true}) }, "/AddressInUse, b/, a to b", ""},
		"both hold it":                {func(s *site) { says(s.b, report{Held: true}) }, "b/, a to b, a+b/, a+b/SeveralHolders", "a and b"},
		"it is taken out of the pool": {func(s *site) { s.entries = nil }, "a/AddressNotInPool", "Put it back"},
		"no balancer listens on it":   {func(s *site) { s.a.Balancers, s.b.Balancers = nil, nil; says(s.a, report{}) }, "/", ""},
		"and a host has yet to list": {func(s *site) {
			s.a.Balancers, s.b.Balancers = nil, nil
			says(s.a, report{})
			s.pass(moment)
			*s.b = Host{Name: "b", Awaited: true}
		}, "/", ""},
		"announce is unset": {func(s *site) { s.mode = ""; says(s.a, report{}) }, "/", ""},

		"heartbeats are filtered": {func(s *site) { says(s.b, report{AnsweredBy: mac}, "a") }, "a//b misses a", ""},
		"and get through again":   {func(s *site) { says(s.b, report{}, "a"); s.pass(long); says(s.b, report{}) }, "a//b misses a, a/", ""},

		"Routed": {routed, "a+b/", ""},
		"Routed, a host restarts": {func(s *site) {
			routed(s)
			s.a.Answers = false
			says(s.b, report{Held: true}, "a")
			s.pass(moment)
			s.a.Answers = true
			says(s.b, report{Held: true})
		}, "a+b/", ""},
		"Routed, a host stays away": {func(s *site) { routed(s); s.a.Answers = false; says(s.b, report{Held: true}, "a") }, "a+b/, b/", ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			test.story(s)
			s.pass(long)
			if got := strings.Join(s.changes, ", "); got != test.want {
				t.Errorf("got %q, want %q", got, test.want)
			}
			if got := s.last.Addresses[floating].Message; !strings.Contains(got, test.mention) {
				t.Errorf("the message %q lacks %q", got, test.mention)
			}
		})
	}
}

func TestANewLeaderBelievesAtOnceInUnheardHostsThatTheLastKnewOf(t *testing.T) {
	s := newSite(t)
	says(s.b, report{}, "a")
	s.pass(long)
	s.newLeader()
	if s.pass(time.Millisecond); len(s.last.Unheard) != 1 {
		t.Errorf("got %v", s.last.Unheard)
	}
}

func TestABalancerThatTheHolderOfASharedAddressLacksIsUnreachable(t *testing.T) {
	s := newSite(t)
	mail := Balancer{Owner{Namespace: "default", Name: "mail"}, []netip.Addr{floating}}
	after := func(d time.Duration, unreachable bool) {
		t.Helper()
		s.pass(d)
		if got := s.last.ReachOf(mail.Owner, mail.Addresses); got.None != unreachable || (got.Reason == v1alpha1.ReasonAddressNotHeld) != unreachable {
			t.Errorf("got %+v, want unreachable: %v", got, unreachable)
		}
		if got := s.last.ReachOf(web, mail.Addresses); got != (Reach{}) {
			t.Errorf("the other balancer has %+v", got)
		}
	}
	s.b.Balancers = append(s.b.Balancers, mail)
	if after(settleTime, false); !s.last.Unsettled {
		t.Error("the result is settled, although time will change it")
	}
	after(time.Millisecond, true)
	s.a.Listed = false
	after(2*settleTime, false)
	s.a.Listed = true
	after(2*settleTime, true)
	says(s.a, report{})
	says(s.b, report{Held: true})
	after(time.Millisecond, false)
}

func TestTheReachOfABalancer(t *testing.T) {
	held, unheld := Holding{Holders: []string{"a"}}, Holding{Problem: Problem{"AddressInUse", "A stranger."}}
	flawed := Holding{[]string{"a"}, Problem{"LinkDown", "On b: no link"}}
	for want, holdings := range map[string][2]Holding{
		"{{ } false false}": {held, held},
		"{{Pending Waiting for a host to take 2001:db8::1.} false true}":      {held, {}},
		"{{LinkDown 2001:db8::1: On b: no link} false false}":                 {held, flawed},
		"{{AddressInUse No host holds 2001:db8::1. A stranger.} false false}": {flawed, unheld},
		"{{AddressInUse No host holds 192.0.2.100. A stranger.} true false}":  {unheld, unheld},
	} {
		addresses := ips("192.0.2.100", "2001:db8::1")
		h := Holdings{Announced: true, Addresses: map[netip.Addr]Holding{addresses[0]: holdings[0], addresses[1]: holdings[1]}}
		if got := fmt.Sprint(h.ReachOf(web, addresses)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if got := new(Holdings).ReachOf(web, []netip.Addr{floating}); got != (Reach{}) {
		t.Errorf("with no announce, got %v", got)
	}
}
