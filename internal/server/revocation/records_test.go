package revocation

import (
	"maps"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestARevocationRemovesOnlyTheRevokedMachinesRecord(t *testing.T) {
	before, after, now := noon.Add(-time.Second), noon.Add(time.Second), noon.Add(time.Minute)
	for name, test := range map[string]struct {
		created, writer time.Time
		label           string
		ofHost, done    bool
		want            bool
	}{
		"written by the revoked key":       {created: before, writer: before, want: true},
		"invited at the same moment":       {created: before, writer: noon, want: true},
		"a write that came late":           {created: after, writer: before, done: true, want: true},
		"the successor's":                  {created: noon, writer: noon.Add(time.Microsecond)},
		"declared before":                  {created: before, want: true},
		"declared after":                   {created: after},
		"declared in the second of it":     {created: noon, done: true},
		"a mark forged at an old replica":  {created: before, writer: now.Add(time.Hour), want: true},
		"a replica's":                      {created: before, writer: before, label: v1alpha1.RolePeerAPIServer},
		"a replica's, for a revoked host":  {created: before, label: v1alpha1.RolePeerAPIServer, ofHost: true},
		"a discovered member's":            {created: before, label: v1alpha1.RoleEtcd},
		"a host's":                         {created: before, writer: before, label: v1alpha1.RoleBalancer, ofHost: true, want: true},
		"a host's, for a revoked peer":     {created: before, writer: before, label: v1alpha1.RoleBalancer},
		"a peer's, for a host of its name": {created: before, writer: before, ofHost: true},
	} {
		peer := &metav1.ObjectMeta{Namespace: "peer-system", Name: "a", CreationTimestamp: metav1.NewTime(test.created)}
		if test.label != "" {
			peer.Labels = map[string]string{v1alpha1.LabelRole: test.label}
		}
		if !test.writer.IsZero() {
			MarkWriter(peer, Holder{since: test.writer})
		}
		r := revoked(pki.PeerRole, "peer-system", "a", noon)
		if test.ofHost {
			r = revoked(pki.Balancer, "", "a", noon)
		}
		if test.done {
			r.Status.RemovalTime = &metav1.Time{Time: noon}
		}
		if got := removesPeer(r, peer, now); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestOthersCanNeitherSetNorDropTheWritersMark(t *testing.T) {
	marked := func(since time.Time) *metav1.ObjectMeta {
		peer := &metav1.ObjectMeta{Annotations: map[string]string{"note": "x"}}
		if !since.IsZero() {
			MarkWriter(peer, Holder{since: since})
		}
		return peer
	}
	times := []time.Time{{}, noon, noon.Add(time.Hour)}
	for _, stored := range times {
		for _, sent := range times {
			peer := marked(sent)
			if KeepWriter(peer, marked(stored)); !maps.Equal(peer.Annotations, marked(stored).Annotations) {
				t.Errorf("%v over %v gives %v", sent, stored, peer.Annotations)
			}
		}
	}
}
