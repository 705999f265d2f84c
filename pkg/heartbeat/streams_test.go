package heartbeat_test

import (
	"context"
	"net"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// relay forwards TCP connections to the server, and can silence or cut them.
type relay struct {
	url      string
	silent   atomic.Bool
	accepted atomic.Int32
	open     atomic.Int32

	mu    sync.Mutex
	conns []net.Conn
}

func startRelay(f *fixture) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	f.must(nil, err)
	r := &relay{url: "https://" + listener.Addr().String()}
	f.Cleanup(func() { _ = listener.Close(); r.cut() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			r.accepted.Add(1)
			server, err := net.Dial("tcp", strings.TrimPrefix(adminConfig.Host, "https://"))
			if err != nil {
				_ = client.Close()
				continue
			}
			r.mu.Lock()
			r.conns = append(r.conns, client)
			r.mu.Unlock()
			r.open.Add(1)
			go func() { r.forward(client, server); r.open.Add(-1) }()
			go r.forward(server, client)
		}
	}()
	return r
}

func (r *relay) forward(from, to net.Conn) {
	defer to.Close()
	buffer := make([]byte, 4096)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		if !r.silent.Load() {
			_, _ = to.Write(buffer[:n])
		}
	}
}

func (r *relay) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.conns {
		_ = conn.Close()
	}
}

// requestLog records the requests that got a response, such as "POST lease 201".
type requestLog struct {
	// stripUpgrade acts as a proxy that passes no WebSockets.
	stripUpgrade bool

	mu       sync.Mutex
	requests []string
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

func (l *requestLog) config() *rest.Config {
	config := rest.CopyConfig(adminConfig)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripFunc(func(request *http.Request) (*http.Response, error) {
			if l.stripUpgrade {
				request = request.Clone(request.Context())
				request.Header.Del("Upgrade")
				request.Header.Del("Connection")
			}
			response, err := next.RoundTrip(request)
			if err == nil {
				l.mu.Lock()
				defer l.mu.Unlock()
				l.requests = append(l.requests, request.Method+" "+path.Base(request.URL.Path)+" "+response.Status[:3])
			}
			return response, err
		})
	})
	return config
}

func (l *requestLog) all() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.requests)
}

func (l *requestLog) count(request string) int {
	return len(slices.DeleteFunc(l.all(), func(other string) bool { return other != request }))
}

func (l *requestLog) await(f *fixture, request string, count int) {
	f.Helper()
	if wait.PollUntilContextTimeout(f.Context(), 10*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
		return l.count(request) >= count, nil
	}) != nil {
		f.Fatalf("want %d of %q, got %q", count, request, l.all())
	}
}

const (
	plainHeartbeat = "POST lease 201"
	openedStream   = "GET stream 101"
)

func (f *fixture) useGeneratedClient(config *rest.Config) {
	f.config.Client = clientset.NewForConfigOrDie(config).PeeringV1alpha1().PeerEndpoints(f.config.Peer.Namespace)
}

func (f *fixture) useAgentsClient(config *rest.Config, relays ...*relay) {
	var servers []string
	for _, r := range relays {
		servers = append(servers, r.url)
	}
	client, err := failover.NewClient(config, servers, f.config.Peer.Namespace)
	f.must(nil, err)
	f.config.Client = client
}

// report sends a message, and waits until it is stored.
func (f *fixture) report(beat *heartbeat.Heartbeat, message string) {
	f.Helper()
	beat.SetNotReady(message)
	f.await(func(peer *v1alpha1.PeerEndpoint) bool {
		return peer.Status.Lease != nil && peer.Status.Lease.Message == message
	})
}

func TestTheGeneratedClientsStreamOutlastsItsTimeout(t *testing.T) {
	f, log := newFixture(t), &requestLog{}
	config := log.config()
	config.Timeout, f.config.Peer.Spec.Lease.DurationSeconds = 3*time.Second, 600
	f.useGeneratedClient(config)
	beat, stop, ended := f.run()
	log.await(f, openedStream, 1)
	f.report(beat, "before")
	before := log.all()
	time.Sleep(config.Timeout)
	f.report(beat, "after")
	stop()
	f.must(nil, ended())
	f.awaitReason(v1alpha1.ReasonReleased)
	if after := log.all(); len(after) != len(before) {
		t.Errorf("the requests %q grew to %q", before, after)
	}
}

