//go:build e2e

package aggregated

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/restmapper"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) { framework.Main(m) }

func TestStandaloneKubectl(t *testing.T) {
	t.Parallel()
	server := framework.StartServer(t, framework.ServerOptions{})
	for _, namespace := range []string{"default", "team-a"} {
		t.Run(namespace, func(t *testing.T) { tourKubectl(t, framework.NewClient(t, server.Config), namespace) })
	}
	t.Run("foreground delete", func(t *testing.T) {
		// A standalone server has no garbage collector, so this would hang if the server added the
		// foregroundDeletion finalizer.
		server.Apply(t, peerManifest(framework.StartBackend(t, "web-1", framework.Loopback)))
		server.Kubectl(t, "delete", "pep", "web-1", "--cascade=foreground", "--timeout=30s")
	})
	t.Run("events", func(t *testing.T) {
		testEvents(t, server, framework.NewClient(t, framework.LoadConfig(t, server.Issue(t, "viewer", "alice"))))
	})
	t.Run("core group", func(t *testing.T) { testCoreGroup(t, framework.NewClient(t, server.Config)) })
	t.Run("typed client", func(t *testing.T) { testTypedClient(t, server.Client, "team-a") })
	t.Run("openapi v2", func(t *testing.T) { testOpenAPIV2(t, server.Client) })
}

func peerManifest(backend *framework.Backend) string {
	return fmt.Sprintf(`---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
metadata: {name: %s, labels: {app: web}}
spec: {addresses: [%s], ports: [{name: http, port: %d}], version: "1.2", zone: west}
`, backend.Name, backend.Address, backend.Port)
}

func bindingManifest(name string, port int) string {
	return fmt.Sprintf(`---
apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: %s}
spec: {provider: proxy, peerSelector: {matchLabels: {app: web}}, ports: [{port: %d, targetPort: http}]}
`, name, port)
}

// tourKubectl does with kubectl what a new user would, on a cold cache.
func tourKubectl(t *testing.T, client *framework.Client, namespace string) {
	in := "--namespace=" + namespace
	kubectl := func(args ...string) string {
		t.Helper()
		return client.Kubectl(t, append(args, in)...)
	}
	backend, port := framework.StartBackend(t, "web-1", framework.Loopback), framework.FreePort()
	manifest := peerManifest(backend) + bindingManifest("web", port)

	if out := kubectl("get", "peerendpoints"); out != "" {
		t.Errorf("there are peers already:\n%s", out)
	}
	watcher := framework.Start(t, client.KubectlCommand(t, "get", "pep", in, "--watch", "--output-watch-events"))
	awaitWatched := func(pattern string) {
		t.Helper()
		watcher.Await(t, "the watch to show "+pattern, func() error { return match(watcher.Log(), pattern) })
	}

	wantMatch(t, client.Apply(t, manifest, in), `web-1 created\n.*web created`)
	wantMatch(t, client.Apply(t, manifest, in), `web-1 unchanged\n.*web unchanged`)
	awaitWatched(`ADDED +web-1`)
	kubectl("wait", "--for=condition=Ready", "lbbinding/web", "peerendpoint/web-1")
	answer, err := framework.Get(nil, "http://"+framework.HostPort(framework.Loopback, port))
	if answer != backend.Name {
		t.Errorf("the balancer answered %q, %v", answer, err)
	}

	wantMatch(t, kubectl("get", "peering"), `(?s)NAME +PROVIDER +ADDRESS +BACKENDS +READY +AGE +REASON\n\S+/web +proxy +127.0.0.1 +1/1 +True +\S+ +Ready\b`)
	wantMatch(t, kubectl("get", "pep"), fmt.Sprintf(`NAME +ADDRESS\S* +PORTS +READY +REASON +VERSION +AGE\nweb-1 +127.0.0.1 +\S*%d\S* +True +Ready +1.2 `, backend.Port))
	wantMatch(t, kubectl("get", "pep", "-o", "wide"), `west`)
	wantMatch(t, kubectl("describe", "lbb", "web"), `Type: +Programmed`)
	wantMatch(t, kubectl("explain", "peerendpoints.spec.lease"), `(?s)durationSeconds\s+<integer>.*heartbeat`)

	wantMatch(t, client.Apply(t, manifest, in, "--server-side"), `serverside-applied`)
	if diff, err := client.TryKubectl(t, manifest, "diff", "--server-side", in, "-f", "-"); err != nil {
		t.Errorf("what was applied has drifted: %v\n%s", err, diff)
	}
	for _, format := range []string{"yaml", "json"} {
		wantMatch(t, client.Apply(t, kubectl("get", "pep", "-o", format), in), `web-1 (configured|unchanged)`)
	}
	kubectl("patch", "pep", "web-1", "-p", `{"spec": {"drain": true}}`)
	kubectl("wait", "--for=condition=Drained", "pep/web-1")
	awaitWatched(`MODIFIED +web-1 .*Draining`)

	_, err = client.TryKubectl(t, strings.Replace(peerManifest(backend), "zone:", "zoen:", 1), "apply", in, "-f", "-")
	wantMatch(t, fmt.Sprint(err), `unknown field "spec.zoen"`)
	_, err = client.TryKubectl(t, "", "get", "pep", "absent", in)
	wantMatch(t, fmt.Sprint(err), `peerendpoints.peering.peer-apiserver.io "absent" not found`)

	saved := kubectl("get", "pep", "-o", "yaml")
	kubectl("delete", "peering", "--all")
	awaitWatched(`DELETED +web-1`)
	if framework.Dial(framework.HostPort(framework.Loopback, port)) == nil {
		t.Error("the balancer outlived its binding")
	}
	wantMatch(t, client.Apply(t, saved, in), `web-1 created`)
	_, err = client.TryKubectl(t, saved, "delete", in, "-f", "-")
	framework.Must(t, err)
}

