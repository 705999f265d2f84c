package bootstrap

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const webPort = 7480

var (
	hosts     atomic.Uint32
	hostBlock = byte(2 + rand.N(250))
	serverRef = provider.Ref{ID: "5f0c9b1e-7c55-5d0a-9d3e-0a4f6b1c2d3e", Namespace: "default", Name: "web"}
)

// host is a Plane over the built-in proxy. It has a loopback address to itself, so its ports are free.
type host struct {
	*Plane
	t       *testing.T
	address netip.Addr
	dir     string
	// backends has the ports of a and b, which answer each line with their name.
	backends map[string]int

	providerMode v1alpha1.AnnounceMode
	announced    map[netip.Addr]v1alpha1.AnnounceMode
}

func startHost(t *testing.T) *host {
	t.Parallel()
	h := &host{t: t, address: netip.AddrFrom4([4]byte{127, hostBlock, 1, byte(hosts.Add(1))}), dir: t.TempDir(), providerMode: v1alpha1.AnnounceLayer2}
	h.backends = map[string]int{"a": startBackend(t, "a"), "b": startBackend(t, "b")}
	h.restart()
	t.Cleanup(func() { _ = h.Close() })
	return h
}

func startBackend(t *testing.T, name string) (port int) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					_, _ = io.WriteString(conn, name)
				}
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func (h *host) restart() {
	if h.Plane != nil {
		must(h.t, h.Close())
	}
	files := &statefile.Tracker{}
	engine, err := proxy.New(proxy.Config{
		AllowedAddresses: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")},
		Store:            &hostlb.Store{Dir: filepath.Join(h.dir, "proxy"), Files: files, Validate: func(*provider.Balancer) error { return nil }},
	})
	must(h.t, err)
	h.Plane, err = Open(h.t.Context(), engine, h.dir, files)
	must(h.t, err)
	h.announced = nil
	h.AnnounceWith(h.t.Context(), Announcer{
		ProviderMode:    func() v1alpha1.AnnounceMode { return h.providerMode },
		SetBootstrapped: func(addresses map[netip.Addr]v1alpha1.AnnounceMode) { h.announced = addresses },
	})
}

// entry returns a binding from a port to a backend, and a peer for that.
func (h *host) entry(name string, port int, backend string) string {
	return documents(
		object("LBBinding", "name: "+name, fmt.Sprintf("addresses: [%s], peerSelector: {matchLabels: {app: %s}}, ports: [{port: %d}]", h.address, name, port)),
		object("PeerEndpoint", fmt.Sprintf("name: %s-%s, labels: {app: %[1]s}", name, backend), fmt.Sprintf("addresses: [127.0.0.1], ports: [{port: %d}]", h.backends[backend])),
	)
}

func (h *host) bootstrap(entries ...string) {
	h.t.Helper()
	must(h.t, h.apply(h.t.Context(), mustParse(h.t, documents(entries...))))
}

// request is what a server sends for the binding web.
func (h *host) request(backend string) provider.Request {
	request := provider.Request{Balancer: mustParse(h.t, h.entry("web", webPort, backend)).Balancers[0]}
	request.Ref = serverRef
	return request
}

func (h *host) ensure(request provider.Request) {
	h.t.Helper()
	_, err := h.Ensure(h.t.Context(), request)
	must(h.t, err)
}

func (h *host) at(port int) string { return netip.AddrPortFrom(h.address, uint16(port)).String() }

func ask(conn net.Conn) string {
	_ = conn.SetDeadline(time.Now().Add(30 * time.Second))
	_, _ = io.WriteString(conn, "\n")
	answer := make([]byte, 1)
	n, _ := conn.Read(answer)
	return string(answer[:n])
}

// leadsTo returns the backend that answers at a port, or "".
func (h *host) leadsTo(port int) string {
	conn, err := net.Dial("tcp", h.at(port))
	if err != nil {
		return ""
	}
	defer conn.Close()
	return ask(conn)
}

// expect checks the backends of webPort and the ports after it.
func (h *host) expect(backends ...string) {
	h.t.Helper()
	for i, want := range backends {
		if got := h.leadsTo(webPort + i); got != want {
			h.t.Errorf("port %d leads to %q, want %q", webPort+i, got, want)
		}
	}
}

func (h *host) expectListed(want ...provider.Ref) {
	h.t.Helper()
	if got, err := h.List(h.t.Context()); err != nil || !slices.Equal(got, want) {
		h.t.Errorf("List = %v, %v; want %v", got, err, want)
	}
}

func (h *host) expectAnnounced(want v1alpha1.AnnounceMode) {
	h.t.Helper()
	if h.announced[h.address] != want {
		h.t.Errorf("the announcer has %v, want the mode %q", h.announced, want)
	}
}

