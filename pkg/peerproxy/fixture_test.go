package peerproxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	"k8s.io/client-go/rest"
	basecompatibility "k8s.io/component-base/compatibility"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/version"
	"k8s.io/klog/v2"
	"k8s.io/kube-openapi/pkg/handler3"
	"k8s.io/kube-openapi/pkg/spec3"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/fake"
)

func TestMain(m *testing.M) {
	klog.LogToStderr(false)
	klog.SetOutput(io.Discard)
	os.Exit(m.Run())
}

// alice is the user of every request. Her name, groups and extras would not survive being sent in
// separate headers.
var alice = user.DefaultInfo{
	Name: " alice ", UID: "42", Groups: []string{"a,b", "ü"},
	Extra: map[string][]string{"Example.com/Scope": {"x\ny", ""}},
}

// cluster is a set of real API servers with their PeerEndpoints in a fake client.
type cluster struct {
	*testing.T
	client *fake.Clientset
	cas    pki.Set
}

func newCluster(t *testing.T) *cluster {
	t.Parallel()
	return &cluster{T: t, client: fake.NewSimpleClientset(), cas: newCAs(t)}
}

func newCAs(t *testing.T) pki.Set {
	set, err := pki.Open(t.TempDir(), time.Now())
	must(t, err)
	return set
}

type testServer struct {
	*Proxy
	*cluster
	self    *v1alpha1.PeerEndpoint
	config  Config
	url     string
	stop    func()
	handled atomic.Int32
	// handler, if set, replaces the echo.
	handler atomic.Pointer[http.HandlerFunc]
}

// echo is how a server answers for its own resources.
type echo struct {
	Replica, Method, URI, Body, AuditID, ForwardedFor string
	User                                              user.DefaultInfo
}

// start runs a registered, synced replica. Each resource is GROUP/VERSION/NAME.
func (c *cluster) start(name string, resources ...string) *testServer {
	s := c.serve(name, resources...)
	c.publish(s.self, true)
	s.follow()
	return s
}

func (s *testServer) follow() {
	go s.Run(s.Context())
	must(s.T, s.WaitForSync(s.Context()))
}

// serve runs a replica that is neither registered nor following the others.
func (c *cluster) serve(name string, resources ...string) *testServer {
	listener := listen(c.T)
	s := &testServer{cluster: c, self: peerAt(name, listener.Addr(), resources...), url: "https://" + listener.Addr().String()}
	dir := c.TempDir()
	s.config = Config{Client: c.client.PeeringV1alpha1().PeerEndpoints(s.self.Namespace), Self: s.self, CAFile: filepath.Join(dir, "ca"), CertFile: filepath.Join(dir, "pair"), KeyFile: filepath.Join(dir, "pair")}
	s.writeCertificates(c.cas[pki.Replica], "replica")
	var err error
	s.Proxy, err = New(s.config)
	must(c.T, err)
	s.RegisterMetrics(metrics.NewKubeRegistry().MustRegister)

	serving := issue(c.T, c.cas[pki.Serving], pki.Subject{Name: name, Hosts: []string{"127.0.0.1"}})
	config := genericapiserver.NewConfig(codecs)
	config.SecureServing = &genericapiserver.SecureServingInfo{Listener: listener}
	config.SecureServing.Cert, err = dynamiccertificates.NewStaticCertKeyContent("serving", serving.Cert, serving.Key)
	must(c.T, err)
	config.LoopbackClientConfig = &rest.Config{}
	config.EffectiveVersion = basecompatibility.NewEffectiveVersionFromString(version.DefaultKubeBinaryVersion, "", "")
	config.Authentication.Authenticator = authenticator.RequestFunc(func(*http.Request) (*authenticator.Response, bool, error) {
		return &authenticator.Response{User: &alice}, true, nil
	})
	config.Authorization.Authorizer = authorizer.AuthorizerFunc(func(_ context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		if a.GetUser().GetName() == replicaUser.Name {
			return authorizer.DecisionDeny, "only the proxy lets replicas in", nil
		}
		return authorizer.DecisionAllow, "", nil
	})
	config.BuildHandlerChainFunc = func(api http.Handler, config *genericapiserver.Config) http.Handler {
		return genericapiserver.DefaultBuildHandlerChain(s.WrapHandler(api), config)
	}
	must(c.T, s.ApplyTo(config))
	server, err := config.Complete(nil).New(name, genericapiserver.NewEmptyDelegate())
	must(c.T, err)
	s.installAPI(server)

	stopping := make(chan struct{})
	_, closed, err := config.SecureServing.Serve(server.Handler, time.Millisecond, stopping)
	must(c.T, err)
	s.stop = sync.OnceFunc(func() { close(stopping); <-closed })
	c.Cleanup(s.stop)
	return s
}

func (s *testServer) installAPI(server *genericapiserver.GenericAPIServer) {
	mux, openAPI := server.Handler.NonGoRestfulMux, handler3.NewOpenAPIService()
	must(s.T, openAPI.RegisterOpenAPIV3VersionedService(openAPIRoot, mux))
	for gv, resources := range s.local {
		version := apidiscoveryv2.APIVersionDiscovery{Version: gv.Version, Freshness: apidiscoveryv2.DiscoveryFreshnessCurrent}
		for resource := range resources {
			kind := &metav1.GroupVersionKind{Group: gv.Group, Version: gv.Version, Kind: strings.ToUpper(resource)}
			version.Resources = append(version.Resources, apidiscoveryv2.APIResourceDiscovery{
				Resource: resource, ResponseKind: kind, Scope: apidiscoveryv2.ScopeCluster, Verbs: []string{"get"},
				Subresources: []apidiscoveryv2.APISubresourceDiscovery{{Subresource: "status", ResponseKind: kind, Verbs: []string{"get"}}},
			})
			mux.Handle("/apis/"+gv.String()+"/"+resource, s)
			mux.HandlePrefix("/apis/"+gv.String()+"/"+resource+"/", s)
		}
		server.AggregatedDiscoveryGroupManager.AddGroupVersion(gv.Group, version)
		openAPI.UpdateGroupVersion("apis/"+gv.String(), &spec3.OpenAPI{Info: &spec.Info{InfoProps: spec.InfoProps{Title: "by " + s.self.Name}}})
	}
}