// testCoreGroup checks that kubectl gives sensible answers, although a standalone server serves only a small
// part of /api.
func testCoreGroup(t *testing.T, client *framework.Client) {
	const refusal = `a standalone server has every namespace already`
	for command, want := range map[string]string{
		"api-versions":           `^peering.peer-apiserver.io/v1alpha1\nv1\n$`,
		"api-resources -o name":  `^events\nnamespaces\ncredentials\S+\ninvitations\S+\nlbbindings\S+\nlbproviders\S+\npeerendpoints\S+\nrevocations\S+\nserverreplicas\S+\n$`,
		"get namespace anything": `^NAME +AGE\nanything `,
		"get pep -n empty":       `^No resources found in empty namespace.\n$`,
		"get pods":               `^error: the server doesn't have a resource type "pods"\n$`,
		"get namespaces":         refusal,
		"create namespace a":     refusal,
		"delete namespace a":     refusal,
	} {
		// The log has standard error too, where kubectl complains about discovery.
		kubectl := framework.Start(t, client.KubectlCommand(t, strings.Fields(command)...))
		kubectl.Wait(t)
		if err := match(kubectl.Log(), want); err != nil {
			t.Errorf("kubectl %s: %v", command, err)
		}
	}
	// Clients before 1.27 do not use aggregated discovery.
	legacy := discovery.NewDiscoveryClientForConfigOrDie(client.Config)
	legacy.UseLegacyDiscovery = true
	groups, err := restmapper.GetAPIGroupResources(legacy)
	framework.Must(t, err)
	_, err = restmapper.NewDiscoveryRESTMapper(groups).RESTMapping(schema.GroupKind{Kind: "List"}, "v1")
	framework.Must(t, err)
}

func match(text, pattern string) error {
	if !regexp.MustCompile(pattern).MatchString(text) {
		return fmt.Errorf("want %s in:\n%s", pattern, text)
	}
	return nil
}

func wantMatch(t *testing.T, text, pattern string) {
	t.Helper()
	if err := match(text, pattern); err != nil {
		t.Error(err)
	}
}
