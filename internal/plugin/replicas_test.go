package plugin

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// withReplicas makes server-0, server-1, … from etcd roles. A role in lower case is a replica that is down.
func withReplicas(roles string) *fixture {
	var objects []runtime.Object
	for i, role := range strings.Fields(roles) {
		title := strings.ToUpper(role[:1]) + role[1:]
		etcd := v1alpha1.ReplicaEtcd{Role: v1alpha1.EtcdRole(title), Healthy: role == title || title == "External"}
		objects = append(objects, &v1alpha1.ServerReplica{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("server-", i)},
			Status:     v1alpha1.ServerReplicaStatus{Address: fmt.Sprintf("192.0.2.%d:8443", i), Ready: role == title, Etcd: etcd},
		})
	}
	return newFixture(objects...)
}

func TestStatusSaysHowManyReplicasCanBeLost(t *testing.T) {
	for roles, want := range map[string]string{
		"Leader":                                     "0 of 1\n",
		"Leader Learner":                             "0 of 1\n",
		"Leader Follower":                            "0 of 2; two replicas bear no loss",
		"Leader Follower Follower":                   "1 of 3\n",
		"Leader Follower follower":                   "0 of 3\n",
		"Leader Follower follower Learner":           "0 of 3\n",
		"Leader Follower Follower Follower":          "1 of 4\n",
		"Leader Follower Follower Follower Follower": "2 of 5\n",
		"follower follower follower":                 "none; etcd has no quorum",
		"External External External external":        "2, if the external etcd stays up",
	} {
		f := withReplicas(roles)
		err := f.run(t, "status")
		if !strings.Contains(f.stdout.String(), "Can lose:  "+want) || errors.Is(err, errNoQuorum) != strings.HasPrefix(want, "none") {
			t.Errorf("%s: got %v and\n%s", roles, err, &f.stdout)
		}
	}
}

func TestInviteWarnsIfThereWouldBeTwoReplicas(t *testing.T) {
	for _, c := range []struct {
		roles, uses string
		warns       bool
	}{{"Leader", "1", true}, {"Leader", "2", false}, {"Leader Follower", "1", false}} {
		f := withReplicas(c.roles)
		if err := f.run(t, "invite replica --uses "+c.uses); err != nil || strings.Contains(f.stderr.String(), twoReplicas) != c.warns {
			t.Errorf("%+v: got %v and %q", c, err, &f.stderr)
		}
	}
}

func TestRevokingTheReplicaThatAnswersNamesAnotherToAsk(t *testing.T) {
	f := withReplicas("Leader Follower Follower")
	f.serverAddress = "192.0.2.2:8443"
	err := f.run(t, "revoke --role replica server-2")
	if said := f.stderr.String(); err != nil || !strings.Contains(said, "--server https://192.0.2.0:8443") || !strings.Contains(said, twoReplicas) {
		t.Errorf("got %v and %q", err, said)
	}
}
