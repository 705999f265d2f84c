package cluster

import (
	"fmt"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
)

func TestAServerJoinsRunsOrRefuses(t *testing.T) {
	in := func(state datadir.MemberState) *datadir.Membership {
		return &datadir.Membership{State: state, Member: datadir.Member{Name: "a"}, Invitation: "old"}
	}
	old, fresh, foreign := &join.Token{CAHash: "ours", Invitation: "old"}, &join.Token{CAHash: "ours", Invitation: "new"}, &join.Token{CAHash: "theirs"}
	for name, c := range map[string]struct {
		findings
		want string
	}{
		"a first start":                 {findings{}, "run"},
		"a lone server whose etcd went": {findings{caHash: "ours"}, "run"},
		"an empty machine with a token": {findings{token: fresh}, "join"},
		"copied CAs and a token":        {findings{token: fresh, caHash: "ours"}, "join"},
		"a copy of a lone server":       {findings{token: fresh, caHash: "ours", hasEtcdData: true}, "data of its own"},
		"another lone server":           {findings{token: foreign, caHash: "ours", hasEtcdData: true}, "another installation"},

		"a join that was cut short":    {findings{membership: in(datadir.Joining), token: old, caHash: "ours", hasEtcdData: true}, "join"},
		"the same without its token":   {findings{membership: in(datadir.Joining), caHash: "ours"}, "not finished joining"},
		"a learner":                    {findings{membership: in(datadir.Learner), caHash: "ours", hasEtcdData: true}, "run"},
		"a voter with a foreign token": {findings{membership: in(datadir.Voter), token: foreign, caHash: "ours", hasEtcdData: true}, "run"},
		"a voter without its data":     {findings{membership: in(datadir.Voter), token: fresh, caHash: "ours"}, "will not found a second cluster"},

		"removed":                     {findings{membership: in(datadir.Removed), caHash: "ours", hasEtcdData: true}, "was removed"},
		"removed, without its data":   {findings{membership: in(datadir.Removed), caHash: "ours"}, "was removed"},
		"removed, with its old token": {findings{membership: in(datadir.Removed), token: old, caHash: "ours"}, "was removed"},
		"removed, with a new token":   {findings{membership: in(datadir.Removed), token: fresh, caHash: "ours"}, "join"},
	} {
		mustJoin, err := c.decide()
		got := map[bool]string{true: "join", false: "run"}[mustJoin]
		if err != nil {
			got = fmt.Sprint("refuse: ", err)
		}
		if got != c.want && (err == nil || len(c.want) < 5 || !strings.Contains(got, c.want)) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