func localRef(name string) provider.Ref {
	return provider.Ref{ID: localID("default", name), Namespace: "default", Name: name}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), 5*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) { return done(), nil }) != nil {
		t.Fatal("timed out waiting for " + what)
	}
}

func TestAdoptionKeepsConnectionsAndShowsOnlyTheServersID(t *testing.T) {
	h, ctx := startHost(t), t.Context()
	h.bootstrap(h.entry("web", webPort, "a"))
	h.expectListed(localRef("web"))
	h.expectAnnounced(v1alpha1.AnnounceLayer2)
	conn, err := net.Dial("tcp", h.at(webPort))
	must(t, err)
	defer conn.Close()
	ask(conn)

	if _, err := h.Get(ctx, provider.Balancer{Ref: provider.Ref{ID: serverRef.ID, Namespace: "other", Name: "web"}}); !errors.Is(err, provider.ErrNotFound) {
		t.Errorf("Get from another namespace: %v", err)
	}
	request := h.request("a")
	_, err = h.Get(ctx, request.Balancer)
	must(t, err)
	h.expectListed(localRef("web"))

	// The server's peers are not Ready yet.
	request.Backends, request.PreserveBackends = nil, true
	h.ensure(request)
	h.ensure(h.request("a"))
	if got := ask(conn); got != "a" {
		t.Errorf("the open connection got %q", got)
	}
	h.expectListed(serverRef)
	h.expectAnnounced("")
	if names, err := h.Connected(ctx, serverRef); err != nil || !slices.Equal(names, []string{"web-a"}) {
		t.Errorf("Connected = %v, %v", names, err)
	}
	if servers, err := h.Observe(ctx, serverRef.ID); err != nil || len(servers) != 1 || servers[0].Open != 1 {
		t.Errorf("Observe = %v, %v", servers, err)
	}
	if reports, err := h.ReportBackends(ctx, serverRef); err != nil || len(reports[0].Backends) != 1 {
		t.Errorf("ReportBackends = %v, %v", reports, err)
	}
	if diff := cmp.Diff(&request.Spec, h.Spec(serverRef.ID), compareAddresses); diff != "" {
		t.Error(diff)
	}

	// Watch tells of every balancer while there is a damaged file.
	must(t, os.WriteFile(filepath.Join(h.dir, "x.damaged-1"), nil, 0o600))
	must(t, h.files.FindDamaged(h.dir))
	for name, watch := range map[string]func(context.Context, func(provider.Ref)){"Watch": h.Watch, "WatchBackends": h.WatchBackends} {
		var got provider.Ref
		ctx, stop := context.WithTimeout(ctx, 30*time.Second)
		if watch(ctx, func(ref provider.Ref) { got = ref; stop() }); got != serverRef {
			t.Errorf("%s told of %v", name, got)
		}
		stop()
	}
}

func TestAnAdoptedEntryIsIgnoredForGood(t *testing.T) {
	h := startHost(t)
	web, other := h.entry("web", webPort, "a"), h.entry("other", webPort+1, "a")
	h.bootstrap(web)
	h.ensure(h.request("b"))
	for _, file := range []string{web, other, web} {
		h.restart()
		h.bootstrap(file)
		h.expect("b")
	}
	h.expectListed(serverRef)

	must(t, h.Delete(t.Context(), provider.Balancer{Ref: serverRef}))
	h.restart()
	h.bootstrap(web)
	h.expect("")
	h.expectListed()
	h.expectAnnounced("")

	h.ensure(h.request("b"))
	h.expect("b")
	h.expectListed(serverRef)
}

func TestAnAdoptionThatLosesTheAddressChangesNothing(t *testing.T) {
	for want, change := range map[string]func(*host, *provider.Spec){
		"the binding's spec.addresses": func(h *host, spec *provider.Spec) {
			spec.Addresses = []netip.Addr{h.address.Next()}
			spec.Floating = spec.Addresses
		},
		"in no pool":        func(_ *host, spec *provider.Spec) { spec.Floating = nil },
		"announces nothing": func(h *host, _ *provider.Spec) { h.providerMode = "" },
		"make them agree":   func(h *host, _ *provider.Spec) { h.providerMode = v1alpha1.AnnounceRouted },
		"carries only TCP":  func(_ *host, spec *provider.Spec) { spec.Listeners[0].Protocol = v1alpha1.ProtocolSCTP },
	} {
		t.Run(want, func(t *testing.T) {
			h := startHost(t)
			h.bootstrap(h.entry("web", webPort, "a"))
			request := h.request("b")
			change(h, &request.Spec)
			_, err := h.Ensure(t.Context(), request)
			if _, refused := errors.AsType[*provider.RefusedError](err); !refused || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
			// The server would send its backends with any spec that the host claims to have accepted.
			if spec := h.Spec(serverRef.ID); spec != nil {
				t.Errorf("the binding has the spec %+v", spec)
			}
			must(t, h.Delete(t.Context(), request.Balancer))
			h.expect("a")
			h.expectListed(localRef("web"))
			h.expectAnnounced(v1alpha1.AnnounceLayer2)
		})
	}
}

