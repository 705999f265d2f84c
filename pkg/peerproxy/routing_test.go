package peerproxy

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/testutil"
)

const (
	cats, dogs         = "g/v1/cats", "g/v1/dogs"
	catsPath, dogsPath = "/apis/" + cats, "/apis/" + dogs
)

func count(t *testing.T, counter *metrics.CounterVec, label string) int {
	value, err := testutil.GetCounterMetricValue(counter.WithLabelValues(label))
	must(t, err)
	return int(value)
}

// hangUp accepts connections and closes them, so that every dial fails.
func hangUp(t *testing.T) (net.Addr, *atomic.Int32) {
	listener, dials := listen(t), new(atomic.Int32)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			dials.Add(1)
			_ = conn.Close()
		}
	}()
	return listener.Addr(), dials
}

// tryFirst marks every other replica as failed, so that the named one is tried first.
func (s *testServer) tryFirst(name string) {
	routes := s.routes.Load()
	for _, replica := range routes.live {
		if replica.failedAt.Store(nil); replica.name != name {
			replica.markFailed()
		}
	}
}

func TestRequestsGoToAReplicaThatServesThem(t *testing.T) {
	c := newCluster(t)
	c.start("new", cats, dogs)
	old := c.start("old", cats)

	if got := decode[echo](t, old.get(catsPath)); got.Replica != "old" {
		t.Errorf("a resource served here was answered by %s", got.Replica)
	}
	const uri = dogsPath + "/rex/status?dryRun=All&x=a%2Fb"
	answer := old.do(old.request(http.MethodPatch, uri, strings.NewReader("woof"), "X-Forwarded-For", "192.0.2.1"))
	want := echo{
		Replica: "new", Method: http.MethodPatch, URI: uri, Body: "woof", User: alice,
		AuditID: answer.header.Get("Audit-Id"), ForwardedFor: "192.0.2.1, 127.0.0.1",
	}
	if diff := cmp.Diff(want, decode[echo](t, answer)); diff != "" {
		t.Errorf("the rerouted request (-want +got):\n%s", diff)
	}
	if ids := answer.header.Values("Audit-Id"); len(ids) != 1 {
		t.Errorf("Audit-Id is %q, want one", ids)
	}
	if got := old.get("/apis/g/v1/birds"); got.code != http.StatusNotFound {
		t.Errorf("a resource that nobody serves: got %d, want 404", got.code)
	}
	if got := count(t, old.metrics.requests, "200"); got != 1 {
		t.Errorf("counted %d rerouted requests, want 1", got)
	}
}

func TestKnownResourceIsUnavailableUntilItsPeerIsDeleted(t *testing.T) {
	c := newCluster(t)
	newer := c.start("new", cats, dogs)
	c.publish(newer.self, false)
	old := c.start("old", cats)
	wantRetryLater(t, old.get(dogsPath), "none of them is ready")
	if got := count(t, old.metrics.errors, reasonNoReplica); got != 1 {
		t.Errorf("counted %d errors, want 1", got)
	}

	c.publish(newer.self, true)
	old.await(dogsPath, http.StatusOK)
	must(t, c.client.PeeringV1alpha1().PeerEndpoints("ns").Delete(t.Context(), "new", metav1.DeleteOptions{}))
	old.await(dogsPath, http.StatusNotFound)
}

func TestOwnPeerFromBeforeARestartIsIgnored(t *testing.T) {
	c := newCluster(t)
	address, dials := hangUp(t)
	c.publish(peerAt("self", address, cats, dogs), true)
	self := c.serve("self", cats)
	self.follow()
	if got := self.get(dogsPath); got.code != http.StatusNotFound || dials.Load() != 0 {
		t.Errorf("got %d after %d dials, want 404 and none", got.code, dials.Load())
	}
}

func TestAPeerOfAnotherNamespaceIsNoReplica(t *testing.T) {
	c := newCluster(t)
	address, dials := hangUp(t)
	tenant := peerAt("tenant", address, dogs)
	tenant.Namespace = "other"
	c.publish(tenant, true)
	self := c.serve("self", cats)
	self.peers = c.client.PeeringV1alpha1().PeerEndpoints("")
	self.follow()
	if got := self.get(dogsPath); got.code != http.StatusNotFound || dials.Load() != 0 {
		t.Errorf("got %d after %d dials, want 404 and none", got.code, dials.Load())
	}
}

func TestNoFalseNotFoundWithoutACurrentCache(t *testing.T) {
	c := newCluster(t)
	var down atomic.Bool
	c.client.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return down.Load(), nil, errors.New("storage is down")
	})
	c.start("new", cats, dogs)
	old := c.serve("old", cats)
	if old.HasSynced() {
		t.Error("synced before Run")
	}
	for _, cached := range []*routes{nil, newRoutes("old", old.local, nil)} {
		old.routes.Store(cached)
		down.Store(true)
		for _, path := range []string{dogsPath, "/apis/other/v1", "/openapi/v3/apis/other/v1"} {
			wantRetryLater(t, old.get(path), "storage is down")
		}
		decode[echo](t, old.get(catsPath))
		down.Store(false)
		decode[echo](t, old.get(dogsPath))
	}
}

