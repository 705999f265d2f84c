package integration

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

const floodSize = 256

// asPeer returns a client with the certificate of one peer.
func (s *testNamespace) asPeer(name string) rest.Interface {
	s.Helper()
	client := s.server.issue(s.T, "peer", name, "--namespace="+s.name)
	return client.PeeringV1alpha1().RESTClient()
}

// sendOnce sends a heartbeat with no retry, which would hide a 429.
func (s *testNamespace) sendOnce(client rest.Interface, name string, beat v1alpha1.PeerLeaseSpec) error {
	return client.Post().Namespace(s.name).Resource("peerendpoints").Name(name).SubResource("lease").
		Body(&v1alpha1.PeerLease{Spec: beat}).MaxRetries(0).Do(s.Context()).Error()
}

// allAtOnce returns how many of floodSize calls got 429.
func allAtOnce(t *testing.T, call func(i int) error) int {
	var calls sync.WaitGroup
	var refused atomic.Int32
	for i := range floodSize {
		calls.Go(func() {
			if err := call(i); apierrors.IsTooManyRequests(err) {
				refused.Add(1)
			} else if err != nil {
				t.Log(err)
			}
		})
	}
	calls.Wait()
	return int(refused.Load())
}

func TestAPeerThatFloodsIsRefusedAndKeepsItsLease(t *testing.T) {
	t.Parallel()
	server := newServer(t, nil)
	etcd := server.etcd(t)
	steady := v1alpha1.PeerLeaseSpec{Holder: "one"}
	for name, send := range map[string]func(s *testNamespace, client rest.Interface, i int) error{
		"state changes": func(s *testNamespace, client rest.Interface, i int) error {
			return s.sendOnce(client, "a", v1alpha1.PeerLeaseSpec{Holder: "one", State: v1alpha1.LeaseStateNotReady, Message: fmt.Sprint(i)})
		},
		"takeovers": func(s *testNamespace, client rest.Interface, i int) error {
			return s.sendOnce(client, "a", v1alpha1.PeerLeaseSpec{Holder: fmt.Sprint(i), TakeOver: true})
		},
		"refused heartbeats": func(s *testNamespace, client rest.Interface, _ int) error {
			return s.sendOnce(client, "a", v1alpha1.PeerLeaseSpec{Holder: "another"})
		},
		"updates": func(s *testNamespace, client rest.Interface, i int) error {
			return client.Patch(types.MergePatchType).Namespace(s.name).Resource("peerendpoints").Name("a").
				Body(fmt.Appendf(nil, `{"spec": {"version": "v%d"}}`, i)).MaxRetries(0).Do(s.Context()).Error()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := server.newNamespace(t)
			s.addPeer("a", leased(600))
			s.addPeer("b", leased(600))
			flooder, other := s.asPeer("a"), s.asPeer("b")
			must(t, s.sendOnce(flooder, "a", steady))
			revision := func() int64 {
				response, err := etcd.Get(t.Context(), "/")
				must(t, err)
				return response.Header.Revision
			}

			before := revision()
			if refused := allAtOnce(t, func(i int) error { return send(s, flooder, i) }); refused < floodSize/2 {
				t.Errorf("%d of %d were refused", refused, floodSize)
			}
			if made := revision() - before; made > floodSize/2 {
				t.Errorf("the flood made %d revisions", made)
			}

			must(t, s.sendOnce(other, "b", steady))
			lease := &v1alpha1.PeerLease{}
			must(t, flooder.Get().Namespace(s.name).Resource("peerendpoints").Name("a").SubResource("lease").Do(t.Context()).Into(lease))
			must(t, s.sendOnce(flooder, "a", lease.Spec))
		})
	}
}

func TestAPeerWithNoShareLeftCanStillLeave(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(600))
	client := s.asPeer("a")
	var beat v1alpha1.PeerLeaseSpec
	for i := range floodSize {
		next := v1alpha1.PeerLeaseSpec{Holder: fmt.Sprint(i), TakeOver: true}
		if err := s.sendOnce(client, "a", next); err != nil {
			wantError(t, err, apierrors.IsTooManyRequests, "share of changes of its lease")
			break
		}
		beat.Holder = next.Holder
	}
	for _, step := range []struct {
		state           v1alpha1.LeaseState
		message, reason string
	}{
		{v1alpha1.LeaseStateNotReady, "first reason", "NotReady"},
		{v1alpha1.LeaseStateNotReady, "a reason that has to wait", "NotReady"},
		{v1alpha1.LeaseStateDraining, "", "Draining"},
		{v1alpha1.LeaseStateReleased, "", "Released"},
	} {
		beat.State, beat.Message = step.state, step.message
		must(t, s.sendOnce(client, "a", beat))
		must(t, s.peerIs("a", "Ready", "False/"+step.reason)())
		if step.message != "" {
			must(t, s.peerIs("a", "Ready", "False/NotReady", "first reason")())
		}
	}
}