func TestEntriesAreAddedChangedAndRemovedAcrossARestart(t *testing.T) {
	h := startHost(t)
	h.bootstrap(h.entry("web", webPort, "a"), h.entry("gone", webPort+1, "a"), h.entry("old", webPort+2, "a"),
		object("LBProvider", "name: edge", "addresses: [192.0.2.100], announce: Routed"))
	h.restart()
	h.expect("a", "a", "a")
	h.expectAnnounced(v1alpha1.AnnounceRouted)

	h.bootstrap(h.entry("web", webPort, "b"), h.entry("new", webPort+2, "b"))
	h.expect("b", "", "b")
	h.expectAnnounced(v1alpha1.AnnounceLayer2)
}

func TestABindingThatCameFirstKeepsItsBalancer(t *testing.T) {
	h := startHost(t)
	h.ensure(h.request("b"))
	h.bootstrap(h.entry("web", webPort+1, "a"))
	h.expect("b", "")
	h.expectListed(serverRef)
}

func TestABindingReplacesAnEntryThatCouldNotListen(t *testing.T) {
	h := startHost(t)
	squatter, err := net.Listen("tcp", h.at(webPort+1))
	must(t, err)
	web := h.entry("web", webPort+1, "a")
	if err := h.apply(t.Context(), mustParse(t, web)); err == nil || !strings.Contains(err.Error(), "default/web: "+h.at(webPort+1)+" is already in use") {
		t.Errorf("got %v", err)
	}
	h.ensure(h.request("b"))
	must(t, h.Delete(t.Context(), provider.Balancer{Ref: serverRef}))
	must(t, squatter.Close())
	h.bootstrap(web)
	h.expectListed()
}

func TestADamagedLedgerCostsNoBalancer(t *testing.T) {
	h := startHost(t)
	h.bootstrap(h.entry("web", webPort, "a"))
	h.ensure(h.request("b"))
	must(t, os.WriteFile(filepath.Join(h.dir, ledgerFile), []byte("{"), 0o600))
	h.restart()
	h.bootstrap(h.entry("other", webPort+1, "a"))
	h.expect("b", "a")

	h.ensure(h.request("a"))
	h.expect("a", "a")
	h.expectListed(serverRef, localRef("other"))
}

func TestFollowWaitsForAPortAndAppliesEdits(t *testing.T) {
	h := startHost(t)
	squatter, err := net.Listen("tcp", h.at(webPort+1))
	must(t, err)
	path := filepath.Join(t.TempDir(), "f.yaml")
	must(t, os.WriteFile(path, []byte(documents(h.entry("web", webPort, "a"), h.entry("late", webPort+1, "a"))), 0o600))
	ctx, stop := context.WithCancel(t.Context())
	var following sync.WaitGroup
	following.Go(func() { h.Follow(ctx, path, 5*time.Millisecond) })
	defer following.Wait()
	defer stop()

	eventually(t, "the first entry", func() bool { return h.leadsTo(webPort) == "a" })
	must(t, squatter.Close())
	eventually(t, "the second entry", func() bool { return h.leadsTo(webPort+1) == "a" })
	must(t, os.WriteFile(path, []byte(h.entry("web", webPort, "b")), 0o600))
	eventually(t, "the edit", func() bool { return h.leadsTo(webPort) == "b" })
	h.expect("b", "")
}

func TestAnEditCountsOnceItHasSettled(t *testing.T) {
	const missing = "missing"
	longer := documents(webFile, strings.NewReplacer("name: web", "name: www", "port: 80", "port: 81").Replace(webBinding))
	file := &editedFile{path: filepath.Join(t.TempDir(), "f.yaml")}
	for i, step := range []struct {
		content   string
		balancers int
		fails     bool
	}{
		{content: longer, balancers: 2},
		{content: longer},
		// The same content is being written again.
		{content: webFile},
		{content: longer},
		{content: longer},
		{content: missing},
		{content: missing, fails: true},
		{content: missing},
		{content: "{"},
		{content: "{", fails: true},
		{content: webFile},
		{content: webFile, balancers: 1},
	} {
		must(t, os.WriteFile(file.path, []byte(step.content), 0o600))
		if step.content == missing {
			must(t, os.Remove(file.path))
		}
		m, err := file.poll()
		if (err != nil) != step.fails || (m != nil) != (step.balancers > 0) || m != nil && len(m.Balancers) != step.balancers {
			t.Errorf("step %d: got %+v, %v", i, m, err)
		}
	}
}
