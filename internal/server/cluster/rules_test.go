package cluster

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// surveyOf makes the members a, b, c, … from words. The letters of a word say that the member leads (L), is a
// learner (n), is down (x), needs defragmenting (f), or is being defragmented (d).
func surveyOf(words string) (survey []Status) {
	for i, word := range strings.Fields(words) {
		has := func(letter string) bool { return strings.Contains(word, letter) }
		s := Status{Name: string(rune('a' + i)), id: types.ID(i + 1), Etcd: peering.ReplicaEtcd{Role: peering.EtcdRoleFollower, Healthy: !has("x") && !has("d")}}
		if has("L") {
			s.Etcd.Role = peering.EtcdRoleLeader
		} else if has("n") {
			s.Etcd.Role = peering.EtcdRoleLearner
		}
		s.answer.NeedsDefragmenting, s.answer.Defragmenting = has("f"), has("d")
		survey = append(survey, s)
	}
	return survey
}

func expectRefusal(t *testing.T, what string, err error, want string) {
	t.Helper()
	if _, refused := errors.AsType[RefusedError](err); refused != (want != "") || !strings.Contains(fmt.Sprint(err), want) {
		t.Errorf("%s: got %v, want %q", what, err, want)
	}
}

func TestARemovalMustLeaveAQuorum(t *testing.T) {
	for _, c := range []struct{ members, name, want string }{
		{"L - -", "a", ""},
		{"L - x", "c", ""},
		{"L - x", "b", "c is not healthy"},
		{"L -", "b", ""},
		{"L", "a", "the only replica"},
		{"L n", "a", "the only replica"},
		{"L nx", "b", ""},
		{"L - x n", "b", "would need 2 healthy replicas and have 1"},
		{"L - - x", "a", ""},
		{"L - - x x", "a", "would need 3 healthy replicas and have 2"},
		{"L - - x x", "e", ""},
		{"L - x", "gone", ""},
	} {
		expectRefusal(t, c.name+" of "+c.members, checkRemoval(surveyOf(c.members), c.name), c.want)
	}
}

func TestAJoinerMustFitTheVoters(t *testing.T) {
	var voters []datadir.Member
	for i := range maxMembers {
		voters = append(voters, datadir.Member{Name: fmt.Sprint("server-", i), PeerURL: fmt.Sprintf("https://192.0.2.%d:8444", i)})
	}
	for _, c := range []struct {
		name, url string
		voters    int
		want      string
	}{
		{"new", "https://192.0.2.100:8444", 3, ""},
		{"new", "https://[2001:db8::1]:8444", 3, ""},
		{"server-1", "https://192.0.2.100:8444", 3, "revoke --role replica server-1"},
		{"new", "https://192.0.2.2:8444", 3, "revoke --role replica server-2"},
		{"new", "https://192.0.2.100:8444", maxMembers, "the most"},
		{"new", "https://127.0.0.1:8444", 3, "loopback"},
		{"new", "https://0.0.0.0:8444", 3, "https://IP:PORT"},
		{"new", "http://192.0.2.100:8444", 3, "https://IP:PORT"},
		{"new", "192.0.2.100:8444", 3, "https://IP:PORT"},
		{"new", "https://192.0.2.100:8444,other=https://192.0.2.101:8444", 3, "https://IP:PORT"},
		{"new", "", 3, "https://IP:PORT"},
	} {
		expectRefusal(t, c.name+" at "+c.url, checkJoiner(datadir.Member{Name: c.name, PeerURL: c.url}, voters[:c.voters]), c.want)
	}
}

func TestOneMemberAtATimeIsDefragmentedAndTheLeaderLast(t *testing.T) {
	for _, c := range []struct {
		members string
		full    bool
		want    string
	}{
		{"L - -", false, ""},
		{"Lf f f", false, "b"},
		{"f Lf -", false, "a"},
		{"Lf - -", false, "a"},
		{"Lf d f", false, ""},
		{"Lf d f", true, ""},
		{"Lf x f", false, ""},
		{"Lf x f", true, "c"},
	} {
		if next, _ := nextToDefragment(surveyOf(c.members), c.full); next.Name != c.want {
			t.Errorf("%+v: got %q", c, next.Name)
		}
	}
}

func TestALearnerIsOverdueIfItIsSilentOrNeverCatchesUp(t *testing.T) {
	answering, silent := Status{id: 1}, Status{id: 1, answer: answerOf{err: errors.New("no answer")}}
	var watch learnerWatch
	began := time.Now()
	for _, step := range []struct {
		learner Status
		at      time.Duration
		want    bool
	}{
		{silent, 0, false},
		{answering, maxLearnerSilence, false},
		{silent, 2 * maxLearnerSilence, false},
		{silent, 2*maxLearnerSilence + 1, true},
		{answering, maxLearnerAge, false},
		{answering, maxLearnerAge + 1, true},
		{Status{id: 2, answer: silent.answer}, 2 * maxLearnerAge, false},
	} {
		if got := watch.observe(step.learner, began.Add(step.at)); got != step.want {
			t.Errorf("after %v, overdue is %v", step.at, got)
		}
	}
}
