//go:build e2e

package join_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// revocationLimit is the promise of docs/security.md.
const revocationLimit = 2 * time.Second

// copyKey returns a client of one replica that has a copy of a joined machine's key.
func copyKey(t *testing.T, m *framework.Machine, replica *framework.Server) *framework.Client {
	t.Helper()
	var state struct {
		Key   string
		Grant join.Grant
	}
	data, err := os.ReadFile(stateFile(m))
	framework.Must(t, err)
	framework.Must(t, json.Unmarshal(data, &state))
	return framework.NewClient(t, &rest.Config{Host: replica.URL(), WarningHandler: rest.NoWarnings{}, TLSClientConfig: rest.TLSClientConfig{
		ServerName: join.ServerName, CAFile: replica.PKI("serving-ca.crt"), CertData: []byte(state.Grant.Certificate), KeyData: []byte(state.Key),
	}})
}

func mergeInto(t *testing.T, client *framework.Client, name, patch string) error {
	_, err := client.Peering.PeerEndpoints(namespace).Patch(t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	return err
}

func readsVersion(ctx context.Context, client *framework.Client) error {
	return client.Peering.RESTClient().Get().AbsPath("/version").Do(ctx).Error()
}

// saysRevoked checks that an error is a 401 with the reason.
func saysRevoked(err error) error {
	if !apierrors.IsUnauthorized(err) || !strings.Contains(err.Error(), "was revoked at") {
		return fmt.Errorf("got %w, want a 401 that says that the certificate was revoked", err)
	}
	return nil
}

// pollUntilNil is Eventually for a goroutine, which must not end the test.
func pollUntilNil(ctx context.Context, check func() error) (last error) {
	_ = wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) {
		last = check()
		return last == nil, nil
	})
	return last
}

// revokeInTime runs "kubectl peering revoke". Each effect returns once it has happened, which must be
// within revocationLimit of the Revocation's creation.
func (s *site) revokeInTime(t *testing.T, role, name string, effects map[string]func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 10*revocationLimit)
	defer cancel()
	var waiting sync.WaitGroup
	var mu sync.Mutex
	times := map[string]time.Time{}
	for what, await := range effects {
		waiting.Go(func() {
			if err := await(ctx); err != nil {
				t.Errorf("%s: %v", what, err)
			}
			now := time.Now()
			mu.Lock()
			defer mu.Unlock()
			times[what] = now
		})
	}
	_, err := s.TryKubectl(t, "", "peering", "revoke", name, "--role", role)
	waiting.Wait()
	framework.Must(t, err)
	list, err := s.Peering.Revocations().List(t.Context(), metav1.ListOptions{FieldSelector: "spec.name=" + name})
	framework.Must(t, err)
	for what, at := range times {
		took := at.Sub(list.Items[0].Status.RevocationTime.Time)
		if t.Logf("%s: %v", what, took); took < 0 || took > revocationLimit {
			t.Errorf("%s came %v after the revocation", what, took)
		}
	}
}

// effectsOnCopies opens a stream with a copy of the machine's key at each replica, and holds its lease there.
func (s *site) effectsOnCopies(t *testing.T, m *framework.Machine) map[string]func(context.Context) error {
	t.Helper()
	record := s.recordOf(t, m)
	effects := map[string]func(context.Context) error{"the record is gone": func(ctx context.Context) error {
		return pollUntilNil(ctx, func() error {
			if _, err := s.Peering.PeerEndpoints(m.Namespace).Get(ctx, m.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
				return fmt.Errorf("getting it gives the error %w", err)
			}
			return nil
		})
	}}
	for _, replica := range s.Replicas {
		copied := copyKey(t, m, replica)
		stream, err := copied.OpenStream(t.Context(), m.Namespace, m.Name)
		framework.Must(t, err)
		t.Cleanup(stream.Close)
		_, err = stream.Heartbeat(t.Context(), v1alpha1.PeerLeaseSpec{Holder: record.Status.Lease.Holder})
		framework.Must(t, err)
		effects["the stream at "+replica.Name+" ends"] = func(ctx context.Context) error {
			// The deletion of the record can reach a replica first.
			if _, err := stream.Read(ctx); !apierrors.IsNotFound(err) {
				return saysRevoked(err)
			}
			return nil
		}
		effects[replica.Name+" refuses the key"] = func(ctx context.Context) error {
			return pollUntilNil(ctx, func() error { return saysRevoked(readsVersion(ctx, copied)) })
		}
	}
	return effects
}

