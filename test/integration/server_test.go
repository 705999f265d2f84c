// Package integration tests the real server, with its embedded etcd, inside the test process.
package integration

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

const waitTimeout = 30 * time.Second

var (
	showLogs = flag.Bool("server-logs", false, "Show what the servers log.")
	// shared is the server for tests that neither restart nor configure one. Each test uses its own namespace.
	shared *testServer
	// buildMu serializes building servers and commands, because that sets global variables in
	// k8s.io/apiserver.
	buildMu sync.Mutex
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run at once than there are cores.
	_ = flag.Set("test.parallel", "8")
	flag.Parse()
	if !*showLogs {
		klog.SetOutput(io.Discard)
		klog.LogToStderr(false)
	}
	dir, err := os.MkdirTemp("", "integration")
	if err == nil {
		shared = &testServer{dir: dir, cloud: newFakeCloud()}
		err = shared.start()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	code := m.Run()
	if err := shared.stop(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	_ = os.RemoveAll(dir)
	os.Exit(code)
}

// testServer is a standalone server with two providers: "proxy", which is the default, and "fake", which is
// its fakeCloud.
type testServer struct {
	dir   string
	cloud *fakeCloud
	// tweak, if set, edits the options before each start.
	tweak func(*options.Options)

	config *rest.Config
	client clientset.Interface
	stop   func() error
}

func newServer(t *testing.T, tweak func(*options.Options)) *testServer {
	t.Helper()
	s := &testServer{dir: t.TempDir(), cloud: newFakeCloud(), tweak: tweak}
	must(t, s.start())
	t.Cleanup(func() { must(t, s.stop()) })
	return s
}

func (s *testServer) start() error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	buildMu.Lock()
	o := options.New()
	o.Standalone, o.DataDir, o.API.SecureServing.Listener = true, s.dir, listener
	o.ExtraProviders = map[string]*providerconfig.Provider{"fake": {Provider: s.cloud, CallTimeout: 2 * time.Second}}
	if s.tweak != nil {
		s.tweak(o)
	}
	var running *server.Server
	config, err := o.Complete()
	if err == nil {
		running, err = server.New(ctx, config)
	}
	buildMu.Unlock()
	if err != nil {
		cancel()
		_ = listener.Close()
		return err
	}
	stopped := make(chan error, 1)
	go func() { stopped <- running.Run(ctx) }()
	s.stop = sync.OnceValue(func() error {
		cancel()
		return <-stopped
	})

	readyCtx, stopWaiting := context.WithTimeout(ctx, waitTimeout)
	defer stopWaiting()
	if err := running.WaitReady(readyCtx); err != nil {
		return fmt.Errorf("the server did not get ready: %w", err)
	}
	s.config, s.client, err = clientFor(datadir.AdminKubeconfig(s.dir))
	return err
}

func (s *testServer) restart(t *testing.T) {
	t.Helper()
	must(t, s.stop())
	must(t, s.start())
}

func clientFor(kubeconfig string) (*rest.Config, clientset.Interface, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, nil, err
	}
	config.QPS = -1
	client, err := clientset.NewForConfig(config)
	return config, client, err
}

func (s *testServer) etcd(t *testing.T) *clientv3.Client {
	t.Helper()
	socket, err := filepath.EvalSymlinks(filepath.Join(s.dir, "run", "etcd.sock"))
	must(t, err)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{"unix://" + socket}, Logger: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

var namespaces atomic.Int64

// newNamespace returns a new namespace on this server, for one test.
func (s *testServer) newNamespace(t *testing.T) *testNamespace {
	return &testNamespace{T: t, server: s, name: fmt.Sprintf("test-%d", namespaces.Add(1))}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError fails the test unless there is an error that satisfies is (which may be nil) and contains all
// parts.
func wantError(t *testing.T, err error, is func(error) bool, parts ...string) {
	t.Helper()
	if err == nil || is != nil && !is(err) {
		t.Fatalf("got the error %v, want one with %q", err, parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("the error %q lacks %q", err, part)
		}
	}
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout); ; time.Sleep(20 * time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", waitTimeout, err)
		}
	}
}

func consistently(t *testing.T, period time.Duration, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(period); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		must(t, check())
	}
}
