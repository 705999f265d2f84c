//go:build e2e

package aws_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/system/machine"
)

// roleKey is the access key of the server's role. It tells the server's requests from the reader's.
const roleKey = "SERVERROLE"

// signedByRole finds the service in the Authorization header of a request from the server.
var signedByRole = regexp.MustCompile(`Credential=` + roleKey + `/\d+/[^/]+/([^/]+)/`)

// account is moto, at an address that the machines can reach.
type account struct {
	url string

	mu sync.Mutex
	// actions are the server's requests, as a policy names them.
	actions []string
}

func startAccount(t *testing.T) *account {
	address := framework.StartMoto(t)
	a, proxy := &account{}, httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	proxy.ModifyResponse = useNetworkHostnames
	a.url = serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if match := signedByRole.FindStringSubmatch(r.Header.Get("Authorization")); match != nil {
			body, _ := io.ReadAll(r.Body)
			r.Body = io.NopCloser(bytes.NewReader(body))
			form, _ := url.ParseQuery(string(body))
			a.mu.Lock()
			a.actions = append(a.actions, match[1]+":"+form.Get("Action"))
			a.mu.Unlock()
		}
		proxy.ServeHTTP(w, r)
	}))
	return a
}

// useNetworkHostnames corrects moto, which gives a network balancer a classic one's hostname. The provider tells
// the two kinds apart by it.
func useNetworkHostnames(response *http.Response) error {
	body, err := io.ReadAll(response.Body)
	_ = response.Body.Close()
	// Both have the same length, so Content-Length still holds.
	response.Body = io.NopCloser(bytes.NewReader(bytes.ReplaceAll(body, []byte(".us-east-1.elb."), []byte(".elb.us-east-1."))))
	return err
}

// checkPolicy fails unless the policy file allows every request that the server has made. moto enforces none.
func (a *account) checkPolicy(t *testing.T, file string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(framework.Root(t), file))
	framework.Must(t, err)
	var policy struct{ Statement []struct{ Action []string } }
	framework.Must(t, json.Unmarshal(text, &policy))
	var allowed []string
	for _, statement := range policy.Statement {
		allowed = append(allowed, statement.Action...)
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.actions, "elasticloadbalancing:CreateLoadBalancer") {
		t.Errorf("the server did not create the balancer with its role, which made only these requests: %v", a.actions)
	}
	for _, action := range slices.Compact(slices.Sorted(slices.Values(a.actions))) {
		if !slices.ContainsFunc(allowed, func(pattern string) bool { matches, _ := path.Match(pattern, action); return matches }) {
			t.Errorf("%s does not allow %s", file, action)
		}
	}
}

// startMetadata stands in for the metadata service of an instance that has a role, and returns its URL.
func startMetadata(t *testing.T, instanceID string) string {
	const credentials = "/latest/meta-data/iam/security-credentials/"
	answers := map[string]string{
		"/latest/api/token":                          "token",
		"/latest/dynamic/instance-identity/document": fmt.Sprintf(`{"region": "us-east-1", "instanceId": %q}`, instanceID),
		"/latest/meta-data/instance-id":              instanceID,
		credentials:                                  "role",
		credentials + "role": fmt.Sprintf(`{"Code": "Success", "AccessKeyId": %q, "SecretAccessKey": "test", "Token": "test", "Expiration": %q}`,
			roleKey, time.Now().Add(6*time.Hour).UTC().Format(time.RFC3339)),
	}
	return serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer, known := answers[r.URL.Path]
		if !known {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("X-Aws-Ec2-Metadata-Token-Ttl-Seconds", "300")
		_, _ = io.WriteString(w, answer)
	}))
}

// serve listens on the machines' network until the test ends, and returns the URL.
func serve(t *testing.T, handler http.Handler) string {
	listener, err := net.Listen("tcp", framework.HostPort(machine.Gateway, framework.FreePort()))
	framework.Must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}}
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}