func TestJoinRevokesWithinTwoSecondsOnEveryReplicaAndForGood(t *testing.T) {
	framework.Exclusive(t)
	s := startStandalone(t, 3)
	hosts := s.join(t, s.Invite(t, "balancer", "--provider", "edge", "--uses", "2"), "lb-1", "lb-2")
	printed := s.Invite(t, "peer", "--labels", "app=db", "--uses", "5")
	peers := s.join(t, printed, "db-1", "db-2")
	s.Apply(t, setUpBinding)
	url := hosts[0].URL(5432)
	framework.Eventually(t, "traffic", func() error { return framework.Reaches(url, "db-1", "db-2") })

	effects := s.effectsOnCopies(t, peers[0])
	effects["traffic moves"] = func(ctx context.Context) error {
		return pollUntilNil(ctx, func() error { return framework.Reaches(url, "db-2") })
	}
	s.revokeInTime(t, "peer", "db-1", effects)
	s.revokeInTime(t, "balancer", "lb-2", s.effectsOnCopies(t, hosts[1]))

	// The machine's own token has uses left, and each replica stops and starts again under requests with the old key.
	peers[0].AwaitLog(t, "revoked")
	newMachine(t, "db-1").Run(t, printed).AwaitLog(t, "revoked after this token was made")
	for _, replica := range s.Replicas {
		copied := copyKey(t, peers[0], replica)
		load := framework.StartLoad(t, 50, func(ctx context.Context) (string, error) { return "", readsVersion(ctx, copied) })
		replica.Stop(t)
		replica.Start(t)
		replica.WaitReady(t)
		if admitted := load.Stop().Succeeded; admitted > 0 {
			t.Errorf("%s admitted the revoked key %d times while it started", replica.Name, admitted)
		}
		framework.Must(t, saysRevoked(readsVersion(t.Context(), copied)))
	}
	if left := s.Kubectl(t, "get", "peerendpoints,credentials", "-A", "-o", "name"); strings.Contains(left, "db-1") || strings.Contains(left, "lb-2") {
		t.Errorf("a revoked machine is back:\n%s", left)
	}
	s.AwaitReady(t, peers[1], hosts[0])
	framework.Must(t, framework.Reaches(url, "db-2"))
}

func TestJoinRevocationEndsAReroutedWatch(t *testing.T) {
	framework.Exclusive(t)
	s := startSite(t, 1, framework.ServerOptions{Etcd: framework.StartEtcd(t)})
	front := framework.StartServer(t, framework.ServerOptions{
		Join: s.Replicas[0], Flags: []string{"--runtime-config=" + v1alpha1.SchemeGroupVersion.String() + "/lbbindings=false"},
	})
	viewer := framework.NewClient(t, framework.LoadConfig(t, front.Issue(t, "viewer", "alice")))
	var watch io.ReadCloser
	framework.Eventually(t, "a watch", func() (err error) {
		watch, err = viewer.Peering.RESTClient().Get().Resource("lbbindings").Param("watch", "true").Stream(t.Context())
		return err
	})
	s.revokeInTime(t, "viewer", "alice", map[string]func(context.Context) error{"the watch ends": func(ctx context.Context) error {
		context.AfterFunc(ctx, func() { _ = watch.Close() })
		_, _ = io.Copy(io.Discard, watch) // It may end with a reset.
		return ctx.Err()
	}})
}

