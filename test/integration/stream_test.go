package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// testStream is a lease stream that sends only what the test asks for.
type testStream struct {
	*websocket.Conn
	last *v1alpha1.PeerLease
}

func (s *testServer) dialStream(namespace, name string, protocols ...string) (*testStream, error) {
	tlsConfig, err := rest.TLSConfigFor(s.config)
	if err != nil {
		return nil, err
	}
	dialer := websocket.Dialer{TLSClientConfig: tlsConfig, Subprotocols: protocols}
	conn, response, err := dialer.Dial(fmt.Sprintf("%s/apis/%s/namespaces/%s/peerendpoints/%s/stream",
		strings.Replace(s.config.Host, "https", "wss", 1), v1alpha1.SchemeGroupVersion, namespace, name), nil)
	if response != nil {
		defer func() { _ = response.Body.Close() }()
		if err != nil {
			err = fmt.Errorf("%s: %w", response.Status, err)
		}
	}
	return &testStream{Conn: conn}, err
}

func (s *testNamespace) openStream(name string) *testStream {
	s.Helper()
	stream, err := s.server.dialStream(s.name, name, leasestream.Protocol)
	must(s.T, err)
	s.Cleanup(func() { _ = stream.Close() })
	return stream
}

// holdOnStream opens a stream, and has a heartbeat accepted on it.
func (s *testNamespace) holdOnStream(name string, beat v1alpha1.PeerLeaseSpec) *testStream {
	s.Helper()
	stream := s.openStream(name)
	must(s.T, stream.heartbeat(beat))
	return stream
}

func (s *testStream) heartbeat(beat v1alpha1.PeerLeaseSpec) error {
	_ = s.WriteJSON(beat) // If this fails so does the read, with the server's reason.
	return s.answer()
}

func (s *testStream) renew() error {
	_ = s.WriteMessage(websocket.BinaryMessage, nil)
	return s.answer()
}

func (s *testStream) answer() error {
	_ = s.SetReadDeadline(time.Now().Add(waitTimeout))
	kind, message, err := s.ReadMessage()
	if err != nil || kind == websocket.BinaryMessage && len(message) <= 1 {
		return err
	}
	answer, err := leasestream.DecodeAnswer(message)
	if err == nil && answer.Error != nil {
		return &apierrors.StatusError{ErrStatus: *answer.Error}
	}
	s.last = answer.Lease
	return err
}

func closedWith(code int) func(error) bool {
	return func(err error) bool { return websocket.IsCloseError(err, code) }
}

func (s *testNamespace) resourceVersion(name string) string {
	s.Helper()
	peer, err := s.peers().Get(s.Context(), name, metav1.GetOptions{})
	must(s.T, err)
	return peer.ResourceVersion
}

func TestAStreamHoldsALeaseUntilItFallsSilent(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(2))
	stream := s.holdOnStream("a", v1alpha1.PeerLeaseSpec{Holder: "one"})
	must(t, s.peerIs("a", "Ready", "True/Ready")())
	version := s.resourceVersion("a")
	consistently(t, 3*time.Second, stream.renew)
	if now := s.resourceVersion("a"); now != version {
		t.Errorf("renewals took the peer from version %s to %s", version, now)
	}
	lease, err := s.peers().GetLease(t.Context(), "a", metav1.GetOptions{})
	if must(t, err); lease.Status.RemainingSeconds != 2 {
		t.Errorf("the lease shows %d s left", lease.Status.RemainingSeconds)
	}

	eventually(t, s.peerIs("a", "Ready", "False/LeaseExpired"))
	must(t, stream.renew())
	must(t, s.peerIs("a", "Ready", "True/Ready")())
	must(t, stream.heartbeat(v1alpha1.PeerLeaseSpec{Holder: "one", State: v1alpha1.LeaseStateNotReady, Message: "busy"}))
	must(t, stream.renew())
	must(t, s.peerIs("a", "Ready", "False/NotReady")())
	must(t, stream.heartbeat(v1alpha1.PeerLeaseSpec{Holder: "one", State: v1alpha1.LeaseStateReleased}))
	must(t, s.peerIs("a", "Ready", "False/Released")())
	wantError(t, stream.answer(), closedWith(websocket.CloseNormalClosure))
}

func TestAStreamResumesWithoutChangingThePeer(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a", leased(3600))
	beat := v1alpha1.PeerLeaseSpec{Holder: "one", Sequence: 1}
	answer, err := s.peers().CreateLease(t.Context(), "a", &v1alpha1.PeerLease{Spec: beat}, metav1.CreateOptions{})
	must(t, err)
	first := s.holdOnStream("a", beat)
	s.server.restart(t)
	wantError(t, first.answer(), closedWith(websocket.CloseGoingAway))
	must(t, s.holdOnStream("a", beat).renew())
	if now := s.resourceVersion("a"); now != answer.ResourceVersion {
		t.Errorf("the peer went from version %s to %s", answer.ResourceVersion, now)
	}
	answer, err = s.peers().CreateLease(t.Context(), "a", &v1alpha1.PeerLease{Spec: beat}, metav1.CreateOptions{})
	if must(t, err); !answer.Status.StreamOffered {
		t.Error("a plain heartbeat was offered no stream")
	}
}

