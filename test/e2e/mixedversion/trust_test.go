//go:build e2e

package mixedversion

import (
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMixedVersionNeverDialsALookAlike(t *testing.T) {
	t.Parallel()
	port, dials := framework.FreePort(), new(atomic.Int32)
	listener, err := net.Listen("tcp", framework.HostPort(framework.Loopback, port))
	framework.Must(t, err)
	defer func() { _ = listener.Close() }()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			dials.Add(1)
			_ = conn.Close()
		}
	}()

	// These replicas use certificates from an operator. Those in this package's other tests issue their own.
	ca := framework.NewCA(t, "replicas")
	flags := func(more ...string) []string {
		pair := ca.Issue(t, "replica", nil)
		return append(more, "--peer-ca-file="+ca.File, "--proxy-client-cert-file="+pair.CertFile, "--proxy-client-key-file="+pair.KeyFile)
	}
	old := framework.StartServer(t, framework.ServerOptions{Etcd: framework.StartEtcd(t), Flags: flags(withoutBindings)})
	awaitRegistered(t, old)
	peers := old.Peering.PeerEndpoints("peer-system")
	wantForbidden := func(_ *v1alpha1.PeerEndpoint, err error) {
		t.Helper()
		if !apierrors.IsForbidden(err) {
			t.Errorf("got %v, want Forbidden", err)
		}
	}
	patch := func(name, patch string) (*v1alpha1.PeerEndpoint, error) {
		return peers.Patch(t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	}

	// The look-alike has the name that the next replica will use for its PeerEndpoint.
	newPort := framework.FreePort()
	lookAlike := &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Name: replicaPeerName(framework.Loopback, newPort), Labels: map[string]string{v1alpha1.LabelRole: v1alpha1.RolePeerAPIServer}},
		Spec: v1alpha1.PeerEndpointSpec{
			Addresses: []string{framework.Loopback},
			Ports:     []v1alpha1.PeerPort{{Name: "https", Port: int32(port)}},
			APIs:      []v1alpha1.PeerAPI{{Group: v1alpha1.GroupName, Version: "v1alpha1", Resources: []string{"lbbindings"}}},
		},
	}
	wantForbidden(peers.Create(t.Context(), lookAlike, metav1.CreateOptions{}))
	lookAlike.Labels = nil
	_, err = peers.Create(t.Context(), lookAlike, metav1.CreateOptions{})
	framework.Must(t, err)
	wantForbidden(patch(lookAlike.Name, fmt.Sprintf(`{"metadata": {"labels": {%q: %q}}}`, v1alpha1.LabelRole, v1alpha1.RolePeerAPIServer)))
	framework.Must(t, get(t, old.Client, bindingsPath).is(http.StatusNotFound))

	newer := framework.StartServer(t, framework.ServerOptions{Join: old, Port: newPort, Flags: flags()})
	awaitRegistered(t, newer)
	wantForbidden(patch(lookAlike.Name, fmt.Sprintf(`{"spec": {"ports": [{"name": "https", "port": %d}]}}`, port)))
	awaitStatus(t, old.Client, bindingsPath, http.StatusOK)
	if got := dials.Load(); got != 0 {
		t.Errorf("the look-alike was dialled %d times", got)
	}
}

func TestMixedVersionOutlastsItsCertificates(t *testing.T) {
	t.Parallel()
	const lifetime = 6 * time.Second
	flag := fmt.Sprint("--certificate-lifetime=", lifetime)
	old := framework.StartServer(t, framework.ServerOptions{Etcd: framework.StartEtcd(t), Flags: []string{flag, withoutBindings}})
	framework.StartServer(t, framework.ServerOptions{Join: old, Flags: []string{flag}})
	awaitStatus(t, old.Client, bindingsPath, http.StatusOK)
	framework.Consistently(t, lifetime+time.Second, "rerouting", func() error {
		_, err := old.Raw(t.Context(), bindingsPath)
		return err
	})
}

func TestMixedVersionFlagErrors(t *testing.T) {
	t.Parallel()
	for flag, want := range map[string]string{
		"--peer-ca-file=ca.crt":      "--proxy-client-cert-file and --proxy-client-key-file must be given with --peer-ca-file",
		"--proxy-client-key-file=ca": "--peer-ca-file and --proxy-client-cert-file must be given",
		"--runtime-config=peering.peer-apiserver.io/v1alpha1/peerendpoints=false": "cannot turn peerendpoints off",
	} {
		_, err := framework.Run(framework.Command{
			Path: framework.Binary(t, "peer-apiserver"),
			Args: []string{"--standalone", "--data-dir=" + framework.TempDir(t), flag},
		}, "")
		wantText(t, fmt.Sprint(err), want)
	}
}