func TestJoinRevokesACopiedKeyThatTakesTheTraffic(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	for _, name := range []string{"a", "b"} {
		framework.StartBackend(t, name, "127.0.0.1").StartAgent(t, "db", []*framework.Server{server})
	}
	binding := framework.NewBinding("db", "db")
	_, err := server.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	url := "http://" + framework.HostPort("127.0.0.1", int(binding.Spec.Ports[0].Port))
	framework.Eventually(t, "traffic", func() error { return framework.Reaches(url, "a", "b") })

	// With no lease, nothing but a revocation takes this record out.
	copied := framework.NewClient(t, framework.LoadConfig(t, server.Issue(t, "peer", "c", "--labels=app=db")))
	heavy := framework.StartBackend(t, "c", "127.0.0.1").Peer("db")
	heavy.Spec.Weight, heavy.Spec.Lease, heavy.Spec.Probe = new(int32(256)), nil, nil
	register := func(client *framework.Client) error {
		_, err := client.Peering.PeerEndpoints(namespace).Create(t.Context(), heavy, metav1.CreateOptions{})
		return err
	}
	framework.Must(t, register(copied))
	framework.Eventually(t, "the copy to take the traffic", func() error { return framework.Reaches(url, "c") })

	framework.Must(t, framework.HasText(server.Kubectl(t, "peering", "revoke", "c"), "is removed"))
	framework.Eventually(t, "traffic to return", func() error { return framework.Reaches(url, "a", "b") })
	framework.Must(t, saysRevoked(register(copied)))

	heavy.Spec.Weight = nil
	framework.Eventually(t, "a new certificate to work", func() error {
		return register(framework.NewClient(t, framework.LoadConfig(t, server.Issue(t, "peer", "c", "--labels=app=db"))))
	})
	framework.Eventually(t, "traffic to the successor", func() error { return framework.Reaches(url, "a", "b", "c") })
	framework.Must(t, saysRevoked(mergeInto(t, copied, "c", `{"spec":{"weight":256}}`)))
}

func TestJoinHoldsAMachineToItsTokenAlsoWithoutTheHostCluster(t *testing.T) {
	t.Parallel()
	s := startAggregated(t)
	db, stray := newMachine(t, "db-1"), newMachine(t, "web-1")
	printed := s.Invite(t, "peer", "--labels", "app=db", "--name-prefix", "db-", "--cidr", db.Host.Address+"/32", "--max-weight", "4", "--uses", "2")
	stray.Run(t, printed).AwaitLog(t, `only names that start with "db-"`)
	s.AwaitReady(t, db.Run(t, printed, "--weight=4"))
	host := s.join(t, s.Invite(t, "balancer", "--provider", "edge"), "lb-1")[0]
	revoked := s.join(t, s.Invite(t, "peer"), "old")[0]
	revokedKey := copyKey(t, revoked, s.Replicas[0])
	s.Kubectl(t, "peering", "revoke", "old")

	// The limits are in the certificate, so they outlast both objects.
	s.Kubectl(t, "delete", "invitations,credentials", "--all")
	copied := copyKey(t, db, s.Replicas[0])
	checkLimits := func() {
		for patch, want := range map[string]string{
			`{"spec":{"weight":256}}`:                               "spec.weight to 4",
			`{"metadata":{"labels":{"app":"web"}}}`:                 "labels",
			`{"spec":{"addresses":["` + stray.Host.Address + `"]}}`: "spec.addresses",
			`{"spec":{"providerID":"aws:///a/i-1"}}`:                "spec.providerID",
			`{"spec":{"lease":null}}`:                               "spec.lease",
		} {
			if err := mergeInto(t, copied, "db-1", patch); !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want it forbidden for %s", patch, err, want)
			}
		}
	}
	checkLimits()
	db.SetFlags("--weight=5")
	db.Restart(t)
	db.AwaitLog(t, "limits spec.weight to 4")

	// An operator may go beyond the limits, and the agent still starts.
	s.Kubectl(t, "patch", "peerendpoint", "db-1", "--type=merge", "-p", `{"metadata":{"labels":{"tier":"gold"}},"spec":{"weight":100}}`)
	db.SetFlags("--weight=4")
	db.Restart(t)
	s.AwaitReady(t, db)
	framework.Must(t, framework.HasText(s.Kubectl(t, "get", "peerendpoint", "db-1", "-o", "jsonpath={.spec.weight} {.metadata.labels.tier}"), "100 gold"))

	s.HostCluster.Kill(t)
	checkLimits()
	framework.Must(t, saysRevoked(readsVersion(t.Context(), revokedKey)))
	for _, m := range []*framework.Machine{db, host} {
		own := copyKey(t, m, s.Replicas[0])
		lease, err := own.Peering.PeerEndpoints(m.Namespace).GetLease(t.Context(), m.Name, metav1.GetOptions{})
		framework.Must(t, err)
		stream, err := own.OpenStream(t.Context(), m.Namespace, m.Name)
		framework.Must(t, err)
		t.Cleanup(stream.Close)
		_, err = stream.Heartbeat(t.Context(), v1alpha1.PeerLeaseSpec{Holder: lease.Spec.Holder})
		framework.Must(t, err)
	}
}
