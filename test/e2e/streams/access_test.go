//go:build e2e

package streams

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var firstBeat = v1alpha1.PeerLeaseSpec{Holder: "test", Sequence: 1}

// recheckLimit allows for the interval of the rechecks, and for the 10 s that an authorization is cached.
const recheckLimit = time.Minute

func issued(t *testing.T, server *framework.Server, role, name string, flags ...string) *framework.Client {
	t.Helper()
	return framework.NewClient(t, framework.LoadConfig(t, server.Issue(t, role, name, flags...)))
}

// hold opens a stream and acquires the lease on it.
func hold(t *testing.T, client *framework.Client, name string) (stream *framework.Stream) {
	t.Helper()
	// A right that was just granted takes a moment to apply.
	framework.Eventually(t, "a stream for "+name, func() (err error) {
		stream, err = client.OpenStream(t.Context(), namespace, name)
		return err
	})
	t.Cleanup(stream.Close)
	_, err := stream.Heartbeat(t.Context(), firstBeat)
	framework.Must(t, err)
	return stream
}

// keepRenewing returns the error with which a stream ends.
func keepRenewing(t *testing.T, stream *framework.Stream) <-chan error {
	ended := make(chan error, 1)
	go func() { ended <- stream.RenewUntilEnd(t.Context(), 500*time.Millisecond) }()
	return ended
}

func expectEnd(t *testing.T, stream *framework.Stream, ended <-chan error, want metav1.StatusReason) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), recheckLimit)
	defer cancel()
	select {
	case err := <-ended:
		if apierrors.ReasonForError(err) != want {
			t.Fatalf("the stream ended with %v, want %s", err, want)
		}
	case <-ctx.Done():
		t.Fatalf("the stream was not ended as %s within %v", want, recheckLimit)
	}
	if _, err := stream.Renew(ctx); err == nil || ctx.Err() != nil || apierrors.ReasonForError(err) != metav1.StatusReasonUnknown {
		t.Errorf("after %s, a renewal got %v, want a closed connection", want, err)
	}
}

func expectRefused(t *testing.T, who string, client *framework.Client, name string, want metav1.StatusReason) {
	t.Helper()
	stream, err := client.OpenStream(t.Context(), namespace, name)
	if err == nil {
		stream.Close()
	}
	if apierrors.ReasonForError(err) != want {
		t.Errorf("%s opened a stream for %s with the error %v, want %s", who, name, err, want)
	}
}

func isOffered(t *testing.T, client *framework.Client, name string) bool {
	t.Helper()
	lease, err := client.Peering.PeerEndpoints(namespace).CreateLease(t.Context(), name, &v1alpha1.PeerLease{Spec: firstBeat}, metav1.CreateOptions{})
	framework.Must(t, err)
	return lease.Status.StreamOffered
}

// awaitOffer waits until the server has read the replicas' records, and so knows that it may take streams.
func awaitOffer(t *testing.T, client *framework.Client, name string) {
	t.Helper()
	framework.Eventually(t, "the offer of a stream", func() error {
		if !isOffered(t, client, name) {
			return fmt.Errorf("the answer for %s has none", name)
		}
		return nil
	})
}

