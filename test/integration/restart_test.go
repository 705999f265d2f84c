package integration

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestRestartWithASlowPeerListShowsTheProviderNoPartialSet(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	var names []string
	for i := range 20 {
		names = append(names, s.addPeer(fmt.Sprintf("p%02d", i)).Name)
	}
	all := strings.Join(names, ",")
	s.addBinding("web")
	eventually(t, s.sendsTo("web", all))
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	before := len(s.server.cloud.callsFor(s.key("web")))

	asked := make(chan struct{}, 8)
	s.server.tweak = func(o *options.Options) {
		o.WrapLoopback = func(next http.RoundTripper) http.RoundTripper {
			return roundTripper(func(req *http.Request) (*http.Response, error) {
				if strings.HasSuffix(req.URL.Path, "/v1alpha1/peerendpoints") && len(asked) < cap(asked) {
					asked <- struct{}{}
					time.Sleep(1500 * time.Millisecond)
				}
				return next.RoundTrip(req)
			})
		}
	}
	s.server.restart(t)
	eventually(t, s.called("web", before+1))
	if len(asked) == 0 {
		t.Fatal("the list of peers was not delayed")
	}
	if diff := cmp.Diff([]string{"ensure " + all}, s.server.cloud.callsFor(s.key("web"))[before:]); diff != "" {
		t.Errorf("calls after the restart:\n%s", diff)
	}
}

// hangAfter lets a call take effect and then blocks it until it is cancelled, so the server never sees it
// succeed.
func hangAfter(verb string, reached chan<- struct{}) fault {
	return fault{after: true, do: func(ctx context.Context, called string) error {
		if called != verb {
			return nil
		}
		select {
		case reached <- struct{}{}:
		default:
		}
		<-ctx.Done()
		return ctx.Err()
	}}
}

func TestStoppingDuringProviderCallsLeaksAndDuplicatesNothing(t *testing.T) {
	t.Parallel()
	// The long timeout ensures that only stopping the server ends the calls.
	s := newServer(t, func(o *options.Options) { o.ExtraProviders["fake"].CallTimeout = time.Hour }).newNamespace(t)
	cloud := s.server.cloud
	s.addPeer("a")
	s.addBinding("deleting")
	eventually(t, s.bindingIs("deleting", "Ready", "True/Ready"))

	reached := map[string]chan struct{}{}
	for name, verb := range map[string]string{"creating": "ensure", "abandoned": "ensure", "deleting": "delete"} {
		reached[name] = make(chan struct{}, 1)
		cloud.inject(s.key(name), hangAfter(verb, reached[name]))
	}
	s.addBinding("creating")
	s.addBinding("abandoned")
	s.deleteBinding("deleting")
	for _, channel := range reached {
		<-channel
	}
	s.deleteBinding("abandoned")
	if applied := s.binding("abandoned").Status.AppliedSpec; applied != nil {
		t.Fatal("the server heard of the call")
	}
	must(t, s.server.stop())
	for name := range reached {
		cloud.inject(s.key(name), fault{})
	}
	must(t, s.server.start())

	eventually(t, s.bindingIs("creating", "Ready", "True/Ready"))
	eventually(t, s.bindingGone("abandoned"))
	eventually(t, s.bindingGone("deleting"))
	s.addPeer("b")
	eventually(t, s.sendsTo("creating", "a,b"))
	for _, name := range []string{"abandoned", "deleting"} {
		if left := cloud.find(s.key(name)); len(left) > 0 {
			t.Errorf("%s leaked %v", name, left)
		}
		_, after, deleted := strings.Cut(strings.Join(cloud.callsFor(s.key(name)), ";"), "delete")
		if !deleted || strings.Contains(after, "ensure") {
			t.Errorf("%s had the calls %v", name, cloud.callsFor(s.key(name)))
		}
	}
}

func TestAServerOutageExpiresNoLease(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a", leased(10))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "a"}))
	// Revoking the etcd leases simulates an outage that is longer than their TTL.
	leases, err := s.server.etcd(t).Leases(t.Context())
	must(t, err)
	for _, lease := range leases.Leases {
		_, _ = s.server.etcd(t).Revoke(t.Context(), lease.ID)
	}
	must(t, s.server.stop())
	back := time.Now()
	must(t, s.server.start())
	consistently(t, 2*time.Second, s.peerIs("a", "Ready", "True/Ready"))
	eventually(t, s.peerIs("a", "Ready", "False/LeaseExpired"))
	if grace := time.Since(back); grace < 10*time.Second {
		t.Errorf("the lease was given %v, want its whole duration", grace)
	}
}