func TestWhoKeepsToPlainHeartbeats(t *testing.T) {
	for name, change := range map[string]func(*fixture, *requestLog){
		"DisableStreams":             func(f *fixture, _ *requestLog) { f.config.DisableStreams = true },
		"a wrapped client":           func(f *fixture, _ *requestLog) { f.config.Client = struct{ heartbeat.Client }{f.config.Client} },
		"a proxy without WebSockets": func(_ *fixture, log *requestLog) { log.stripUpgrade = true },
	} {
		t.Run(name, func(t *testing.T) {
			f, log := newFixture(t), &requestLog{}
			f.useGeneratedClient(log.config())
			change(f, log)
			f.run()
			log.await(f, plainHeartbeat, 3)
			if tried := slices.ContainsFunc(log.all(), func(request string) bool { return strings.Contains(request, "stream") }); tried != log.stripUpgrade {
				t.Errorf("the requests were %q", log.all())
			}
		})
	}
}

func TestJoiningAndResumingEachTakeOneConnection(t *testing.T) {
	f, log := newFixture(t), &requestLog{}
	r := startRelay(f)
	f.config.Peer.Spec.Lease.DurationSeconds = 600
	f.useAgentsClient(log.config(), r)
	beat, _, _ := f.run()
	log.await(f, openedStream, 1)
	f.report(beat, "joined")
	r.cut()
	f.report(beat, "resumed")
	if want := []string{"PATCH a 201", plainHeartbeat, "GET a 200", openedStream, openedStream}; !slices.Equal(log.all(), want) || r.accepted.Load() != 2 {
		t.Errorf("%d connections carried %q", r.accepted.Load(), log.all())
	}
}

func TestAChangeGetsPastTwoSilentServers(t *testing.T) {
	for name, change := range map[string]func(*heartbeat.Config){
		"streams":          func(*heartbeat.Config) {},
		"DisableStreams":   func(c *heartbeat.Config) { c.DisableStreams = true },
		"a wrapped client": func(c *heartbeat.Config) { c.Client = struct{ heartbeat.Client }{c.Client} },
	} {
		t.Run(name, func(t *testing.T) {
			f, log := newFixture(t), &requestLog{}
			relays := []*relay{startRelay(f), startRelay(f), startRelay(f)}
			f.useAgentsClient(log.config(), relays...)
			change(&f.config)
			onlyThrough := func(working *relay) {
				for _, r := range relays {
					r.silent.Store(r != working)
				}
				working.cut() // its connections have lost bytes
			}
			onlyThrough(relays[0])
			beat, _, _ := f.run()
			for _, working := range relays {
				onlyThrough(working)
				f.report(beat, "through "+working.url)
			}
		})
	}
}

func TestTheOldStreamServesUntilANewTransportAnswers(t *testing.T) {
	f, log := newFixture(t), &requestLog{}
	old, next := []*relay{startRelay(f), startRelay(f), startRelay(f)}, startRelay(f)
	transport, err := failover.New(log.config(), []string{old[0].url, old[1].url, old[2].url})
	f.must(nil, err)
	f.config.Client, err = transport.Client(f.config.Peer.Namespace)
	f.must(nil, err)
	beat, _, _ := f.run()
	log.await(f, openedStream, 1)
	f.report(beat, "before")
	f.report(beat, "on the old stream")

	next.silent.Store(true)
	f.must(nil, transport.Replace(log.config(), []string{next.url}))
	f.report(beat, "while the new server is silent")
	f.await(func(*v1alpha1.PeerEndpoint) bool { return next.accepted.Load() > 0 })

	next.silent.Store(false)
	next.cut()
	f.await(func(*v1alpha1.PeerEndpoint) bool {
		return old[0].open.Load()+old[1].open.Load()+old[2].open.Load() == 0
	})
	f.report(beat, "after")
}