func TestADisplacedHolderIsNeverAcknowledged(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	for i := range 20 {
		name := fmt.Sprint("peer-", i)
		s.addPeer(name, leased(60))
		old, successor := v1alpha1.PeerLeaseSpec{Holder: "old"}, v1alpha1.PeerLeaseSpec{Holder: "new", TakeOver: true}
		must(t, s.heartbeat(name, old))
		stream := s.holdOnStream(name, old)
		if i%2 == 0 {
			must(t, s.heartbeat(name, successor))
		} else {
			s.holdOnStream(name, successor)
		}
		wantError(t, stream.renew(), apierrors.IsConflict, `belongs to "new"`)
		wantError(t, s.heartbeat(name, old), apierrors.IsConflict, `belongs to "new"`)
	}
}

func TestAStreamFollowsChangesToItsPeer(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	for _, name := range []string{"shortened", "taken", "deleted"} {
		s.addPeer(name, leased(3600))
	}
	beat := v1alpha1.PeerLeaseSpec{Holder: "one"}

	shortened := s.holdOnStream("shortened", beat)
	s.patchPeer("shortened", `{"metadata":{"labels":{"new":"label"}}}`)
	must(t, shortened.renew())
	s.patchPeer("shortened", `{"spec":{"lease":{"durationSeconds":2}}}`)
	if must(t, shortened.renew()); shortened.last.Status.DurationSeconds != 2 {
		t.Errorf("the stream was told %d s", shortened.last.Status.DurationSeconds)
	}

	// The old holder's hour must not keep a silent successor alive.
	taken := s.holdOnStream("taken", beat)
	s.patchPeer("taken", `{"spec":{"lease":{"durationSeconds":2}}}`)
	must(t, s.heartbeat("taken", v1alpha1.PeerLeaseSpec{Holder: "two", TakeOver: true}))
	wantError(t, taken.answer(), apierrors.IsConflict)

	deleted := s.holdOnStream("deleted", beat)
	must(t, s.peers().Delete(t.Context(), "deleted", metav1.DeleteOptions{}))
	wantError(t, deleted.answer(), apierrors.IsNotFound)

	eventually(t, s.peerIs("shortened", "Ready", "False/LeaseExpired"))
	eventually(t, s.peerIs("taken", "Ready", "False/LeaseExpired"))
}

func TestAShortenedLeaseIsNotKeptAliveByItsEarlierTimers(t *testing.T) {
	t.Parallel()
	const shorten = `{"spec":{"lease":{"durationSeconds":2}}}`
	beat := v1alpha1.PeerLeaseSpec{Holder: "one", Sequence: 1}
	for name, history := range map[string]func(*testNamespace){
		"the plain heartbeat before a stream": func(s *testNamespace) {
			must(s.T, s.heartbeat("a", beat))
			stream := s.holdOnStream("a", beat)
			s.patchPeer("a", shorten)
			must(s.T, stream.renew())
		},
		"a stream that the holder has left": func(s *testNamespace) {
			s.holdOnStream("a", beat)
			stream := s.holdOnStream("a", beat)
			s.patchPeer("a", shorten)
			must(s.T, stream.renew())
		},
		"the stream before a plain heartbeat": func(s *testNamespace) {
			s.holdOnStream("a", beat)
			s.patchPeer("a", shorten)
			must(s.T, s.heartbeat("a", beat))
		},
		"a stream whose last heartbeat was refused": func(s *testNamespace) {
			wantError(s.T, s.holdOnStream("a", beat).heartbeat(v1alpha1.PeerLeaseSpec{Holder: "another"}), apierrors.IsConflict)
			s.patchPeer("a", shorten)
			must(s.T, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "two", TakeOver: true}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := shared.newNamespace(t)
			s.addPeer("a", leased(3600))
			history(s)
			eventually(t, s.peerIs("a", "Ready", "False/LeaseExpired"))
		})
	}
}

