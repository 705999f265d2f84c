package integration

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/command"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

func run(t *testing.T, args ...string) (string, error) {
	t.Helper()
	buildMu.Lock()
	defer buildMu.Unlock()
	var out bytes.Buffer
	root := command.New()
	root.SetArgs(args)
	root.SetOut(&out)
	err := root.ExecuteContext(t.Context())
	return out.String(), err
}

func (s *testServer) issue(t *testing.T, args ...string) clientset.Interface {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	_, err := run(t, append([]string{"issue", "--data-dir", s.dir, "--output", path}, args...)...)
	must(t, err)
	_, client, err := clientFor(path)
	must(t, err)
	return client
}

func TestAnonymousCallersGetOnlyHealthChecks(t *testing.T) {
	t.Parallel()
	client := clientset.NewForConfigOrDie(rest.AnonymousClientConfig(shared.config)).Discovery().RESTClient()
	for _, path := range []string{"/healthz", "/livez", "/readyz", "/readyz/etcd"} {
		must(t, client.Get().AbsPath(path).Do(t.Context()).Error())
	}
	for _, path := range []string{"/apis", "/metrics", "/debug/pprof/", "/openapi/v2", "/version", "/apis/peering.peer-apiserver.io/v1alpha1/peerendpoints"} {
		wantError(t, client.Get().AbsPath(path).Do(t.Context()).Error(), apierrors.IsForbidden)
	}
}

func TestCertificatesGrantOnlyTheirOwnRole(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addPeer("other", leased(60))
	_, err := shared.issue(t, "admin", "ops").PeeringV1alpha1().PeerEndpoints(s.name).Get(t.Context(), "other", metav1.GetOptions{})
	must(t, err)

	own := shared.issue(t, "peer", "a", "--namespace", s.name, "--labels", "app=web", "--address", "127.0.0.1").PeeringV1alpha1()
	peers, peer := own.PeerEndpoints(s.name), newPeer("a")
	leased(60)(&peer.Spec)
	_, err = peers.Create(t.Context(), peer, metav1.CreateOptions{})
	must(t, err)
	beat := &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "x"}}
	_, err = peers.CreateLease(t.Context(), "a", beat, metav1.CreateOptions{})
	must(t, err)

	patch := func(patch string, subresources ...string) error {
		_, err := peers.Patch(t.Context(), "a", types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresources...)
		return err
	}
	must(t, patch(`{"spec":{"version":"2"}}`))
	failure := func(_ any, err error) error { return err }
	for what, err := range map[string]error{
		"renew another":   failure(peers.CreateLease(t.Context(), "other", beat, metav1.CreateOptions{})),
		"read another":    failure(peers.Get(t.Context(), "other", metav1.GetOptions{})),
		"list":            failure(peers.List(t.Context(), metav1.ListOptions{})),
		"create another":  failure(peers.Create(t.Context(), newPeer("b"), metav1.CreateOptions{})),
		"other namespace": failure(own.PeerEndpoints("default").Create(t.Context(), newPeer("a"), metav1.CreateOptions{})),
		"bind":            failure(own.LBBindings(s.name).Create(t.Context(), newBinding("a"), metav1.CreateOptions{})),
		"relabel":         patch(`{"metadata":{"labels":{"app":"db"}}}`),
		"drain":           patch(`{"spec":{"drain":true}}`),
		"move":            patch(`{"spec":{"addresses":["127.0.0.2"]}}`),
		"write status":    patch(`{"status":{"instance":{"gone":true}}}`, "status"),
	} {
		if !apierrors.IsForbidden(err) {
			t.Errorf("%s: got %v, want it forbidden", what, err)
		}
	}

	// The server also issues the replicas' certificates, but from another CA, so they grant no API access.
	config := rest.AnonymousClientConfig(shared.config)
	config.CertFile = filepath.Join(shared.dir, "run", "replica.pem")
	config.KeyFile = config.CertFile
	_, err = clientset.NewForConfigOrDie(config).PeeringV1alpha1().PeerEndpoints(s.name).List(t.Context(), metav1.ListOptions{})
	wantError(t, err, func(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) })
}

