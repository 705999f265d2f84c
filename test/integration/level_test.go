package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// test/e2e/skew has the gate's refusals, which need a replica of the first release.

const levelKey = "/peer-apiserver/api-level"

func trusting(spec *v1alpha1.LBBindingSpec) {
	spec.OnLivenessLoss, spec.HealthCheck = v1alpha1.LivenessLossTrustHealthCheck, &v1alpha1.Probe{}
}

// wantStoredLevel returns the revision at which the level was written. want is empty for none.
func (s *testNamespace) wantStoredLevel(want string) (revision int64) {
	s.Helper()
	response, err := s.server.etcd(s.T).Get(s.Context(), levelKey)
	must(s.T, err)
	var got string
	for _, kv := range response.Kvs {
		got, revision = string(kv.Value), kv.ModRevision
	}
	if got != want {
		s.Fatalf("the stored level is %q, want %q", got, want)
	}
	return revision
}

func TestTheStorageRecordsTheFirstUseOfAFeature(t *testing.T) {
	t.Parallel()
	s := newServer(t, nil).newNamespace(t)
	s.addBinding("plain")
	binding := newBinding("trusting")
	trusting(&binding.Spec)
	_, err := s.bindings().Create(t.Context(), binding, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	must(t, err)
	binding.Spec.Ports = nil
	_, err = s.bindings().Create(t.Context(), binding, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsInvalid, "spec.ports")
	s.wantStoredLevel("")

	s.addBinding("trusting", trusting)
	first := s.wantStoredLevel("2")
	s.addBinding("second", trusting)
	if again := s.wantStoredLevel("2"); again != first {
		t.Errorf("the level was written at revision %d, and again at %d", first, again)
	}

	file := filepath.Join(t.TempDir(), "backup.tgz")
	_, err = run(t, "backup", file, "--data-dir", s.server.dir)
	must(t, err)
	must(t, s.server.stop())
	s.server.dir = t.TempDir()
	_, err = run(t, "restore", file, "--data-dir", s.server.dir)
	must(t, err)
	must(t, s.server.start())
	s.wantStoredLevel("2")
	// The backup has a held lease for the server's former port, at this level.
	s.addBinding("third", trusting)
}

func TestAServerRefusesStorageOfAHigherLevel(t *testing.T) {
	t.Parallel()
	s := &testServer{dir: t.TempDir(), cloud: newFakeCloud()}
	must(t, s.start())
	t.Cleanup(func() { _ = s.stop() })
	higher := fmt.Sprint(apilevel.Current + 1)
	_, err := s.etcd(t).Put(t.Context(), levelKey, higher)
	must(t, err)
	eventually(t, func() error {
		if _, err := s.client.Discovery().ServerVersion(); err == nil {
			return fmt.Errorf("the server still runs on level %s", higher)
		}
		return nil
	})
	wantError(t, s.stop(), nil, "API level "+higher, "run the newer release")
	wantError(t, s.start(), nil, "API level "+higher, levelKey)
}

func TestOnlyAReplicaSetsItsLevel(t *testing.T) {
	t.Parallel()
	system := &testNamespace{T: t, server: newServer(t, nil), name: "peer-system"}
	host := system.server.config.Host
	name := "peer-apiserver-127-0-0-1-" + host[strings.LastIndex(host, ":")+1:]
	marked := func() error {
		peer, err := system.peers().Get(t.Context(), name, metav1.GetOptions{})
		if err != nil || peer.Status.Lease == nil {
			return fmt.Errorf("no lease yet: %w", err)
		}
		if got, want := peer.Annotations[apilevel.Annotation], fmt.Sprint(apilevel.Current, "/", peer.Status.Lease.Holder); got != want {
			t.Fatalf("the annotation is %q, want %q", got, want)
		}
		return nil
	}
	eventually(t, marked)
	for _, value := range []string{`"9/x"`, "null"} {
		patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%s}}}`, apilevel.Annotation, value)
		_, err := system.peers().Patch(t.Context(), name, types.MergePatchType, patch, metav1.PatchOptions{})
		wantError(t, err, apierrors.IsForbidden, apilevel.Annotation)
	}
	system.patchPeer(name, `{"metadata":{"annotations":{"rack":"4"}}}`)
	must(t, marked())

	must(t, system.peers().Delete(t.Context(), name, metav1.DeleteOptions{}))
	system.addBinding("unregistered", trusting)
	eventually(t, marked)
}