func TestAPeerKeepsItsLeaseWhileItsReturnIsRefused(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("a", leased(3))
	client := s.asPeer("a")
	beat := v1alpha1.PeerLeaseSpec{State: v1alpha1.LeaseStateNotReady}
	for i := range floodSize {
		next := v1alpha1.PeerLeaseSpec{Holder: fmt.Sprint(i), State: beat.State, TakeOver: true}
		if s.sendOnce(client, "a", next) != nil {
			break
		}
		beat.Holder = next.Holder
	}
	beat.State = v1alpha1.LeaseStateReady
	eventually(t, func() error {
		if s.peerIs("a", "Ready", "False/LeaseExpired")() == nil {
			t.Fatal("the lease expired while its holder was sending heartbeats")
		}
		return s.sendOnce(client, "a", beat)
	})
}

func TestAFleetWithOneIdentityJoinsAllAtOnce(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	for i := range floodSize {
		s.addPeer(fmt.Sprint("peer-", i), leased(600))
	}
	// client-go retries after a 429, as an agent would.
	refused := allAtOnce(t, func(i int) error { return s.heartbeat(fmt.Sprint("peer-", i), v1alpha1.PeerLeaseSpec{Holder: "one"}) })
	if refused > 0 {
		t.Errorf("%d were refused for good", refused)
	}
	for i := range floodSize {
		must(t, s.peerIs(fmt.Sprint("peer-", i), "Ready", "True/Ready")())
	}
}

func TestAWriteIsFinishedAfterItsClientHasGone(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	peer := s.addPeer("a", leased(600))
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	// The key of the new record is the first of a heartbeat's writes.
	events := shared.etcd(t).Watch(ctx, "/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	<-events
	go func() {
		for response := range events {
			if slices.ContainsFunc(response.Events, func(e *clientv3.Event) bool { return strings.Contains(string(e.Kv.Key), "/leases/"+string(peer.UID)) }) {
				leave()
			}
		}
	}()
	_, err := s.peers().CreateLease(ctx, "a", &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "one"}}, metav1.CreateOptions{})
	if !errors.Is(err, context.Canceled) {
		must(t, err)
	}
	eventually(t, s.peerIs("a", "Ready", "True/Ready"))
}

// This test is not parallel, because it uses all the CPU.
func TestAStormOfHandshakesKeepsNobodyOut(t *testing.T) {
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("live", leased(5))
	s.keepRenewing("live")
	record := func() *v1alpha1.LeaseRecord {
		// A dialer of its own gives the client a new connection, as kubectl has.
		config := rest.CopyConfig(s.server.config)
		config.Dial = (&net.Dialer{}).DialContext
		peer, err := clientset.NewForConfigOrDie(config).PeeringV1alpha1().PeerEndpoints(s.name).Get(t.Context(), "live", metav1.GetOptions{})
		must(t, err)
		return peer.Status.Lease
	}
	before := record()

	address := strings.TrimPrefix(s.server.config.Host, "https://")
	agent, err := rest.TLSConfigFor(s.server.config)
	must(t, err)
	agent.NextProtos = []string{"http/1.1"}
	var agents sync.WaitGroup
	defer agents.Wait()
	for range floodSize {
		silent, err := net.Dial("tcp", address)
		must(t, err)
		defer silent.Close()
		agents.Go(func() {
			conn, err := (&tls.Dialer{Config: agent}).DialContext(t.Context(), "tcp", address)
			if err != nil {
				t.Error(err)
				return
			}
			_ = conn.Close()
		})
	}
	record()
	agents.Wait()
	if diff := cmp.Diff(before, record()); diff != "" {
		t.Errorf("the live peer's lease changed (-before +after):\n%s", diff)
	}
}
