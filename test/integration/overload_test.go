package integration

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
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
