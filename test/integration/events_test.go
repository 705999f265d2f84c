package integration

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	kubescheme "k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func (s *testNamespace) events() typedcorev1.EventInterface {
	return typedcorev1.NewForConfigOrDie(s.server.config).Events(s.name)
}

// eventsAre checks the reasons of the Events that match a field selector, as in "Ready,LeaseExpired".
func (s *testNamespace) eventsAre(selector, want string) func() error {
	return func() error {
		list, err := s.events().List(s.Context(), metav1.ListOptions{FieldSelector: selector})
		if err != nil {
			return err
		}
		var reasons []string
		for _, event := range list.Items {
			reasons = append(reasons, event.Reason)
		}
		if got := strings.Join(reasons, ","); got != want {
			return fmt.Errorf("the Events with %q are %q, want %q", selector, got, want)
		}
		return nil
	}
}

// awaitLeader returns once the leader watches peers. It records nothing that happened before.
func (s *testServer) awaitLeader(t *testing.T) {
	t.Helper()
	scratch := s.newNamespace(t)
	scratch.addPeer("a", func(spec *v1alpha1.PeerEndpointSpec) { spec.Drain = true })
	eventually(t, scratch.peerIs("a", "Drained", "True/Drained"))
}

func TestEventsTellAPeersLifeOnceAndOutlastARestart(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.server.awaitLeader(t)
	s.addPeer("a", leased(600))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "one"}))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "two", TakeOver: true}))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "two", State: v1alpha1.LeaseStateNotReady}))
	s.patchPeer("a", `{"spec": {"drain": true}}`)
	eventually(t, s.peerIs("a", "Drained", "True/Drained"))
	s.patchPeer("a", `{"spec": {"drain": false, "lease": {"durationSeconds": 2}}}`)
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "two"}))
	const life = "Ready,LeaseTakenOver,NotReady,DrainStarted,Drained,Undrained,Ready,LeaseExpired"
	eventually(t, s.eventsAre("", life))

	s.server.restart(t)
	s.server.awaitLeader(t)
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "two", State: v1alpha1.LeaseStateReleased}))
	eventually(t, s.eventsAre("", life+",Released"))
}

func TestEventsCanBeReadAndNotWritten(t *testing.T) {
	t.Parallel()
	// Other tests use up the shared server's allowance of Events.
	s := newServer(t, nil).newNamespace(t)
	s.server.awaitLeader(t)
	factory := informers.NewSharedInformerFactory(kubernetes.NewForConfigOrDie(s.server.config), 0)
	watched := factory.Core().V1().Events().Lister().Events(s.name)
	factory.StartWithContext(t.Context())
	a := s.addPeer("a", leased(600))
	s.addPeer("b", leased(600))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "a"}))
	must(t, s.heartbeat("b", v1alpha1.PeerLeaseSpec{Holder: "b", State: v1alpha1.LeaseStateNotReady}))
	eventually(t, s.eventsAre("", "Ready,NotReady"))
	for selector, want := range map[string]string{
		"involvedObject.uid=" + string(a.UID): "Ready", "involvedObject.name=b,involvedObject.namespace=" + s.name: "NotReady",
		"involvedObject.kind=LBBinding": "", "type!=Normal": "NotReady", "reason=Ready,source=peer-apiserver": "Ready",
	} {
		must(t, s.eventsAre(selector, want)())
	}
	wantError(t, s.eventsAre("message=x", "")(), apierrors.IsBadRequest, `"message"`)

	page, err := s.events().List(t.Context(), metav1.ListOptions{Limit: 1})
	must(t, err)
	if len(page.Items) != 1 || page.Continue == "" {
		t.Fatalf("the first page is %+v", page)
	}
	first, err := s.events().Get(t.Context(), page.Items[0].Name, metav1.GetOptions{})
	must(t, err)
	eventually(t, func() error { _, err := watched.Get(first.Name); return err })
	_, err = s.events().Get(t.Context(), "absent", metav1.GetOptions{})
	wantError(t, err, apierrors.IsNotFound, `events "absent"`)

	_, err = s.events().Create(t.Context(), &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: "mine"}}, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsMethodNotSupported)
	_, err = s.events().Update(t.Context(), first, metav1.UpdateOptions{})
	wantError(t, err, apierrors.IsMethodNotSupported)
	wantError(t, s.events().Delete(t.Context(), first.Name, metav1.DeleteOptions{}), apierrors.IsMethodNotSupported)
}

func TestEventsLastAnHour(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.server.awaitLeader(t)
	s.addPeer("a", leased(600))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "a"}))
	eventually(t, s.eventsAre("", "Ready"))
	etcd, prefix := s.server.etcd(t), "/peer-apiserver/events/"+s.name+"/"
	stored, err := etcd.Get(t.Context(), prefix, clientv3.WithPrefix())
	must(t, err)
	lease, err := etcd.TimeToLive(t.Context(), clientv3.LeaseID(stored.Kvs[0].Lease))
	must(t, err)
	if lease.GrantedTTL < 3600 || lease.GrantedTTL > 3660 {
		t.Errorf("the Event's TTL is %d s", lease.GrantedTTL)
	}

	// This is what a restore leaves: an old Event whose TTL starts again.
	var old bytes.Buffer
	must(t, protobuf.NewSerializer(kubescheme.Scheme, kubescheme.Scheme).Encode(&corev1.Event{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Event"}, ObjectMeta: metav1.ObjectMeta{Namespace: s.name, Name: "peer-apiserver.0"},
		Reason: "Old", LastTimestamp: metav1.NewTime(time.Now().Add(-24 * time.Hour)),
	}, &old))
	_, err = etcd.Put(t.Context(), prefix+"peer-apiserver.0", old.String(), clientv3.WithLease(lease.ID))
	must(t, err)
	must(t, s.eventsAre("", "Old,Ready")())
	s.server.restart(t)
	eventually(t, s.eventsAre("", "Ready"))
}
