package joining

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

func newInvitation(name string, uses int32) *peering.Invitation {
	return &peering.Invitation{
		ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: name},
		Spec:       peering.InvitationSpec{Role: "peer", Uses: uses},
		Status:     peering.InvitationStatus{InviteTime: &metav1.MicroTime{Time: noon}, ExpirationTime: &metav1.Time{Time: noon.Add(time.Hour)}},
	}
}

func TestWhoMayJoin(t *testing.T) {
	type fixture struct {
		rules
		found occupants
	}
	type change func(*fixture)
	own, other := peering.PendingJoin{Name: "a", KeyHash: "own"}, peering.PendingJoin{Name: "a", KeyHash: "other"}
	expired := func(f *fixture) { f.now = noon.Add(time.Hour) }
	usedUp := func(f *fixture) { f.uses.used = f.uses.limit }
	pending := func(p peering.PendingJoin) change { return func(f *fixture) { f.uses.take(p) } }
	held := func(p peering.PendingJoin, invitation string) change {
		return func(f *fixture) {
			f.found.stored = newCredential(newInvitation(invitation, 1), p, nil, noon)
			f.found.holder = f.found.stored
		}
	}
	heldNoMore := func(f *fixture) { f.found.holder = nil }
	peerFrom := func(offset time.Duration) change {
		return func(f *fixture) {
			f.found.peer = &peering.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "a", CreationTimestamp: metav1.NewTime(noon.Add(offset))}}
		}
	}
	peerIsGoing := func(f *fixture) { f.found.peer.DeletionTimestamp = &metav1.Time{Time: noon} }
	revoked := func(offset time.Duration) change {
		return func(f *fixture) {
			f.revocations.Replace([]*v1alpha1.Revocation{{
				Spec:   v1alpha1.RevocationSpec{Role: "peer", Namespace: "prod", Name: "a"},
				Status: v1alpha1.RevocationStatus{RevocationTime: &metav1.MicroTime{Time: noon.Add(offset)}},
			}})
		}
	}
	hosts := func(count int) change {
		return func(f *fixture) {
			f.hosts = sets.New[string]()
			for i := range count {
				f.hosts.Insert(fmt.Sprint(i))
			}
		}
	}
	const later = metav1.StatusReasonServiceUnavailable
	for name, tc := range map[string]struct {
		changes []change
		want    metav1.StatusReason
		takes   int32
	}{
		"a new machine":                             {nil, "", 1},
		"expired":                                   {[]change{expired}, join.ReasonTokenExpired, 0},
		"used up":                                   {[]change{usedUp}, join.ReasonTokenUsedUp, 0},
		"a retry with a pending use":                {[]change{pending(own), usedUp, expired}, "", 0},
		"a retry with a Credential":                 {[]change{held(own, "this"), peerFrom(0), usedUp, expired}, "", 0},
		"a retry by a machine that lost its key":    {[]change{pending(other), usedUp}, "", 0},
		"the same, too late":                        {[]change{pending(other), expired}, join.ReasonTokenExpired, 0},
		"its key has joined with another token":     {[]change{held(own, "that"), peerFrom(0)}, "", 1},
		"the same, with this token expired":         {[]change{held(own, "that"), expired}, join.ReasonTokenExpired, 0},
		"another key has the name":                  {[]change{held(other, "this")}, join.ReasonNameTaken, 0},
		"a declared peer":                           {[]change{peerFrom(0)}, join.ReasonNameTaken, 0},
		"a peer that is being deleted":              {[]change{peerFrom(0), peerIsGoing}, later, 0},
		"revoked as the token was made":             {[]change{revoked(0)}, join.ReasonRevoked, 0},
		"revoked before that":                       {[]change{revoked(-time.Microsecond)}, "", 1},
		"a revoked machine has left its Credential": {[]change{held(other, "that"), heldNoMore}, "", 1},
		"a revoked machine has left its peer":       {[]change{revoked(-time.Minute), peerFrom(-time.Hour)}, later, 0},
		"a peer declared since a revocation":        {[]change{revoked(-time.Minute), peerFrom(0)}, join.ReasonNameTaken, 0},
		"the sixteenth host":                        {[]change{hosts(15)}, "", 1},
		"the sixteenth host, again":                 {[]change{hosts(15), pending(own)}, "", 0},
		"the sixteenth host is joining":             {[]change{hosts(15), pending(peering.PendingJoin{Name: "b"})}, metav1.StatusReasonInvalid, 0},
	} {
		t.Run(name, func(t *testing.T) {
			invitation := newInvitation("this", 3)
			f := &fixture{rules: rules{invitation: invitation, uses: usesOf(invitation), revocations: &revocation.List{}, now: noon}}
			for _, change := range tc.changes {
				change(f)
			}
			before := f.uses.used
			err := f.decide(own, f.found)
			if apierrors.ReasonForError(err) != tc.want || f.uses.used-before != tc.takes {
				t.Errorf("got %v and %d uses taken, want the reason %q and %d", err, f.uses.used-before, tc.want, tc.takes)
			}
		})
	}
}

