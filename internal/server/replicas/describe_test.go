package replicas

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/internal/server/cluster"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// recordsWith returns the PeerEndpoints r0, r1, … of running replicas with these settings.
func recordsWith(settings ...string) (records []v1alpha1.PeerEndpoint) {
	for i, own := range settings {
		records = append(records, v1alpha1.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("r", i), Annotations: map[string]string{settingsAnnotation: own, apilevel.Annotation: "2/holder"}},
			Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{fmt.Sprint("192.0.2.", i)}, Ports: []v1alpha1.PeerPort{{Port: 8443}}, Version: "v2"},
			Status:     v1alpha1.PeerEndpointStatus{Lease: &v1alpha1.LeaseRecord{Holder: "holder"}},
		})
	}
	return records
}

func TestTheReplicasThatDifferFromMostAreNamed(t *testing.T) {
	stopped, rolledBack := recordsWith("ca=1", "ca=2"), recordsWith("ca=1", "ca=2")
	stopped[1].Status.Lease.EndTime = &metav1.MicroTime{}
	rolledBack[1].Status.Lease.Holder = "of the first release"
	for name, c := range map[string]struct {
		records []v1alpha1.PeerEndpoint
		want    string
	}{
		"all agree":                 {recordsWith("ca=1", "ca=1", "ca=1"), "map[]"},
		"one differs twice":         {recordsWith("ca=1,file=1", "ca=2,file=2", "ca=1,file=1"), "map[r1:[ca file]]"},
		"two differ in one each":    {recordsWith("ca=2,file=1", "ca=1,file=2", "ca=1,file=1"), "map[r0:[ca] r1:[file]]"},
		"a tie":                     {recordsWith("ca=1", "ca=2"), "map[r0:[ca] r1:[ca]]"},
		"a later release has more":  {recordsWith("ca=1", "ca=1,new=1"), "map[]"},
		"an annotation is damaged":  {recordsWith("ca=1", "ca=1", strings.Repeat("=", 3)), "map[]"},
		"the other has stopped":     {stopped, "map[]"},
		"the other was rolled back": {rolledBack, "map[]"},
	} {
		if got := fmt.Sprint(differences(c.records)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestAMemberIsReadyOnlyWithItsLeaseAndAHealthyEtcd(t *testing.T) {
	healthy := peering.ReplicaEtcd{Role: peering.EtcdRoleFollower, Healthy: true}
	seen := Observations{Records: recordsWith("", "", ""), Leader: "192.0.2.0:8443", Members: []cluster.Status{
		{Name: "joining", Etcd: healthy},
		{Name: "dead", APIAddress: "192.0.2.1:8443"},
		{Name: "alive", APIAddress: "192.0.2.0:8443", Etcd: healthy},
	}}
	want := []peering.ServerReplica{
		{ObjectMeta: metav1.ObjectMeta{Name: "alive"}, Status: peering.ServerReplicaStatus{Address: "192.0.2.0:8443", Version: "v2", APILevel: 2, Ready: true, Leader: true, Etcd: healthy}},
		{ObjectMeta: metav1.ObjectMeta{Name: "dead"}, Status: peering.ServerReplicaStatus{Address: "192.0.2.1:8443", Version: "v2", APILevel: 2}},
		{ObjectMeta: metav1.ObjectMeta{Name: "joining"}, Status: peering.ServerReplicaStatus{Etcd: healthy}},
	}
	if diff := cmp.Diff(want, seen.Describe()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
