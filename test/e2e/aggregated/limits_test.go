//go:build e2e

package aggregated

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const peersPath = "/apis/peering.peer-apiserver.io/v1alpha1/namespaces/default/peerendpoints"

func tlsConfig(t *testing.T, config *rest.Config) *tls.Config {
	t.Helper()
	result, err := rest.TLSConfigFor(config)
	framework.Must(t, err)
	return result
}

func TestRefusedRequestsCostTheHostClusterFewReviews(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{Audit: true})
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube})
	anonymous := rest.AnonymousClientConfig(server.Direct.Config)
	// This speaks HTTP/1.1. Over HTTP/2 the server closes an anonymous connection after each request.
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: tlsConfig(t, anonymous), MaxIdleConnsPerHost: 100}}

	peer := newPeer("live")
	peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 600}
	_, err := kube.Peering.PeerEndpoints("default").Create(t.Context(), peer, metav1.CreateOptions{})
	framework.Must(t, err)
	kube.Kubectl(t, "create", "role", "live", "--verb=create", "--resource=peerendpoints/lease", "--resource-name=live")
	kube.Kubectl(t, "create", "rolebinding", "live", "--role=live", "--serviceaccount=default:agent")
	agent := rest.CopyConfig(anonymous)
	agent.BearerToken = kube.ServiceAccount(t, "default", "agent").Config.BearerToken
	leases := framework.NewClient(t, agent).Peering.PeerEndpoints("default")
	heartbeat := func() error {
		_, err := leases.CreateLease(t.Context(), peer.Name, &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "a"}}, metav1.CreateOptions{})
		return err
	}
	framework.Eventually(t, "the first heartbeat", heartbeat)

	reviews := func() (count int) {
		for _, event := range kube.AuditLog(t) {
			if ref := event.ObjectRef; ref != nil && (ref.Resource == "subjectaccessreviews" || ref.Resource == "tokenreviews") {
				count++
			}
		}
		return count
	}
	leasePath := func(i int) string { return fmt.Sprintf("%s/peer-%d/lease", peersPath, i) }
	noToken := func(int) string { return "" }
	for name, flood := range map[string]struct {
		method      string
		path, token func(i int) string
		code        int
	}{
		"anonymous heartbeats": {http.MethodPost, leasePath, noToken, http.StatusForbidden},
		"anonymous reads":      {http.MethodGet, func(i int) string { return fmt.Sprint("/path-", i) }, noToken, http.StatusForbidden},
		"bad tokens":           {http.MethodPost, leasePath, func(i int) string { return fmt.Sprint("bad-", i) }, http.StatusUnauthorized},
		"others' leases":       {http.MethodPost, leasePath, func(int) string { return agent.BearerToken }, http.StatusForbidden},
	} {
		t.Run(name, func(t *testing.T) {
			// There are more senders than the limit on reviews lets wait, so the rest are refused at once and
			// the flood stays fast.
			const requests, senders = 1000, 12
			before, start := reviews(), time.Now()
			send := func(i int) error {
				req, err := http.NewRequestWithContext(t.Context(), flood.method, server.URL()+flood.path(i), nil)
				if err != nil {
					return err
				}
				if token := flood.token(i); token != "" {
					req.Header.Set("Authorization", "Bearer "+token)
				}
				return wantAnswer(client, req, flood.code, "")
			}
			var group sync.WaitGroup
			var sent atomic.Int32
			for range senders {
				group.Go(func() {
					for i := int(sent.Add(1)); i <= requests; i = int(sent.Add(1)) {
						err := send(i)
						if i%100 == 99 {
							// The heartbeat must get through, although it comes from the same address as every
							// flood, and from the same user as one.
							err = errors.Join(err, heartbeat())
						}
						if err != nil {
							t.Error(err)
							return
						}
					}
				})
			}
			group.Wait()
			// The docs promise a burst of 100 and then 10 a second. The extra 60 allows for reviews in flight,
			// the heartbeats and the host cluster's own requests.
			got, limit := reviews()-before, 100+int(10*time.Since(start).Seconds())+60
			t.Logf("%d requests cost %d reviews", requests, got)
			if got > limit {
				t.Errorf("want at most %d reviews", limit)
			}
		})
	}
	framework.Eventually(t, "anonymous callers to get what the host allows them", func() error {
		_, err := framework.NewClient(t, anonymous).Raw(t.Context(), "/version")
		return err
	})
}

