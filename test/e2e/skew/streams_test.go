//go:build e2e

package skew

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var (
	onStream = framework.LeaseKeys{Stream: 1}
	onPlain  = framework.LeaseKeys{Plain: 1}
	rawBeat  = v1alpha1.PeerLeaseSpec{Holder: "raw", Sequence: 1}
)

// createRawPeer creates the peer "raw", whose lease the test itself holds.
func createRawPeer(t *testing.T, via *framework.Server) {
	t.Helper()
	peer := framework.StartBackend(t, "raw", framework.Loopback).Peer("raw")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{}
	_, err := via.Direct.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
}

// awaitStreamsOffered waits until a replica offers and takes streams, or does neither.
func awaitStreamsOffered(t *testing.T, replica *framework.Server, want bool) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint("streamOffered to be ", want), func() error {
		lease, err := replica.Direct.Peering.PeerEndpoints(namespace).CreateLease(t.Context(), "raw", &v1alpha1.PeerLease{Spec: rawBeat}, metav1.CreateOptions{})
		if err == nil && lease.Status.StreamOffered != want {
			err = errors.New("it is not")
		}
		return err
	})
	stream, err := replica.Direct.OpenStream(t.Context(), namespace, "raw")
	if err == nil {
		stream.Close()
	}
	var refusal *apierrors.StatusError
	if want && err != nil || !want && !errors.As(err, &refusal) {
		t.Fatalf("streamOffered is %v at %s, but opening a stream got the error %v", want, replica.Name, err)
	}
}

func awaitKeys(t *testing.T, via *framework.Server, store *clientv3.Client, want framework.LeaseKeys, name string) {
	t.Helper()
	framework.Eventually(t, "the lease keys of "+name, func() error { return via.HasLeaseKeys(t.Context(), store, want, name) })
}

// startStreamer runs today's agent. Its lease outlasts a change of leader on a busy machine.
func startStreamer(t *testing.T, name string, replicas ...*framework.Server) *framework.Process {
	t.Helper()
	return framework.StartBackend(t, name, framework.Loopback).StartAgent(t, "web", replicas, "--lease-duration=6s", "--probe=none")
}

// watchStaysReady returns a check that a peer has been Ready ever since this call.
func watchStaysReady(t *testing.T, via *framework.Server, name string) (check func()) {
	t.Helper()
	awaitPeer(t, via, name, v1alpha1.ReasonReady)
	since := ready(t, via, name).LastTransitionTime
	return func() {
		t.Helper()
		if got := ready(t, via, name); got.Status != metav1.ConditionTrue || !got.LastTransitionTime.Equal(&since) {
			t.Fatalf("%s did not stay Ready since %v: %+v", name, since, got)
		}
	}
}

// Replica a is current throughout, and has the streams.
func TestSkewStreamsWaitForEveryReplica(t *testing.T) {
	t.Parallel()
	etcd := framework.StartEtcd(t)
	store := etcd.Client(t)
	a := framework.StartServer(t, framework.ServerOptions{Etcd: etcd})
	createRawPeer(t, a)
	startStreamer(t, "agent", a)
	awaitKeys(t, a, store, onStream, "agent")
	checkStayedReady := watchStaysReady(t, a, "agent")
	stream, err := a.Direct.OpenStream(t.Context(), namespace, "raw")
	framework.Must(t, err)
	defer stream.Close()
	_, err = stream.Heartbeat(t.Context(), rawBeat)
	framework.Must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
	defer cancel()
	ended := make(chan error, 1)
	go func() { ended <- stream.RenewUntilEnd(ctx, 200*time.Millisecond) }()

	t.Log("a released replica appears")
	b := framework.StartServer(t, framework.ServerOptions{Path: released.program(t, "peer-apiserver"), Join: a})
	if err := <-ended; !websocket.IsCloseError(err, websocket.CloseGoingAway) {
		t.Fatalf("the open stream ended with %v, want the close code 1001", err)
	}
	awaitStreamsOffered(t, a, false)
	awaitStreamsOffered(t, b, false)
	awaitKeys(t, a, store, onPlain, "agent")
	checkStayedReady()

	t.Log("it is upgraded")
	current.restartServer(t, b)
	awaitStreamsOffered(t, a, true)
	awaitStreamsOffered(t, b, true)
	awaitKeys(t, a, store, onStream, "agent")
	checkStayedReady()

	t.Log("it is rolled back, killed, and expires")
	released.restartServer(t, b)
	awaitRecord(t, a, b, released, v1alpha1.ReasonReady)
	b.Kill(t)
	awaitRecord(t, a, b, released, v1alpha1.ReasonLeaseExpired)
	awaitStreamsOffered(t, a, false)
	awaitKeys(t, a, store, onPlain, "agent")

	t.Log("its record is deleted")
	a.Kubectl(t, "delete", "peerendpoint", "-n", systemNamespace, recordName(b))
	awaitStreamsOffered(t, a, true)
	awaitKeys(t, a, store, onStream, "agent")
	checkStayedReady()
}