func TestIssueExplainsMistakes(t *testing.T) {
	t.Parallel()
	_, err := run(t, "issue", "peer", "Bad_Name", "--data-dir", shared.dir, "--labels", "app", "--address", "db1")
	wantError(t, err, nil, "Bad_Name", "--labels", "--address")
	_, err = run(t, "issue", "admin", "me", "--data-dir", t.TempDir())
	wantError(t, err, nil, "no certificate authorities")
	_, err = run(t, "issue", "admin", "me", "--data-dir", shared.dir, "--server", "db1:8443")
	wantError(t, err, nil, "--server", "https://")
}

func TestNoCommandMakesADirectoryCalledDash(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, args := range [][]string{
		{"issue", "balancer", "lb", "--data-dir", shared.dir, "-o", "-"},
		{"issue", "balancer", "lb", "--data-dir", shared.dir, "-o", ""},
		{"issue", "admin", "me", "--data-dir", "-"},
		{"backup", "backup.tgz", "--data-dir", "-"},
		{"restore", os.DevNull, "--data-dir", "-"},
	} {
		_, err := run(t, args...)
		wantError(t, err, nil, "must name a directory")
	}
	if made, err := os.ReadDir("."); err != nil || len(made) > 0 {
		t.Errorf("they made %v, %v", made, err)
	}
}

// The named pipe stands in for special files such as /dev/stdout, which must be written to and not replaced.
func TestOutputGoesIntoAPipe(t *testing.T) {
	t.Parallel()
	for start, args := range map[string][]string{"apiVersion": {"issue", "admin", "me", "--output"}, "\x1f\x8b": {"backup"}} {
		pipe := filepath.Join(t.TempDir(), "pipe")
		must(t, syscall.Mkfifo(pipe, 0o600))
		received := make(chan []byte, 1)
		go func() {
			content, _ := os.ReadFile(pipe)
			received <- content
		}()
		_, err := run(t, append(args, pipe, "--data-dir", shared.dir)...)
		must(t, err)
		if info, err := os.Lstat(pipe); err != nil || info.Mode().IsRegular() {
			t.Fatalf("%s replaced the pipe: %v", args[0], err)
		}
		if content := <-received; !bytes.HasPrefix(content, []byte(start)) {
			t.Errorf("%s wrote %.20q", args[0], content)
		}
	}
}

func TestRestoreIsAllOrNothing(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addPeer("a")
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
	before := s.binding("web")
	file := filepath.Join(t.TempDir(), "backup.tgz")
	_, err := run(t, "backup", file, "--data-dir", s.server.dir)
	must(t, err)
	s.addPeer("later")
	_, err = run(t, "restore", file, "--data-dir", s.server.dir)
	wantError(t, err, nil, "stop the server")
	must(t, s.server.stop())

	// A stopped server can be backed up too, and a damaged backup changes nothing.
	data, err := run(t, "backup", "-", "--data-dir", s.server.dir)
	must(t, err)
	for _, damaged := range []string{"", "not a backup", data[:len(data)/2], data[:len(data)-4] + "0000"} {
		bad := filepath.Join(t.TempDir(), "bad")
		must(t, os.WriteFile(bad, []byte(damaged), 0o600))
		_, err = run(t, "restore", bad, "--data-dir", s.server.dir)
		wantError(t, err, nil, "not a usable backup")
	}

	out, err := run(t, "restore", file, "--data-dir", s.server.dir)
	must(t, err)
	aside, _ := filepath.Glob(filepath.Join(s.server.dir, "before-restore-*"))
	if len(aside) != 1 || !strings.Contains(out, aside[0]) {
		t.Fatalf("kept %v, and said %q", aside, out)
	}
	_, err = os.Stat(datadir.Etcd(aside[0]))
	must(t, err)
	must(t, s.server.start())
	must(t, s.peerGone("later")())
	eventually(t, s.sendsTo("web", "a"))
	if after := s.binding("web"); after.UID != before.UID || after.Status.LoadBalancerID != before.Status.LoadBalancerID {
		t.Errorf("restored %+v, want %+v", after, before)
	}
}