func TestTheLimitOnReviewsRefusesNothingThatIsAllowed(t *testing.T) {
	t.Parallel()
	kube := framework.StartKubeAPIServer(t, framework.KubeOptions{})
	server := framework.StartServer(t, framework.ServerOptions{Kube: kube, Flags: []string{"--authentication-token-webhook-cache-ttl=0"}})
	kube.Kubectl(t, "create", "role", "view", "--verb=get,list", "--resource=peerendpoints")
	kube.Kubectl(t, "create", "rolebinding", "view", "--role=view", "--serviceaccount=default:viewer")
	withToken := func(token string) *framework.Client {
		config := rest.AnonymousClientConfig(server.Direct.Config)
		config.BearerToken, config.WarningHandler = token, rest.NoWarnings{}
		return framework.NewClient(t, config)
	}
	viewer := withToken(kube.ServiceAccount(t, "default", "viewer").Config.BearerToken)
	stuck := withToken("expired")
	list := func(client *framework.Client, namespace string) error {
		_, err := client.Peering.PeerEndpoints(namespace).List(t.Context(), metav1.ListOptions{})
		return err
	}
	framework.Eventually(t, "the role to take effect", func() error { return list(viewer, "default") })

	t.Run("a dashboard that tries every namespace", func(t *testing.T) {
		var group sync.WaitGroup
		for i := range 110 {
			group.Go(func() { _ = list(viewer, fmt.Sprint("other-", i)) })
		}
		group.Wait()
		for i := range 30 {
			if err := list(viewer, fmt.Sprint("team-", i)); !apierrors.IsForbidden(err) {
				t.Fatalf("got %v, want Forbidden", err)
			}
			if _, err := viewer.Peering.PeerEndpoints("default").Get(t.Context(), fmt.Sprint("absent-", i), metav1.GetOptions{}); !apierrors.IsNotFound(err) {
				t.Fatalf("got %v, want NotFound", err)
			}
		}
	})
	t.Run("new tokens beside a client that keeps trying a bad one", func(t *testing.T) {
		for i := range 6 {
			client := withToken(kube.ServiceAccount(t, "default", fmt.Sprint("new-", i)).Config.BearerToken)
			for range 30 {
				if err := list(stuck, "default"); !apierrors.IsUnauthorized(err) {
					t.Fatalf("got %v, want Unauthorized", err)
				}
			}
			_, err := client.Raw(t.Context(), "/version")
			framework.Must(t, err)
		}
	})
	t.Run("right after an outage of the host", func(t *testing.T) {
		kube.Kill(t)
		var group sync.WaitGroup
		for range 200 {
			group.Go(func() { _ = list(viewer, "default") })
		}
		group.Wait()
		kube.Start(t)
		kube.WaitReady(t)
		for range 100 {
			_ = list(stuck, "default")
		}
		framework.Must(t, list(viewer, "default"))
	})
}

func wantAnswer(client *http.Client, req *http.Request, code int, pattern string) error {
	response, err := client.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != code {
		return errors.Join(err, fmt.Errorf("%s %s: got %d %.300s, want %d", req.Method, req.URL.Path, response.StatusCode, body, code))
	}
	return match(string(body), pattern)
}

// largeBody is the largest body that the server accepts. It processes at most two of that size at once.
const largeBody = 2 << 20

func newRequest(ctx context.Context, t *testing.T, method, url string, body io.Reader, length int64) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	framework.Must(t, err)
	req.ContentLength = length
	req.Header.Set("Content-Type", "application/json")
	return req
}

// http2Client has a small receive buffer, so that an unread response soon blocks the server's write.
func http2Client(t *testing.T, config *rest.Config) *http.Client {
	return &http.Client{Transport: &http.Transport{
		TLSClientConfig: tlsConfig(t, config), ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 16 << 10},
	}}
}

func TestSlowClientsLeaveRoomForLargeBodies(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	peer := newPeer("large")
	peer.Annotations = map[string]string{"padding": strings.Repeat("x", 200<<10)}
	body, err := json.Marshal(peer)
	framework.Must(t, err)
	body = append(body, bytes.Repeat([]byte(" "), largeBody-len(body))...)
	client, url := http2Client(t, server.Config), server.URL()+peersPath+"?dryRun=All"

	// Each of these returns once the server is handling the request, which lasts until the test ends.
	open := func(method, url string) func(*testing.T) {
		return func(t *testing.T) {
			response, err := client.Do(newRequest(t.Context(), t, method, url, bytes.NewReader(body), largeBody))
			framework.Must(t, err)
			t.Cleanup(func() { _ = response.Body.Close() })
			if response.StatusCode >= http.StatusMultipleChoices {
				t.Errorf("a slow client got %s", response.Status)
			}
		}
	}
	for name, stall := range map[string]func(*testing.T){
		"a body that stops just short": func(t *testing.T) {
			reader, writer := io.Pipe()
			t.Cleanup(func() { _ = writer.Close() })
			req := newRequest(t.Context(), t, http.MethodPost, url, reader, largeBody)
			go func() { _ = reader.CloseWithError(wantAnswer(client, req, http.StatusRequestTimeout, "")) }()
			// HTTP/2 flow control blocks this write until the server reads the body.
			_, err := writer.Write(body[:largeBody-1])
			framework.Must(t, err)
		},
		"an answer that is not read": open(http.MethodPost, url),
		"a watch with a body":        open(http.MethodGet, server.URL()+peersPath+"?watch=true"),
	} {
		t.Run(name, func(t *testing.T) {
			for range 3 {
				stall(t)
			}
			framework.Must(t, wantAnswer(client, newRequest(t.Context(), t, http.MethodPost, url, bytes.NewReader(body), largeBody), http.StatusCreated, ""))
		})
	}
}