func TestStreamAccessStandalone(t *testing.T) {
	t.Parallel()
	auditLog := filepath.Join(framework.TempDir(t), "audit.log")
	server := framework.StartServer(t, framework.ServerOptions{Flags: []string{
		"--audit-log-path=" + auditLog, "--audit-policy-file=" + framework.WriteFile(t, "policy", framework.AuditPolicy),
	}})
	for _, name := range []string{"other", "lasting", "expiring"} {
		createPeer(t, server, name, 15)
	}
	awaitOffer(t, server.Direct, "other")

	lastingClient := issued(t, server, "peer", "lasting", "--labels=app=web")
	expectRefused(t, "another peer", lastingClient, "other", metav1.StatusReasonForbidden)
	expectRefused(t, "a viewer", issued(t, server, "viewer", "alice"), "other", metav1.StatusReasonForbidden)
	expectRefused(t, "a client with no certificate", framework.NewClient(t, rest.AnonymousClientConfig(server.Config)), "other", metav1.StatusReasonForbidden)

	// The lasting stream is the older, so it has had its recheck, or is about to, when the other ends.
	lasting := hold(t, lastingClient, "lasting")
	lastingEnded := keepRenewing(t, lasting)
	expiring := hold(t, issued(t, server, "peer", "expiring", "--labels=app=web", "--lifetime=15s"), "expiring")
	expectEnd(t, expiring, keepRenewing(t, expiring), metav1.StatusReasonUnauthorized)
	awaitStreams(t, 1, server)

	framework.Must(t, server.Peering.PeerEndpoints(namespace).Delete(t.Context(), "lasting", metav1.DeleteOptions{}))
	expectEnd(t, lasting, lastingEnded, metav1.StatusReasonNotFound)
	awaitStreams(t, 0, server)

	// Neither a stream's messages nor its rechecks are requests.
	for _, name := range []string{"lasting", "expiring"} {
		framework.Eventually(t, "one audited request from "+name, func() error {
			requests := map[string]string{}
			for _, event := range framework.ReadAuditLog(t, auditLog) {
				if object := event.ObjectRef; object != nil && object.Name == name && strings.HasSuffix(event.User.Username, name) {
					requests[string(event.AuditID)] = event.RequestURI
				}
			}
			for _, uri := range requests {
				if len(requests) == 1 && strings.HasSuffix(uri, "/"+leasestream.Subresource) {
					return nil
				}
			}
			return fmt.Errorf("its requests are %v", requests)
		})
	}
}

func TestStreamAccessAggregated(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube})
	for _, name := range []string{"other", "by-token", "by-certificate"} {
		createPeer(t, server, name, 15)
	}
	// withRights returns a client of the server's own port, with the token of a new account.
	withRights := func(account, verbs, resources string) *framework.Client {
		config := rest.AnonymousClientConfig(server.Direct.Config)
		config.BearerToken = kube.ServiceAccount(t, namespace, account).Config.BearerToken
		kube.Apply(t, fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: %s}, rules: [{apiGroups: [%s], verbs: [%s], resources: [%s]}]}`,
			account, v1alpha1.GroupName, verbs, resources))
		kube.Kubectl(t, "create", "rolebinding", account, "--role="+account, "--serviceaccount="+namespace+":"+account)
		return framework.NewClient(t, config)
	}
	reader := withRights("reader", "get, list, watch", `"*"`)
	beater := withRights("beater", "create", "peerendpoints/lease")

	byToken := hold(t, beater, "by-token")
	tokenEnded := keepRenewing(t, byToken)
	certificateEnded := keepRenewing(t, hold(t, issued(t, server, "peer", "by-certificate", "--labels=app=web"), "by-certificate"))
	awaitReason(t, server, "by-token", v1alpha1.ReasonReady)
	awaitReason(t, server, "by-certificate", v1alpha1.ReasonReady)
	awaitOffer(t, beater, "other")
	kube.Kubectl(t, "delete", "rolebinding", "beater")

	// An upgrade is a GET, but the right to get is not enough.
	_, err := reader.Peering.PeerEndpoints(namespace).Get(t.Context(), "other", metav1.GetOptions{})
	framework.Must(t, err)
	expectRefused(t, "a reader", reader, "other", metav1.StatusReasonForbidden)

	if isOffered(t, kube.Client, "other") {
		t.Error("a stream was offered through the APIService")
	}
	if stream, err := kube.OpenStream(t.Context(), namespace, "other"); err == nil {
		stream.Close()
		t.Error("a stream was accepted through the APIService")
	} else if !strings.Contains(err.Error(), "APIService") {
		t.Errorf("a stream through the APIService got %v, which does not name the cause", err)
	}

	expectEnd(t, byToken, tokenEnded, metav1.StatusReasonForbidden)
	select {
	case err := <-certificateEnded:
		t.Errorf("the stream with a certificate ended too: %v", err)
	default:
	}
}
