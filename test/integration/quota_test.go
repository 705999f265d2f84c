package integration

import (
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAServerThatStartsOverItsQuotaRecovers(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a")
	s.addBinding("web")
	_, err := etcdserverpb.NewMaintenanceClient(s.server.etcd(t).ActiveConnection()).Alarm(t.Context(),
		&etcdserverpb.AlarmRequest{Action: etcdserverpb.AlarmRequest_ACTIVATE, MemberID: 1, Alarm: etcdserverpb.AlarmType_NOSPACE})
	must(t, err)
	add := func() error {
		_, err := s.peers().Create(t.Context(), newPeer("b"), metav1.CreateOptions{})
		return err
	}
	wantError(t, add(), nil, "space exceeded")
	s.server.restart(t)
	eventually(t, add)
	eventually(t, s.sendsTo("web", "a,b"))
}