func TestUnfinishedBodiesTakeBoundedMemory(t *testing.T) {
	t.Parallel()
	// The long timeout keeps the server from cutting off any body while the test runs.
	server := framework.StartServer(t, framework.ServerOptions{Flags: []string{"--request-timeout=10m"}})
	client, url := http2Client(t, server.Config), server.URL()+peersPath
	// The docs promise that the server buffers at most 32 MiB of unfinished bodies.
	const bodies, kept = 40, 16
	answers, body := make(chan error, bodies), make([]byte, largeBody-1)
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	for range bodies {
		reader, writer := io.Pipe()
		context.AfterFunc(ctx, func() { _ = writer.Close() })
		req := newRequest(ctx, t, http.MethodPost, url, reader, largeBody)
		go func() { answers <- wantAnswer(client, req, http.StatusTooManyRequests, "too many large requests") }()
		// The write fails if the server has refused the request, which is expected.
		_, _ = writer.Write(body)
	}
	for i := range bodies - kept {
		select {
		case err := <-answers:
			framework.Must(t, err)
		case <-time.After(framework.Timeout):
			t.Fatalf("the server keeps %d unfinished bodies", bodies-i)
		}
	}
	framework.Must(t, createPeer(t, server.Client, "default", "small"))

	hangUp()
	framework.Eventually(t, "room for a large body", func() error {
		return wantAnswer(client, newRequest(t.Context(), t, http.MethodPost, url, bytes.NewReader(body), largeBody-1), http.StatusBadRequest, "")
	})
}

func TestSlowBodiesAreCutOff(t *testing.T) {
	t.Parallel()
	// The server allows half of the request timeout for reading a body.
	server := framework.StartServer(t, framework.ServerOptions{Flags: []string{"--request-timeout=16s"}})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	deadline, _ := ctx.Deadline()
	watch, err := server.Peering.PeerEndpoints("default").Watch(ctx, metav1.ListOptions{TimeoutSeconds: new(int64(60))})
	framework.Must(t, err)
	defer watch.Stop()

	var group sync.WaitGroup
	for _, path := range []string{peersPath, peersPath + "/a/lease"} {
		reader, writer := io.Pipe()
		context.AfterFunc(ctx, func() { _ = writer.Close() })
		client, req := http2Client(t, server.Config), newRequest(ctx, t, http.MethodPost, server.URL()+path, reader, 1000)
		group.Go(func() {
			if err := wantAnswer(client, req, http.StatusRequestTimeout, "arrived too slowly"); err != nil {
				t.Errorf("HTTP/2: %v", err)
			}
		})
		for caller, config := range map[string]*rest.Config{"admin": server.Config, "anonymous": rest.AnonymousClientConfig(server.Config)} {
			conn, err := tls.Dial("tcp", framework.HostPort(server.Address, server.Port), tlsConfig(t, config))
			framework.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			framework.Must(t, conn.SetDeadline(deadline))
			// Send one byte a second, which an idle timeout alone would never cut off.
			go func() {
				_, err := fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: server\r\nContent-Type: application/json\r\nContent-Length: 1000\r\n\r\n", path)
				for ; err == nil; time.Sleep(time.Second) {
					_, err = io.WriteString(conn, " ")
				}
			}()
			group.Go(func() {
				if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
					t.Errorf("HTTP/1.1: the connection of %s to %s is still open", caller, path)
				}
			})
		}
	}
	group.Wait()

	framework.Must(t, createPeer(t, server.Client, "default", "late"))
	if event := <-watch.ResultChan(); event.Type != "ADDED" {
		t.Errorf("a watch did not outlast the limit on bodies: got %+v", event)
	}
}