// keepStreamKeys keeps the etcd leases of the present stream keys from lapsing, until stop is called.
func keepStreamKeys(t *testing.T, store *clientv3.Client) (stop func()) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	keys, err := store.Get(ctx, "/peer-apiserver/leases/", clientv3.WithPrefix())
	framework.Must(t, err)
	for _, key := range keys.Kvs {
		if strings.Contains(string(key.Key), "/stream-") {
			_, err := store.KeepAlive(ctx, clientv3.LeaseID(key.Lease))
			framework.Must(t, err)
		}
	}
	return stop
}

func TestSkewRollbackWithStreams(t *testing.T) {
	t.Parallel()
	etcd := framework.StartEtcd(t)
	store := etcd.Client(t)
	server := framework.StartServer(t, framework.ServerOptions{Etcd: etcd})
	createRawPeer(t, server)
	agents := map[string]*framework.Process{}
	for _, name := range []string{"living", "dead", "taken"} {
		agents[name] = startStreamer(t, name, server)
	}
	for name := range agents {
		awaitKeys(t, server, store, onStream, name)
	}
	checkStayedReady := watchStaysReady(t, server, "living")

	// A server that is killed leaves its keys for a few seconds, but the release may take longer to start.
	letKeysLapse := keepStreamKeys(t, store)
	server.Kill(t)
	agents["dead"].Kill(t)
	released.restartServer(t, server)
	awaitStreamsOffered(t, server, false)

	t.Log("the release gives a lease that was on a stream to another holder")
	_, err := server.Peering.PeerEndpoints(namespace).CreateLease(t.Context(), "taken", &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "raw", TakeOver: true}}, metav1.CreateOptions{})
	framework.Must(t, err)
	agents["taken"].Await(t, "the displaced agent to give up", func() error {
		if log := agents["taken"].Log(); !strings.Contains(log, heartbeat.ErrSuperseded.Error()) {
			return fmt.Errorf("its log is:\n%s", log)
		}
		return nil
	})
	// The release must not revoke the etcd lease that the other peers' keys share.
	framework.Must(t, server.HasLeaseKeys(t.Context(), store, onStream, "dead"))

	t.Log("the stream keys lapse")
	letKeysLapse()
	awaitPeer(t, server, "dead", v1alpha1.ReasonLeaseExpired)
	awaitKeys(t, server, store, onPlain, "living")
	checkStayedReady()

	t.Log("an agent that starts under the release uses a stream once that is upgraded")
	startStreamer(t, "late", server)
	awaitKeys(t, server, store, onPlain, "late")
	current.restartServer(t, server)
	awaitKeys(t, server, store, onStream, "late")
	awaitKeys(t, server, store, onStream, "living")
	checkStayedReady()
}