func TestWipedStorageEmptiesNoBalancer(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a")
	s.addBinding("web")
	eventually(t, s.sendsTo("web", "a"))
	must(t, s.server.stop())
	must(t, os.RemoveAll(datadir.Etcd(s.server.dir)))
	must(t, s.server.start())

	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Degraded", "True/Adopted"))
	must(t, s.sendsTo("web", "a")())
}

func TestDataDirectoryAndClusterNameAreGuarded(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	second := &testServer{dir: s.server.dir}
	wantError(t, second.start(), func(err error) bool { return errors.Is(err, datadir.ErrLocked) }, s.server.dir)

	s.addBinding("web")
	must(t, s.server.stop())
	name, err := os.ReadFile(filepath.Join(s.server.dir, "pki", "cluster-name"))
	must(t, err)
	second.tweak = func(o *options.Options) { o.ClusterName = "other" }
	wantError(t, second.start(), nil, "1 LBBindings", "--cluster-name="+strings.TrimSpace(string(name)))
}

func TestMovingToAnExternalEtcdKeepsEverything(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a", leased(600))
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "a"}))
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	must(t, s.server.stop())

	elsewhere := t.TempDir()
	snapshot, err := os.Create(filepath.Join(elsewhere, "etcd.db"))
	must(t, err)
	must(t, errors.Join(embedded.Snapshot(t.Context(), s.server.dir, snapshot), snapshot.Close()))
	must(t, embedded.Restore(snapshot.Name(), elsewhere))
	external, err := embedded.Start(t.Context(), elsewhere)
	must(t, err)
	defer external.Close()
	must(t, os.RemoveAll(datadir.Etcd(s.server.dir)))
	s.server.tweak = func(o *options.Options) {
		o.API.Etcd.StorageConfig.Transport.ServerList = []string{external.Endpoint()}
	}
	must(t, s.server.start())
	defer func() { must(t, s.server.stop()) }()

	_, err = run(t, "backup", "-", "--data-dir", s.server.dir)
	wantError(t, err, nil, "last ran on an external etcd")
	must(t, s.heartbeat("a", v1alpha1.PeerLeaseSpec{Holder: "a"}))
	s.addPeer("b")
	eventually(t, s.sendsTo("web", "a,b"))
}

func TestBindingsKeepContestedPortsAcrossARestart(t *testing.T) {
	t.Parallel()
	server := newServer(t, nil)
	owner, late := server.newNamespace(t), server.newNamespace(t)
	owner.addServer("owner")
	late.addServer("late")
	ports := map[string]int32{}
	for i := range 8 {
		name := fmt.Sprint("web-", i)
		ports[name] = owner.addProxy(name)
		eventually(t, owner.bindingIs(name, "Ready", "True/Ready"))
		late.addBinding(name, proxyOn(ports[name]))
		eventually(t, late.bindingIs(name, "Accepted", "False/Conflict"))
	}
	server.restart(t)
	for _, port := range ports {
		eventually(t, answeredBy(port, "owner"))
	}
}

func TestBindingsStuckInDeletionBlockOnlyTheirOwnPeersDrains(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a")
	for _, name := range []string{"finalized", "failing"} {
		s.addBinding(name)
		eventually(t, s.bindingIs(name, "Ready", "True/Ready"))
	}
	s.patchBinding("finalized", `{"metadata":{"finalizers":["example.com/other"]}}`)
	s.server.cloud.inject(s.key("failing"), fault{do: func(context.Context, string) error { return errors.New("no") }})
	s.deleteBinding("finalized")
	s.deleteBinding("failing")
	eventually(t, func() error {
		if left := s.binding("finalized").Finalizers; len(left) != 1 {
			return fmt.Errorf("the finalizers are %v", left)
		}
		return nil
	})
	s.server.restart(t)
	s.patchPeer("a", `{"spec":{"drain":true}}`)
	eventually(t, s.peerIs("a", "Drained", "False/Draining", "the binding failing"))
	s.patchPeer("a", `{"metadata":{"labels":{"app":"other"}}}`)
	eventually(t, s.peerIs("a", "Drained", "True/Drained"))
}