func TestWriteIsRetriedOnlyIfItCannotHaveArrived(t *testing.T) {
	bodies := map[string]func() io.Reader{
		"kept":     func() io.Reader { return strings.NewReader("woof") },
		"streamed": func() io.Reader { return io.MultiReader(strings.NewReader("woof")) },
	}
	for name, body := range bodies {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			address, dials := hangUp(t)
			c.publish(peerAt("dead", address, dogs), true)
			good, dying := c.start("good", dogs), c.start("dying", dogs)
			dying.handle(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
			old := c.serve("old", cats)
			routes, err := old.routesFor(t.Context(), nil)
			must(t, err)
			old.routes.Store(routes)

			old.tryFirst("dying")
			got := old.do(old.request(http.MethodPost, dogsPath, body()))
			if got.code != http.StatusBadGateway || got.header.Get("Retry-After") != "" || good.handled.Load() != 0 || dying.handled.Load() != 1 {
				t.Errorf("a write that arrived: got %v, and %d repeats; want 502 with no Retry-After, and none", got, good.handled.Load()+dying.handled.Load()-1)
			}
			old.tryFirst("dying")
			if got := decode[echo](t, old.get(dogsPath)); got.Replica != "good" {
				t.Errorf("a read was answered by %s", got.Replica)
			}

			dying.handler.Store(nil)
			old.tryFirst("dead")
			before := dials.Load()
			if got := decode[echo](t, old.do(old.request(http.MethodPost, dogsPath, body()))); got.Body != "woof" || dials.Load() != before+1 {
				t.Errorf("got the body %q after %d failed dials, want woof after one", got.Body, dials.Load()-before)
			}
		})
	}
}

func TestReplicaThatFailedIsTriedLast(t *testing.T) {
	failed, healthy := &replica{name: "failed"}, &replica{name: "healthy"}
	failed.markFailed()
	r := routes{live: []*replica{failed, healthy}}
	for range 20 {
		if got := r.candidates(func(resourceSet) bool { return true }); len(got) != 2 || got[0] != healthy {
			t.Fatalf("got %d candidates, with %s first", len(got), got[0].name)
		}
	}
}

func TestRequestMakesOneHopAtMost(t *testing.T) {
	c := newCluster(t)
	newer := c.start("new", dogs)
	downgraded := c.start("downgraded", cats)
	stale := downgraded.self.DeepCopy()
	stale.Spec.APIs = newer.self.Spec.APIs
	c.publish(stale, true)
	old := c.serve("old", cats)
	routes, err := old.routesFor(t.Context(), nil)
	must(t, err)
	old.routes.Store(routes)

	old.tryFirst("downgraded")
	got := decode[echo](t, old.do(old.request(http.MethodPost, dogsPath, strings.NewReader("woof"))))
	if got.Body != "woof" || got.ForwardedFor != "127.0.0.1" || count(t, old.metrics.errors, reasonRefused) != 1 {
		t.Errorf("got %+v, want the whole body after one refusal and one hop", got)
	}
	newer.stop()
	// An open connection outlasts the listener by a moment.
	old.await(dogsPath, http.StatusServiceUnavailable)
	wantRetryLater(t, old.get(dogsPath), "only other replicas serve dogs in g/v1")
}

func TestWatchStreamsAndEndsCleanlyWithItsReplica(t *testing.T) {
	c := newCluster(t)
	events := make(chan string)
	c.start("new", dogs).handle(func(w http.ResponseWriter, _ *http.Request) {
		w.(http.Flusher).Flush()
		for event := range events {
			_, _ = io.WriteString(w, event)
			w.(http.Flusher).Flush()
		}
		panic(http.ErrAbortHandler)
	})
	old := c.start("old", cats)
	response, err := old.httpClient().Do(old.request("", dogsPath+"?watch=true", nil))
	must(t, err)
	defer func() { _ = response.Body.Close() }()
	stream := bufio.NewReader(response.Body)
	for _, event := range []string{"one\n", "two\n"} {
		events <- event
		if got, err := stream.ReadString('\n'); got != event {
			t.Fatalf("got %q, %v; want %q", got, err, event)
		}
	}
	close(events)
	if rest, err := io.ReadAll(stream); len(rest) > 0 || err != nil {
		t.Errorf("the watch ended with %q, %v", rest, err)
	}
}

func TestUpgradedConnectionsCarryBothWays(t *testing.T) {
	c := newCluster(t)
	c.start("new", dogs).handle(func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer func() { _ = conn.Close() }()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n")
		line, _ := buffered.ReadString('\n')
		_, _ = io.WriteString(conn, "re: "+line)
	})
	old := c.start("old", cats)
	response, err := old.httpClient().Do(old.request(http.MethodPost, dogsPath+"/rex/exec", nil, "Connection", "Upgrade", "Upgrade", "SPDY/3.1"))
	must(t, err)
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusSwitchingProtocols {
		t.Fatalf("got %s", response.Status)
	}
	_, err = io.WriteString(response.Body.(io.Writer), "sit\n")
	must(t, err)
	if got, err := bufio.NewReader(response.Body).ReadString('\n'); got != "re: sit\n" {
		t.Errorf("got %q, %v", got, err)
	}
}