func TestStreamsOutliveTheirReplicasEtcdLease(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a", leased(2))
	stream := s.holdOnStream("a", v1alpha1.PeerLeaseSpec{Holder: "one"})
	version := s.resourceVersion("a")
	etcd := s.server.etcd(t)
	etcdLease := func() clientv3.LeaseID {
		keys, err := etcd.Get(t.Context(), "/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
		must(t, err)
		for _, kv := range keys.Kvs {
			if strings.Contains(string(kv.Key), string(stream.last.UID)+"/stream-") {
				key, err := etcd.Get(t.Context(), string(kv.Key))
				must(t, err)
				return clientv3.LeaseID(key.Kvs[0].Lease)
			}
		}
		t.Fatal("a renewal was acknowledged, but the stream has no key")
		return clientv3.NoLease
	}
	first := etcdLease()
	_, err := etcd.Revoke(t.Context(), first)
	must(t, err)
	if must(t, stream.renew()); etcdLease() == first {
		t.Error("the key is on the revoked lease")
	}
	consistently(t, 3*time.Second, stream.renew)
	if now := s.resourceVersion("a"); now != version {
		t.Errorf("the peer went from version %s to %s", version, now)
	}
}

func TestAStreamRefusesBadMessages(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(60))
	for name, test := range map[string]struct {
		kind    int
		message string
		is      func(error) bool
		want    string
	}{
		"a renewal of nothing": {websocket.BinaryMessage, "", apierrors.IsBadRequest, "first message must be a heartbeat"},
		"binary data":          {websocket.BinaryMessage, "x", apierrors.IsBadRequest, "must be empty"},
		"no JSON":              {websocket.TextMessage, "hello", apierrors.IsBadRequest, "in JSON"},
		"no holder":            {websocket.TextMessage, "{}", apierrors.IsInvalid, "spec.holder"},
		"an unknown state":     {websocket.TextMessage, `{"holder":"a","state":"Fine"}`, apierrors.IsInvalid, "spec.state"},
		"too long":             {websocket.TextMessage, strings.Repeat(" ", leasestream.MaxMessageBytes+1), closedWith(websocket.CloseMessageTooBig), ""},
	} {
		t.Run(name, func(t *testing.T) {
			stream := s.openStream("a")
			must(t, stream.WriteMessage(test.kind, []byte(test.message)))
			wantError(t, stream.answer(), test.is, test.want)
			wantError(t, stream.renew(), func(err error) bool { return apierrors.ReasonForError(err) == "" })
		})
	}
	must(t, s.peerIs("a", "Ready", "False/Pending")())
	wantError(t, s.openStream("absent").heartbeat(v1alpha1.PeerLeaseSpec{Holder: "a"}), apierrors.IsNotFound)
	_, err := s.server.dialStream(s.name, "a", "another.protocol")
	wantError(t, err, nil, "400")
}

func TestAPeersOldestStreamMakesRoomForItsFifth(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(60))
	var streams []*testStream
	for range 5 {
		streams = append(streams, s.holdOnStream("a", v1alpha1.PeerLeaseSpec{Holder: "one"}))
	}
	wantError(t, streams[0].answer(), closedWith(websocket.ClosePolicyViolation), "too many streams")
	must(t, streams[1].renew())
}

// FuzzStreamFrames writes raw bytes where WebSocket frames belong.
func FuzzStreamFrames(f *testing.F) {
	// A client's frames are masked, and a mask of zeros leaves the payload as it is.
	frame := func(first byte, payload string) string {
		return string([]byte{first, 0x80 | byte(len(payload)), 0, 0, 0, 0}) + payload
	}
	renewal := frame(0x82, "")
	for _, seed := range []string{
		renewal + renewal,
		frame(0x81, `{"holder":"intruder"}`) + renewal,
		frame(0x01, `{"holder":`) + frame(0x89, "ping") + frame(0x80, `"intruder","sequence":-1}`),
		frame(0x88, "\x03\xe8") + renewal,
		"\x82\xff\x7f\xff\xff\xff\xff\xff\xff\xff",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, frames []byte) {
		s := shared.newNamespace(t)
		s.addPeer("fuzzed", leased(60))
		s.addPeer("bystander", leased(60))
		beat := v1alpha1.PeerLeaseSpec{Holder: "one"}
		stream, bystander := s.holdOnStream("fuzzed", beat), s.holdOnStream("bystander", beat)
		_, _ = stream.NetConn().Write(frames) // The server may close first.
		_ = stream.NetConn().(interface{ CloseWrite() error }).CloseWrite()
		_ = stream.SetReadDeadline(time.Now().Add(waitTimeout))
		for {
			kind, message, err := stream.ReadMessage()
			if timeout, ok := err.(interface{ Timeout() bool }); ok && timeout.Timeout() {
				t.Fatal("the server neither answered nor closed")
			} else if err != nil {
				break
			}
			answer, err := leasestream.DecodeAnswer(message)
			if kind == websocket.TextMessage && (err != nil || answer.Error != nil && answer.Error.Reason == metav1.StatusReasonInternalError) || kind == websocket.BinaryMessage && len(message) > 0 {
				t.Fatalf("the server sent %q", message)
			}
		}
		must(t, bystander.renew())
	})
}