func (s *testServer) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	s.handled.Add(1)
	if handler := s.handler.Load(); handler != nil {
		(*handler)(w, req)
		return
	}
	body, _ := io.ReadAll(req.Body)
	info, _ := request.UserFrom(req.Context())
	id, _ := audit.AuditIDFrom(req.Context())
	_ = json.NewEncoder(w).Encode(echo{
		Replica: s.self.Name, Method: req.Method, URI: req.RequestURI, Body: string(body), AuditID: string(id), ForwardedFor: req.Header.Get("X-Forwarded-For"),
		User: user.DefaultInfo{Name: info.GetName(), UID: info.GetUID(), Groups: info.GetGroups(), Extra: info.GetExtra()},
	})
}

func (s *testServer) handle(handler http.HandlerFunc) { s.handler.Store(&handler) }

func (s *testServer) writeCertificates(ca *pki.CA, name string) {
	pair := issue(s.T, ca, pki.Subject{Name: name, Client: true})
	must(s.T, atomicfile.Write(s.config.CAFile, ca.Cert, 0o600))
	must(s.T, atomicfile.Write(s.config.CertFile, append(pair.Cert, pair.Key...), 0o600))
}

func peerAt(name string, address net.Addr, resources ...string) *v1alpha1.PeerEndpoint {
	at := netip.MustParseAddrPort(address.String())
	peer := &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, Labels: map[string]string{"role": "replica"}},
		Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{at.Addr().String()}, Ports: []v1alpha1.PeerPort{{Port: int32(at.Port())}}},
	}
	for _, resource := range resources {
		parts := strings.Split(resource, "/")
		peer.Spec.APIs = append(peer.Spec.APIs, v1alpha1.PeerAPI{Group: parts[0], Version: parts[1], Resources: parts[2:]})
	}
	return peer
}

// publish writes a PeerEndpoint. Servers that start afterwards know of it at once.
func (c *cluster) publish(peer *v1alpha1.PeerEndpoint, ready bool) {
	peer = peer.DeepCopy()
	peer.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse}}
	if ready {
		peer.Status.Conditions[0].Status = metav1.ConditionTrue
	}
	peers := c.client.PeeringV1alpha1().PeerEndpoints(peer.Namespace)
	if _, err := peers.Update(c.Context(), peer, metav1.UpdateOptions{}); err != nil {
		_, err = peers.Create(c.Context(), peer, metav1.CreateOptions{})
		must(c.T, err)
	}
}

type answer struct {
	code   int
	header http.Header
	body   string
}

func (s *testServer) httpClient(certificates ...tls.Certificate) *http.Client {
	transport := &http.Transport{TLSClientConfig: &tls.Config{
		RootCAs: s.cas[pki.Serving].Pool(),
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return &append(certificates, tls.Certificate{})[0], nil
		},
	}}
	s.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

// request takes headers as name and value in turn.
func (s *testServer) request(method, path string, body io.Reader, headers ...string) *http.Request {
	req, err := http.NewRequestWithContext(s.Context(), cmp.Or(method, http.MethodGet), s.url+path, body)
	must(s.T, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Add(headers[i], headers[i+1])
	}
	return req
}

func (s *testServer) do(req *http.Request, certificates ...tls.Certificate) answer {
	s.Helper()
	response, err := s.httpClient(certificates...).Do(req)
	must(s.T, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	must(s.T, err)
	return answer{response.StatusCode, response.Header, string(body)}
}

func (s *testServer) get(path string, headers ...string) answer {
	s.Helper()
	return s.do(s.request("", path, nil, headers...))
}

// await waits until a GET has the given status.
func (s *testServer) await(path string, code int) {
	s.Helper()
	eventually(s.T, func() error {
		if got := s.get(path); got.code != code {
			return fmt.Errorf("GET %s: got %d, want %d: %s", path, got.code, code, got.body)
		}
		return nil
	})
}

func decode[T any](t *testing.T, a answer) (value T) {
	t.Helper()
	if a.code != http.StatusOK {
		t.Fatalf("status %d: %s", a.code, a.body)
	}
	must(t, json.Unmarshal([]byte(a.body), &value))
	return value
}

func wantRetryLater(t *testing.T, a answer, why string) {
	t.Helper()
	if a.code != http.StatusServiceUnavailable || a.header.Get("Retry-After") == "" || !strings.Contains(a.body, why) {
		t.Errorf("got %d, Retry-After %q, %s; want 503 with Retry-After and %q", a.code, a.header.Get("Retry-After"), a.body, why)
	}
}

func issue(t *testing.T, ca *pki.CA, subject pki.Subject) pki.KeyPair {
	pair, err := ca.Issue(subject, time.Hour)
	must(t, err)
	return pair
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	var last error
	if wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, wait.ForeverTestTimeout, true, func(context.Context) (bool, error) {
		last = check()
		return last == nil, nil
	}) != nil {
		t.Fatal(last)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