func TestALaterJoinHasALaterTimeWhateverTheClockSays(t *testing.T) {
	wanted := peering.PendingJoin{Name: "a", KeyHash: "own"}
	first := newCredential(newInvitation("first", 1), wanted, nil, noon)
	if second := newCredential(newInvitation("second", 1), wanted, first, noon.Add(-time.Minute)); !first.Spec.JoinTime.Before(&second.Spec.JoinTime) {
		t.Errorf("the second join has the time %v, and the first %v", second.Spec.JoinTime, first.Spec.JoinTime)
	}
}

func TestPendingUsesStayFew(t *testing.T) {
	u := uses{limit: 1000}
	for i := range u.limit {
		u.take(peering.PendingJoin{Name: fmt.Sprint(i)})
	}
	if u.used != 1000 || len(u.pending) != maxPending || u.indexOf("999") < 0 {
		t.Errorf("%d uses are taken and %d pending, the last at %d", u.used, len(u.pending), u.indexOf("999"))
	}
}

// Machines take the three steps of a join in any order, and start again after any of them. Two
// invitations compete for the names.
func TestUsesMatchCredentialsUnderRacesAndCrashes(t *testing.T) {
	type machine struct {
		peering.PendingJoin
		*rules
		step int
	}
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		credentials := map[string]*peering.Credential{}
		var tokens []*rules
		for _, name := range []string{"x", "y"} {
			invitation := newInvitation(name, 1+random.Int32N(6))
			tokens = append(tokens, &rules{invitation: invitation, uses: usesOf(invitation), revocations: &revocation.List{}, now: noon})
		}
		advance := func(m *machine) {
			holder := credentials[m.Name]
			if m.step != 1 {
				m.uses.settle(m.invitation, credentials)
			}
			if m.step == 0 && m.decide(m.PendingJoin, occupants{stored: holder, holder: holder}) != nil {
				return
			}
			if m.step == 1 && checkHolder(m.invitation, m.PendingJoin, holder) == nil {
				credentials[m.Name] = newCredential(m.invitation, m.PendingJoin, holder, noon)
			}
			m.step = (m.step + 1) % 3
		}
		check := func(finished bool) {
			for _, token := range tokens {
				var joined int32
				for _, credential := range credentials {
					if cameFrom(credential, token.invitation) {
						joined++
					}
				}
				if u := token.uses; joined > u.used || u.used > u.limit || finished && (joined != u.used || len(u.pending) > 0) {
					t.Fatalf("seed %d: %d machines have joined, and the uses are %+v", seed, joined, u)
				}
			}
		}
		var machines []*machine
		for i := range 16 {
			machines = append(machines, &machine{PendingJoin: peering.PendingJoin{Name: fmt.Sprint(random.IntN(8)), KeyHash: fmt.Sprint(i)}, rules: tokens[random.IntN(2)]})
		}
		for range 60 {
			m := machines[random.IntN(len(machines))]
			if advance(m); random.IntN(3) == 0 {
				m.step = 0
			}
			check(false)
		}
		for range 6 {
			for _, m := range machines {
				advance(m)
			}
		}
		check(true)
	}
}
